"""Convolutions in fp32 on a processor with AVX2 and no more, as most laptops have."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shuffledet.fast.exact import is_plain_conv, own_modules
from shuffledet.fast.trial import succeeds
from shuffledet.fast.weight_gradient import OUTPUTS, weight_gradient


def speed_up_convolutions(network: nn.Module) -> bool:
    """Returns whether `convolve` works here."""
    if not succeeds(_compile):
        return False
    for block in own_modules(network):
        if is_plain_conv(block) and _suits(conv := block.conv):
            geometry: dict[str, Any] = {"stride": conv.stride[0], "padding": conv.padding[0]}
            conv.forward = partial(convolve, weight=conv.weight, **geometry)  # type: ignore[method-assign]
    return True


def _suits(conv: Any) -> bool:
    is_square = all(across == down for across, down in (conv.kernel_size, conv.stride, conv.padding))
    return is_square and conv.groups == 1 and conv.dilation == (1, 1) and conv.bias is None


def _compile() -> None:
    x = torch.ones(1, 16, 2, 2)
    weight_gradient(x, _onednn(x, torch.ones(16, 16, 3, 3), 1, 1), 3, 1, 1)


def convolve(x: Tensor, weight: Tensor, stride: int = 1, padding: Any = 0) -> Tensor:
    if len(weight) % OUTPUTS:
        return F.conv2d(x, weight, None, stride, padding)
    return _Convolution.apply(x.contiguous(memory_format=torch.channels_last), weight, stride, padding)


def _onednn(x: Tensor, weight: Tensor, stride: int = 1, padding: int = 0) -> Tensor:
    """Asked for by name: on one thread, torch would give a 1×1 convolution to slower code."""
    return torch.mkldnn_convolution(x, weight, None, [padding] * 2, [stride] * 2, [1, 1], 1)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = stride, padding
        return _onednn(x, weight, stride, padding)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        (x, weight), (stride, padding), dx, dw = ctx.saved_tensors, ctx.geometry, None, None
        dy, kernel = dy.contiguous(memory_format=torch.channels_last), weight.shape[2]
        if ctx.needs_input_grad[0] and (kernel, stride, padding) == (1, 1, 0):
            dx = _onednn(dy, weight.transpose(0, 1))
        elif ctx.needs_input_grad[0]:
            geometry = [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], 1
            dx, _, _ = torch.ops.aten.convolution_backward(
                dy, x, weight, None, *geometry, [True, False, False]
            )
        if ctx.needs_input_grad[1]:
            dw = weight_gradient(x, dy, kernel, stride, padding)
        return dx, dw, None, None
