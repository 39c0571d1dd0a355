"""Triton's kernels run on a GPU if there is one, and else in its interpreter."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests import toys

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPES = [(2, 8, 1, 2), (3, 40, 11, 9), *[(16, 16, 160, 120), (4, 256, 20, 15)] * (DEVICE == "cuda")]


def test_it_equals_pytorchs():
    """In a process of its own, since Triton chooses its interpreter when it is first imported."""
    pytest.importorskip("triton")
    variables = os.environ | {"TRITON_INTERPRET": str(int(DEVICE == "cpu"))}
    subprocess.run([sys.executable, "-m", "tests.fast.test_gpu_norm"], env=variables, check=True, timeout=300)


def compare(shape, dtype):
    from shuffledet.fast import gpu_norm

    torch.manual_seed(0)
    norm = toys.disturbed(nn.BatchNorm2d(shape[1], eps=1e-3)).train().to(DEVICE)
    exact = copy.deepcopy(norm).double()
    x = (5 + torch.randn(shape)).to(DEVICE, dtype, memory_format=torch.channels_last).requires_grad_()
    wide = torch.randn_like(x.repeat(1, 3, 1, 1), memory_format=torch.channels_last)
    dy = wide[:, shape[1] : 2 * shape[1]]
    results = []
    for y, module in ((gpu_norm.norm_and_silu(norm, x), norm), (F.silu(exact(x.double())), exact)):
        gradients = torch.autograd.grad(y, [x, *module.parameters()], dy.to(y.dtype))
        results.append([y, *gradients, module.running_mean, module.running_var])
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() < max(2 * torch.finfo(dtype).eps, 1e-4) * theirs.norm(), (shape, dtype)


if __name__ == "__main__":
    for shape in SHAPES:
        for dtype in [torch.float32, torch.float16, *[torch.bfloat16] * (DEVICE == "cuda")]:
            compare(shape, dtype)
