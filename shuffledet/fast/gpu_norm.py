"""A Conv's norm and SiLU as Triton kernels, which read a map twice each way where PyTorch's read it four times.

A channels-last map is a table with a row for each cell. Each direction first sums bands of rows, and then goes
over the rows again with the totals. Sizes are not compiled in, so four kernels serve every network.
"""

# Triton reads a kernel's annotations as its own types, so the kernels have none.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

ROWS, CHANNELS = tl.constexpr(128), tl.constexpr(32)  # of the tile that a program holds
BANDS = tl.constexpr(128)  # at most
PROGRAMS = 1024  # enough to fill any card
_SIZES = ["cells", "octets", "dy_octets", "bands"]  # widths come in eights, so that loads are 16 bytes wide


def suits(x: Tensor) -> bool:
    return x.shape[1] % 8 == 0 and x.shape[1] < x.numel() < 2**28


def norm_and_silu(norm: nn.BatchNorm2d, x: Tensor) -> Tensor:
    return _NormAndSilu.apply(x.contiguous(memory_format=torch.channels_last), norm.weight, norm.bias, norm)


class _NormAndSilu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any) -> Tensor:
        sizes, summing, writing, sums = _layout(x)
        y, moments = torch.empty_like(x), weight.new_empty(2, len(weight))
        _sum_values[summing](x, sums, *sizes)
        running = norm.running_mean, norm.running_var, float(norm.momentum), norm.eps
        _normalise[writing](x, y, sums, moments, weight, bias, *running, *sizes, summing[1])
        ctx.save_for_backward(x, moments, weight, bias)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, *line = ctx.saved_tensors
        sizes, summing, writing, sums = _layout(x)
        # After a concatenation, dy is some columns of a wider table, and is read where it lies.
        (_, _, rows, columns), pitch = x.shape, dy.stride(3)
        is_table = dy.stride() == (rows * columns * pitch, 1, columns * pitch, pitch)
        if not is_table or pitch % 8 or dy.storage_offset() % 8 or len(x) * dy.stride(0) >= 2**31:
            dy, pitch = torch.empty_like(x).copy_(dy), x.shape[1]
        dx, gradients = torch.empty_like(x), torch.empty_like(line[0])
        _sum_gradients[summing](x, dy, sums, *line, *sizes, pitch // 8)
        _input_gradient[writing](x, dy, dx, sums, gradients, *line, *sizes, pitch // 8, summing[1])
        return dx, gradients[1], gradients[0], None


def _layout(x: Tensor) -> tuple[tuple[int, int], tuple[int, int], tuple[int, int], Tensor]:
    """The table's sizes, the grids of the two passes, and room for two sums of each band."""
    width = x.shape[1]
    cells, across = x.numel() // width, -(-width // CHANNELS.value)
    down = min(-(-cells // (2 * ROWS.value)), max(PROGRAMS // across, 1))
    bands = min(down, BANDS.value)
    sums = torch.empty(bands, 2, width, dtype=torch.float32, device=x.device)
    return (cells, width // 8), (across, bands), (across, down), sums


@triton.jit
def _columns(octets):
    columns = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    return columns, columns < octets * 8


@triton.jit
def _tile(first, cells, octets, pitch):
    """Where the tile from row `first` lies in a table whose rows are `pitch` octets apart, and what of it exists."""
    columns, real = _columns(octets)
    rows = first + tl.arange(0, ROWS)
    return rows[:, None] * (pitch * 8) + columns[None, :], (rows < cells)[:, None] & real[None, :]


@triton.jit
def _store_band(sums, first, second, octets):
    columns, real = _columns(octets)
    own = sums + tl.program_id(1) * (octets * 16) + columns
    tl.store(own, tl.sum(first, 0), real)
    tl.store(own + octets * 8, tl.sum(second, 0), real)


@triton.jit
def _totals(sums, octets, bands):
    columns, real = _columns(octets)
    band = tl.arange(0, BANDS)[:, None]
    places, exists = sums + band * (octets * 16) + columns[None, :], (band < bands) & real[None, :]
    return tl.sum(tl.load(places, exists, 0.0), 0), tl.sum(tl.load(places + octets * 8, exists, 0.0), 0)


@triton.jit(do_not_specialize=_SIZES)
def _sum_values(x, sums, cells, octets):
    columns, real = _columns(octets)
    origin = tl.load(x + columns, real, 0.0).to(
        tl.float32
    )  # measured from here, the squares keep their digits
    total, squares = tl.zeros((ROWS, CHANNELS), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for first in tl.range(tl.program_id(1) * ROWS, cells, tl.num_programs(1) * ROWS, num_stages=4):
        places, exists = _tile(first, cells, octets, octets)
        value = tl.where(exists, tl.load(x + places, exists).to(tl.float32) - origin[None, :], 0.0)
        total += value
        squares += value * value
    _store_band(sums, total, squares, octets)


@triton.jit(do_not_specialize=_SIZES)
def _normalise(
    x, y, sums, moments, weight, bias, running_mean, running_var, momentum, eps, cells, octets, bands
):
    columns, real = _columns(octets)
    total, squares = _totals(sums, octets, bands)
    offset = total / cells
    mean = offset + tl.load(x + columns, real, 0.0).to(tl.float32)
    variance = tl.maximum(squares / cells - offset * offset, 0.0, propagate_nan=tl.PropagateNan.ALL)
    scale = tl.rsqrt(variance + eps)
    if tl.program_id(1) == 0:
        tl.store(moments + columns, mean, real)
        tl.store(moments + octets * 8 + columns, scale, real)
        old_mean, old_variance = tl.load(running_mean + columns, real), tl.load(running_var + columns, real)
        unbiased = variance * cells / (cells - 1)
        tl.store(running_mean + columns, old_mean + momentum * (mean - old_mean), real)
        tl.store(running_var + columns, old_variance + momentum * (unbiased - old_variance), real)
    gain = scale * tl.load(weight + columns, real, 0.0)
    shift = tl.load(bias + columns, real, 0.0) - mean * gain
    for first in tl.range(tl.program_id(1) * ROWS, cells, tl.num_programs(1) * ROWS):
        places, exists = _tile(first, cells, octets, octets)
        value = tl.load(x + places, exists).to(tl.float32) * gain[None, :] + shift[None, :]
        tl.store(y + places, value * tl.sigmoid(value), exists)


@triton.jit
def _line(moments, weight, bias, octets):
    """Each channel's mean, scale, weight and bias, as rows."""
    columns, real = _columns(octets)
    columns, real = columns[None, :], real[None, :]
    mean, scale = tl.load(moments + columns, real, 0.0), tl.load(moments + octets * 8 + columns, real, 0.0)
    return mean, scale, tl.load(weight + columns, real, 0.0), tl.load(bias + columns, real, 0.0)


@triton.jit
def _through_silu(x, dy, line, first, cells, octets, dy_octets: int):
    """A tile's standardised values, and the gradient at the norm's output."""
    mean, scale, weight, bias = line
    places, exists = _tile(first, cells, octets, octets)
    dy_places, _ = _tile(first, cells, octets, dy_octets)
    standard = (tl.load(x + places, exists, 0.0).to(tl.float32) - mean) * scale
    value = standard * weight + bias
    gate = tl.sigmoid(value)
    return standard, tl.load(dy + dy_places, exists, 0.0).to(tl.float32) * gate * (1 + value * (1 - gate))


@triton.jit(do_not_specialize=_SIZES)
def _sum_gradients(x, dy, sums, moments, weight, bias, cells, octets, dy_octets):
    line = _line(moments, weight, bias, octets)
    total, along = tl.zeros((ROWS, CHANNELS), tl.float32), tl.zeros((ROWS, CHANNELS), tl.float32)
    for first in tl.range(tl.program_id(1) * ROWS, cells, tl.num_programs(1) * ROWS, num_stages=3):
        standard, gradient = _through_silu(x, dy, line, first, cells, octets, dy_octets)
        total += gradient
        along += gradient * standard
    _store_band(sums, total, along, octets)


@triton.jit(do_not_specialize=_SIZES)
def _input_gradient(x, dy, dx, sums, gradients, moments, weight, bias, cells, octets, dy_octets, bands):
    columns, real = _columns(octets)
    total, along = _totals(sums, octets, bands)  # which are the bias's gradient and the weight's
    if tl.program_id(1) == 0:
        tl.store(gradients + columns, total, real)
        tl.store(gradients + octets * 8 + columns, along, real)
    line = _line(moments, weight, bias, octets)
    gain, level, slope = line[1] * line[2], total[None, :] / cells, along[None, :] / cells
    for first in tl.range(tl.program_id(1) * ROWS, cells, tl.num_programs(1) * ROWS):
        standard, gradient = _through_silu(x, dy, line, first, cells, octets, dy_octets)
        places, exists = _tile(first, cells, octets, octets)
        tl.store(dx + places, gain * (gradient - level - standard * slope), exists)
