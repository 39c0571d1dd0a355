"""Runs each Conv's norm and SiLU as one operation on a CPU, where apart they take a third of a step."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shuffledet.fast import kernels
from shuffledet.fast.exact import is_plain_conv, own_modules
from shuffledet.fast.trial import succeeds


def fuse_norms(network: nn.Module) -> None:
    """The network's tensors and their names stay as they are."""
    for block in own_modules(network):
        if is_plain_conv(block) and block.activate:
            block.finish = partial(_finish, block.norm)  # type: ignore[method-assign]


def _finish(norm: nn.BatchNorm2d, x: Tensor) -> Tensor:
    suits = x.is_cpu and x.dtype in (torch.float32, torch.bfloat16) and x.numel() > x.shape[1]
    if not (norm.training and suits and succeeds(_compile, x.dtype)):
        return F.silu(norm(x))
    return NormAndSilu.apply(x.contiguous(memory_format=torch.channels_last), norm.weight, norm.bias, norm)


def _compile(dtype: torch.dtype) -> None:
    x, ones = _flat(torch.ones(1, 1, 2, 2, dtype=dtype)), np.ones(1, np.float32)
    lines = kernels.forward(x, ones, ones, (ones, ones), 0.1, 0.1, 1, x)
    kernels.backward(x, x, lines, 1, 1, x)


class NormAndSilu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any) -> Tensor:
        y, running = torch.empty_like(x), (norm.running_mean.numpy(), norm.running_var.numpy())
        settings = float(norm.momentum), norm.eps, torch.get_num_threads()
        ctx.lines = kernels.forward(_flat(x), weight.numpy(), bias.numpy(), running, *settings, _flat(y))
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        (x,), threads = ctx.saved_tensors, torch.get_num_threads()
        dx = torch.empty_like(x)
        dy = dy.contiguous(memory_format=torch.channels_last)
        weight, bias = kernels.backward(_flat(x), _flat(dy), ctx.lines, x.shape[1], threads, _flat(dx))
        return dx, torch.from_numpy(weight), torch.from_numpy(bias), None


def _flat(x: Tensor) -> np.ndarray:
    """The memory of a channels-last map."""
    stored = x.view(torch.uint16) if x.dtype == torch.bfloat16 else x
    return stored.numpy().transpose(0, 2, 3, 1).reshape(-1)
