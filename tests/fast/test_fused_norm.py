import copy
import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shuffledet.fast import norm as fused_norm
from shuffledet.model.blocks import Conv
from tests import toys


def both(channels):
    plain = toys.disturbed(Conv(1, channels)).train()
    fused = copy.deepcopy(plain)
    fused_norm.fuse_norms(fused)
    return plain.double(), fused


def outcome(block, x, dy):
    x = x.clone().requires_grad_()
    y = block.finish(x)
    gradients = torch.autograd.grad(y, [x, block.norm.weight, block.norm.bias], dy)
    return y, *gradients, block.norm.running_mean, block.norm.running_var


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    shape=st.tuples(
        st.integers(1, 3), st.sampled_from([1, 7, 16, 80, 515]), st.integers(1, 9), st.integers(8, 30)
    ),
    mean=st.sampled_from([0, 30]),
    threads=st.integers(1, 5),
)
def test_it_matches_torch_in_fp64(dtype, tolerance, shape, mean, threads):
    torch.manual_seed(0)
    x, dy = (torch.randn(shape) + mean).to(dtype), torch.randn(shape).to(dtype)
    plain, fused = both(shape[1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)  # how the map is shared out
        found = outcome(fused, x, dy)
    assert found[0].grad_fn.name() == "NormAndSiluBackward"
    for ours, wanted in zip(found, outcome(plain, x.double(), dy.double()), strict=True):
        assert (ours - wanted).abs().max() <= tolerance * wanted.abs().max()


def test_sums_keep_their_digits_over_a_million_pixels():
    torch.manual_seed(0)
    x, dy = torch.randn(2, 4, 16, 512, 512)
    plain, fused = both(16)
    for ours, wanted in zip(outcome(fused, x, dy), outcome(plain, x.double(), dy.double()), strict=True):
        assert (ours - wanted).abs().max() <= 2e-4 * wanted.abs().max()


def test_a_step_uses_it_and_finds_the_plain_gradient(quick, monkeypatch):
    def gradient():
        loop = toys.loop(quick | {"precision": "fp32"})
        loop.take_step(0, *loop.plan_step(0))
        return loop.step.optimizer.gradient

    fused = gradient()
    monkeypatch.setattr(fused_norm, "fuse_norms", lambda _: None)
    plain = gradient()
    assert 0 < (fused - plain).norm() < 1e-3 * plain.norm()


def test_a_block_with_another_norm_is_left_alone():
    block = Conv(1, 8)
    block.norm = torch.nn.GroupNorm(2, 8)
    fused_norm.fuse_norms(block)
    x = torch.randn(2, 8, 4, 4)
    assert torch.equal(block.finish(x), torch.nn.functional.silu(block.norm(x)))


def test_silu_is_right_far_from_zero():
    plain, fused = both(1)
    x = torch.linspace(-1, 1, 4001).view(1, 1, 1, -1)
    for block in (plain, fused):
        block.norm.weight.data.fill_(100)
    torch.testing.assert_close(fused.finish(x), plain.finish(x.double()).float(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_value_that_is_not_finite_spoils_its_channel_alone(dtype, value):
    x = torch.randn(2, 16, 8, 8).to(dtype)
    x[1, 3, 2, 2] = value
    y, dx, *_ = outcome(both(16)[1], x, torch.ones_like(x))
    for result in (y, dx):
        assert result.isfinite().all(dim=(0, 2, 3)).tolist() == [channel != 3 for channel in range(16)]


def test_a_frozen_norm_keeps_its_statistics():
    plain, fused = (block.eval() for block in both(8))
    x = torch.randn(2, 8, 4, 4)
    torch.testing.assert_close(fused.finish(x), plain.finish(x.double()).float())
    torch.testing.assert_close(fused.state_dict(), plain.float().state_dict())


@pytest.mark.skipif(sys.platform != "linux", reason="only there is it safe to fork")
def test_a_forked_child_can_train():
    code = """
import os, torch
from shuffledet.model.blocks import Conv
from shuffledet.fast.norm import fuse_norms
def step():
    block = Conv(3, 8)
    fuse_norms(block)
    block(torch.rand(2, 3, 4, 4)).sum().backward()
step()
if os.fork():
    assert os.wait()[1] == 0
else:
    step()
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=200)


def test_loops_run_on_torchs_threads_and_numba_starts_none():
    code = """
import ctypes, threading, numba, psutil, pytest, torch
from shuffledet.fast.norm import fuse_norms
from shuffledet.fast.threads import share_out
from shuffledet.model.blocks import Conv
torch.set_num_threads(3)
block, x, seen = Conv(3, 8), torch.rand(2, 8, 64, 64, requires_grad=True), []
wanted = block.finish(x)
fuse_norms(block)
note = ctypes.CFUNCTYPE(None, ctypes.c_int64)(lambda index: seen.append((index, threading.get_ident())))
loop = numba.njit(lambda index, count, note: note(index))
threads = psutil.Process().num_threads()
numba.njit(lambda note: share_out(loop, 6, (note,)), nogil=True)(note)
indices, runners = zip(*sorted(seen))
assert indices == (0, 1, 2, 3, 4, 5) and len(set(runners)) == 3, seen
assert (found := block.finish(x)).grad_fn.name() == "NormAndSiluBackward"
torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
assert psutil.Process().num_threads() <= threads and torch.get_num_threads() == 3
pytest.raises(ValueError, numba.threading_layer)
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=200)


@pytest.mark.parametrize("fault", ["a blocked library", "a damaged cache"])
def test_a_numba_that_fails_means_the_plain_path(fault, tmp_path):
    code = """
import logging, torch
from shuffledet.fast.training import speed_up
from shuffledet.model.blocks import Conv
logging.basicConfig(level=logging.INFO)
speed_up(block := Conv(3, 8), torch.empty(0), torch.float32, False)
for _ in range(2):
    assert block(torch.rand(2, 3, 4, 4)).grad_fn.name() == "SiluBackward0"
"""
    if fault == "a blocked library":
        (tmp_path / "llvmlite.py").write_text("raise OSError('blocked by policy')")
        code = f"import sys; sys.path.insert(0, {str(tmp_path)!r})" + code
    else:
        damage = "open(kernels.forward._cache._cache_file._index_path, 'w').close()"
        code = f"from shuffledet.fast import kernels; {damage}" + code
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env=environment, timeout=200
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Numba cannot be used") == 1
