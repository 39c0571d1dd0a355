"""Convolutions in fp32 on a processor with AVX2 and no more, as most laptops have. This chooses each one's method."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shuffledet.arguments import listed
from shuffledet.fast import pointwise, prototypes, winograd
from shuffledet.fast.exact import is_ours, is_plain_conv, own_modules, pass_on
from shuffledet.fast.trial import succeeds
from shuffledet.fast.vectors import COLUMNS, LANES
from shuffledet.fast.weight_gradient import weight_gradient
from shuffledet.model.backbones import Backbone
from shuffledet.model.blocks import C2PSA, C3, SPPF, C2f

# Winograd's method first makes four times as many weights, which takes time and, for each thread, memory.
LEAST_PIXELS, MOST_PAIRS = 1024, 512**2  # in a batch; of an input and an output


def speed_up_convolutions(network: nn.Module) -> bool:
    """Returns whether `convolve` works here."""
    if not succeeds(_compile):
        return False
    for block in list(own_modules(network)):
        if isinstance(block, C2f | C3 | SPPF | C2PSA) and is_ours(block.exit) and _convs_of(block.exit):
            pass_on(block.concat)
        for conv in _convs_of(block):
            conv.forward = partial(
                convolve, weight=conv.weight, stride=conv.stride[0], padding=conv.padding[0]
            )
    return True


def _convs_of(block: nn.Module) -> list[Any]:
    """Those that `convolve` can stand in for."""
    parts = block.modules() if isinstance(block, Backbone) else [block.conv] if is_plain_conv(block) else []
    return [conv for conv in parts if type(conv) is nn.Conv2d and _is_ordinary(conv)]


def _is_ordinary(conv: Any) -> bool:
    is_square = all(len(set(pair)) == 1 for pair in (conv.kernel_size, conv.stride, conv.padding))
    is_dense = conv.groups == 1 and conv.dilation == (1, 1)
    return is_square and is_dense and conv.padding_mode == "zeros" and conv.bias is None


def _compile() -> None:
    x = torch.ones(1, COLUMNS, 1, 1)
    weight_gradient(x, x, 1, 1, 0)
    pointwise.convolve([x], torch.ones(COLUMNS, COLUMNS, 1, 1))


def _compile_winograd() -> None:
    winograd.convolve(torch.ones(1, LANES, 1, 1), torch.ones(LANES, LANES, 3, 3))


def convolve(maps: Tensor | Sequence[Tensor], weight: Tensor, stride: int = 1, padding: int = 0) -> Tensor:
    """Of one map, or of several side by side."""
    maps, (outputs, inputs, kernel, _) = listed(maps), weight.shape
    widths, is_readable = [x.shape[1] for x in maps], _is_readable(maps, weight, inputs)
    if is_readable and (kernel, stride, padding) == (1, 1, 0) and math.gcd(outputs, *widths) % COLUMNS == 0:
        return _Pointwise.apply(weight, *maps)
    x = torch.cat(maps, dim=1) if maps[1:] else maps[0]
    repays = x.numel() >= LEAST_PIXELS * inputs and inputs * outputs <= MOST_PAIRS
    fits = (kernel, stride, padding) == (3, 1, 1) and math.gcd(inputs, outputs) % LANES == 0
    if is_readable and fits and repays and succeeds(_compile_winograd):
        return _Winograd.apply(weight, _packed(x))
    if is_readable and outputs % COLUMNS == 0:
        return _Direct.apply(weight, _packed(x), stride, padding)
    return F.conv2d(x, weight, None, stride, padding)


def enlarge(x: Tensor, kernel: Tensor) -> Tensor:
    fits = _is_readable([x], kernel, len(kernel) - 1) and x.shape[1] % COLUMNS == 0
    return (_Enlarging.apply if fits else prototypes.enlarge)(x, kernel)


def _is_readable(maps: Sequence[Tensor], weight: Tensor, inputs: int) -> bool:
    """The loops trust their addresses, so whatever is amiss goes to PyTorch, which will name it."""
    is_alike = all(x.ndim == 4 and (len(x), x.shape[2:]) == (len(maps[0]), maps[0].shape[2:]) for x in maps)
    is_plain = all(x.is_cpu and x.dtype == torch.float32 and x.numel() for x in (*maps, weight))
    return is_alike and is_plain and sum(x.shape[1] for x in maps) == inputs


def _packed(x: Tensor) -> Tensor:
    return x.contiguous(memory_format=torch.channels_last)


class _Pointwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, *maps: Tensor) -> Tensor:
        readable = [x if pointwise.pixel_step(x) else _packed(x) for x in maps]
        ctx.save_for_backward(weight, *readable)
        return pointwise.convolve(readable, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        weight, *maps = ctx.saved_tensors
        return tuple(pointwise.gradients(maps, weight, _packed(dy)))


class _Winograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, x: Tensor) -> Tensor:
        ctx.save_for_backward(weight, x)
        return winograd.convolve(x, weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (weight, x), (needs_dw, needs_dx), dy = ctx.saved_tensors, ctx.needs_input_grad, _packed(dy)
        dw = winograd.weight_gradient(x, dy) if needs_dw else None
        return dw, winograd.convolve(dy, weight.transpose(0, 1).flip(2, 3)) if needs_dx else None


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, x: Tensor, stride: int, padding: int) -> Tensor:
        ctx.save_for_backward(weight, x)
        ctx.geometry = stride, padding
        return F.conv2d(x, weight, None, stride, padding)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, Tensor | None, None, None]:
        (weight, x), (stride, padding), dy, dw, dx = ctx.saved_tensors, ctx.geometry, _packed(dy), None, None
        if ctx.needs_input_grad[0]:
            dw = weight_gradient(x, dy, weight.shape[2], stride, padding)
        if ctx.needs_input_grad[1]:
            geometry = [stride] * 2, [padding] * 2, [1, 1], False, [0, 0], 1
            dx, _, _ = torch.ops.aten.convolution_backward(
                dy, x, weight, None, *geometry, [True, False, False]
            )
        return dw, dx, None, None


class _Enlarging(torch.autograd.Function):
    """A transposed convolution, which is a plain one with its input and its output's gradient exchanged."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kernel: Tensor) -> Tensor:
        ctx.save_for_backward(x, kernel)
        return prototypes.enlarge(x, kernel)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        (x, kernel), dy = ctx.saved_tensors, _packed(dy)
        # The bias's input is the same in every image, so the sum of their gradients will do.
        ones = _packed(torch.ones_like(x[:1, :COLUMNS]))
        parts = (
            weight_gradient(dy, _packed(x), 4, 2, 1),
            weight_gradient(_packed(dy.sum(0, True)), ones, 4, 2, 1),
        )
        return F.conv2d(dy, kernel[:-1], None, 2, 1), torch.cat(parts)[: len(kernel)]
