"""Batch norm and SiLU together, as loops that Numba compiles.

A channels-last map is one long vector in which the channels repeat. It is cut into lines of whole pixels, long
enough for vector instructions, and what belongs to a channel is repeated to the length of a line. Each thread takes
a run of lines. bf16 comes as uint16, since NumPy has no such type.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
from numba import njit, types
from numba.extending import overload
from numpy import float32, int32, ndarray, uint32

from shuffledet.fast.threads import share_out

LINE = 384  # values, at least

# NaN and infinity must come through, so of fast math's liberties only the fused multiply-add is taken.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
# A thread's loop counts no references to its arrays, or the threads would all write to one counter at every line.
UNCOUNTED: dict[str, Any] = {"_nrt": False}
compiled, threaded = njit(**_OPTIONS), njit(**_OPTIONS, **UNCOUNTED)


def kept_on_disk(kernel: Any) -> Any:
    with suppress(RuntimeError):  # no folder can be written, so each run compiles it
        kernel.enable_caching()
    return kernel


@kept_on_disk
@compiled
def forward(
    x: ndarray,
    weight: ndarray,
    bias: ndarray,
    running: tuple,
    momentum: float,
    eps: float,
    threads: int,
    y: ndarray,
) -> ndarray:
    """Fill `y`, and update the `running` mean and variance. Returns the lines that `backward` needs."""
    channels, pixels = len(weight), len(x) // len(weight)
    lines = np.empty((4, _line_length(channels)), float32)
    mean, scale, gain, shift = lines[0], lines[1], lines[2], lines[3]
    for channel in range(channels):
        # Measured from one of the values, a variance keeps its digits however large the mean is.
        _spread(mean, channel, channels, widen(x[channel]))
    sums = np.zeros((threads, 2, len(mean)), float32)
    share_out(_sum_moments, threads, (x, mean, sums))
    for channel in range(channels):
        offset, square = _totals(sums, channel, channels)
        centre = mean[channel] + offset / pixels
        variance = abs(square - offset * offset / pixels) / pixels
        running[0][channel] += momentum * (centre - running[0][channel])
        running[1][channel] += momentum * (variance * pixels / (pixels - 1) - running[1][channel])
        _spread(mean, channel, channels, centre)
        _spread(scale, channel, channels, 1 / math.sqrt(variance + eps))
        _spread(gain, channel, channels, weight[channel] * scale[channel])
        _spread(shift, channel, channels, bias[channel])
    share_out(_activate, threads, (x, mean, gain, shift, y))
    return lines


@kept_on_disk
@compiled
def backward(x: ndarray, dy: ndarray, lines: ndarray, channels: int, threads: int, dx: ndarray) -> ndarray:
    """Fill `dx`. Returns the gradients of the norm's weight and bias."""
    mean, scale, gain, shift = lines[0], lines[1], lines[2], lines[3]
    sums = np.zeros((threads, 2, len(mean)), float32)
    share_out(_undo_silu, threads, (x, dy, mean, gain, shift, sums, dx))
    gradients, pixels = np.empty((2, channels), float32), len(x) // channels
    level, slope = np.empty_like(mean), np.empty_like(mean)
    for channel in range(channels):
        total, product = _totals(sums, channel, channels)
        gradients[0, channel], gradients[1, channel] = product * scale[channel], total
        _spread(level, channel, channels, total / pixels)
        _spread(slope, channel, channels, product * scale[channel] ** 2 / pixels)
    share_out(_undo_norm, threads, (x, mean, gain, level, slope, dx))
    return gradients


@threaded
def _sum_moments(thread: int, threads: int, x: ndarray, origin: ndarray, sums: ndarray) -> None:
    total, square = sums[thread, 0], sums[thread, 1]
    for start in _starts(len(x), len(origin), thread, threads):
        xs = x[start : start + len(origin)]
        for i in range(len(xs)):
            offset = widen(xs[i]) - origin[i]
            total[i] += offset
            square[i] += offset * offset


@threaded
def _activate(
    thread: int, threads: int, x: ndarray, mean: ndarray, gain: ndarray, shift: ndarray, y: ndarray
) -> None:
    for start in _starts(len(x), len(mean), thread, threads):
        xs, ys = x[start : start + len(mean)], y[start : start + len(mean)]
        for i in range(len(xs)):
            z = (widen(xs[i]) - mean[i]) * gain[i] + shift[i]
            ys[i] = narrow(z * _sigmoid(z), xs[i])


@threaded
def _undo_silu(
    thread: int,
    threads: int,
    x: ndarray,
    dy: ndarray,
    mean: ndarray,
    gain: ndarray,
    shift: ndarray,
    sums: ndarray,
    dz: ndarray,
) -> None:
    """The norm's output z is worked out again, which costs less than keeping it."""
    total, product = sums[thread, 0], sums[thread, 1]
    for start in _starts(len(x), len(mean), thread, threads):
        stop = start + len(mean)
        xs, dys, dzs = x[start:stop], dy[start:stop], dz[start:stop]
        for i in range(len(xs)):
            offset = widen(xs[i]) - mean[i]
            z = offset * gain[i] + shift[i]
            gate = _sigmoid(z)
            gradient = widen(dys[i]) * gate * (float32(1) + z - z * gate)
            total[i] += gradient
            product[i] += gradient * offset
            dzs[i] = narrow(gradient, xs[i])


@threaded
def _undo_norm(
    thread: int,
    threads: int,
    x: ndarray,
    mean: ndarray,
    gain: ndarray,
    level: ndarray,
    slope: ndarray,
    dz: ndarray,
) -> None:
    """A norm ignores any shift or stretch of a channel, so that part of the gradient is taken out, in place."""
    for start in _starts(len(x), len(mean), thread, threads):
        xs, dzs = x[start : start + len(mean)], dz[start : start + len(mean)]
        for i in range(len(xs)):
            ignored = level[i] + slope[i] * (widen(xs[i]) - mean[i])
            dzs[i] = narrow(gain[i] * (widen(dzs[i]) - ignored), xs[i])


@compiled
def _sigmoid(z: float32) -> float32:
    """To five digits, in plain arithmetic: a call to `exp` would keep a loop from being vectorised."""
    # exp(−z) is 2ⁿ × exp(r) with r small. The first is made from its bits, and the second by Padé's fraction.
    power = min(max(-z, float32(-40)), float32(40))
    n = np.rint(power * float32(1 / math.log(2)))
    r = power - n * float32(math.log(2))
    even = r * r + float32(12)
    above, below = even + float32(6) * r, even - float32(6) * r
    return below / (below + above * int32((int32(n) + 127) << 23).view(float32))


@compiled
def _line_length(channels: int) -> int:
    unit = channels * 16 // math.gcd(channels, 16)
    return -(-LINE // unit) * unit


@compiled
def _starts(size: int, line: int, thread: int, threads: int) -> range:
    count, own = -(-size // line), np.intp(thread)
    return range(count * own // threads * line, count * (own + 1) // threads * line, line)


@compiled
def _spread(line: ndarray, channel: int, channels: int, value: float) -> None:
    for i in range(channel, len(line), channels):
        line[i] = value


@compiled
def _totals(sums: ndarray, channel: int, channels: int) -> tuple[float, float]:
    """One channel's two sums, out of (threads, 2, line)."""
    first = second = 0.0
    for thread in range(len(sums)):
        for i in range(channel, sums.shape[2], channels):
            first, second = first + sums[thread, 0, i], second + sums[thread, 1, i]
    return first, second


def widen(stored: Any) -> Any:
    """A stored value in fp32. This and `narrow` exist only compiled, in a version for each type."""


def narrow(value: Any, like: Any) -> Any:
    """An fp32 value, rounded to the type of `like`."""


@overload(widen, strict=False)
def _widen_for(stored: Any) -> Callable[..., Any]:
    if stored == types.float32:
        return lambda stored: stored
    return lambda stored: uint32(stored << 16).view(float32)


@overload(narrow, strict=False)
def _narrow_for(value: Any, like: Any) -> Callable[..., Any]:
    if like == types.float32:
        return lambda value, like: value
    return lambda value, like: np.uint16(uint32(float32(value).view(uint32) + 0x8000) >> 16)
