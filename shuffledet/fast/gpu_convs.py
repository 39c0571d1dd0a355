"""A network's Convs as a GPU trains them best."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shuffledet.fast.exact import is_plain_conv, own_modules
from shuffledet.fast.streams import recording, side_stream
from shuffledet.logs import log


class GpuConvs:
    """All weights are cast by one kernel, and their gradients are found beside the rest of the backward pass."""

    def __init__(self, network: nn.Module, weights: Tensor, dtype: torch.dtype, triton: bool) -> None:
        """The network's trained parameters are views of `weights`."""
        self.weights, self.cast = weights, weights.to(dtype)
        self.fused = _fused_norm(weights.device, dtype) if triton else None
        self.stand_ins: dict[Tensor, Tensor] = {}  # that get a parameter's gradient in its place
        self._in_use: tuple[Tensor, ...] = ()  # by the side stream
        for block in filter(is_plain_conv, list(own_modules(network))):
            if (weight := block.conv.weight).requires_grad:
                view = self.cast.as_strided(weight.shape, weight.stride(), weight.storage_offset())
                self.stand_ins[weight] = view.detach().requires_grad_()
                conv = block.conv
                geometry = conv.stride, conv.padding, conv.dilation, conv.groups
                parts = self.stand_ins[weight], geometry, block.norm, block.activate
                block.forward = partial(self._forward, *parts)  # type: ignore[method-assign]

    @contextmanager
    def step(self) -> Iterator[None]:
        if self.cast is not self.weights:
            self.cast.copy_(self.weights)
        yield
        self._join()

    def _forward(self, weight: Tensor, geometry: Any, norm: Any, activate: bool, x: Tensor) -> Tensor:
        x = x.to(weight.dtype)
        x = (
            _Convolution.apply(x, weight, geometry, self)
            if recording(x.device)
            else F.conv2d(x, weight, None, *geometry)
        )
        if activate and norm.training and self.fused and self.fused.suits(x):
            return self.fused.norm_and_silu(norm, x)
        # Unlike the module, this spends no kernel on counting batches.
        statistics = norm.running_mean, norm.running_var
        x = F.batch_norm(x, *statistics, norm.weight, norm.bias, norm.training, norm.momentum, norm.eps)
        return F.silu(x) if activate else x

    def beside(self, work: Callable[[], Tensor], *inputs: Tensor) -> Tensor:
        """One work at a time, so that only its `inputs` are kept from being freed."""
        self._join()
        self._in_use, stream = inputs, side_stream(self.weights.device, "weights")
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            return work()

    def _join(self) -> None:
        if self._in_use:
            torch.cuda.current_stream().wait_stream(side_stream(self.weights.device, "weights"))
            self._in_use = ()


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, geometry: Any, convs: GpuConvs) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry, ctx.convs = geometry, convs
        return F.conv2d(x, weight, None, *geometry)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor, None, None]:
        (x, weight), (*steps, groups) = ctx.saved_tensors, ctx.geometry
        find = partial(
            torch.ops.aten.convolution_backward, dy, x, weight, None, *steps, False, (0, 0), groups
        )
        gradient = ctx.convs.beside(lambda: find((False, True, False))[1], dy, x)
        return find((True, False, False))[0] if ctx.needs_input_grad[0] else None, gradient, None, None


@cache
def _fused_norm(device: torch.device, dtype: torch.dtype) -> Any:
    """Triton's kernels, if they run here and give PyTorch's result. They need Triton, a C compiler and a card that
    it supports."""
    try:
        from shuffledet.fast import gpu_norm

        x = torch.arange(2 * 40 * 300, device=device).sin().view(2, 40, 20, 15).to(dtype).requires_grad_()
        norm = nn.BatchNorm2d(40, device=device)
        with torch.enable_grad():
            ours, plain = (
                (y, *torch.autograd.grad(y, x, y)) for y in (gpu_norm.norm_and_silu(norm, x), F.silu(norm(x)))
            )
        torch.testing.assert_close(ours, plain, atol=0.05, rtol=0.05)
    except Exception as error:  # each of those fails in a way of its own
        log.info(f"Triton's norm cannot be used here ({type(error).__name__}), so PyTorch's is")
        return None
    return gpu_norm
