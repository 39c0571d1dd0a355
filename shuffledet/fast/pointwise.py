"""A 1×1 convolution of several maps side by side, which reads each where it lies, so that none is copied to join
them. Its backward pass finds every gradient from one reading of the output's."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from shuffledet.fast.kernels import compiled, kept_on_disk, threaded
from shuffledet.fast.threads import share_out
from shuffledet.fast.vectors import COLUMNS, address, multiply

BLOCK = 96  # pixels


def convolve(maps: Sequence[Tensor], weight: Tensor) -> Tensor:
    """For channels-last maps in fp32, or slices of their channels. Every width is a multiple of COLUMNS."""
    y = _empty(maps[0], len(weight))
    _run(maps, [], y, weight.flatten(1), torch.empty(0))
    return y


def gradients(maps: Sequence[Tensor], weight: Tensor, dy: Tensor) -> list[Tensor]:
    """The weight's, and then each map's."""
    found, matrix = [_empty(x, x.shape[1]) for x in maps], weight.flatten(1).T
    sums = torch.empty(_threads(dy), *matrix.shape)
    _run(maps, found, dy, matrix, sums)
    return [sums.sum(0).T[..., None, None], *found]


def _empty(like: Tensor, width: int) -> Tensor:
    return torch.empty(len(like), width, *like.shape[2:], memory_format=torch.channels_last)


def _threads(y: Tensor) -> int:
    return min(torch.get_num_threads(), -(-y.numel() // (y.shape[1] * BLOCK)))


def _run(maps: Sequence[Tensor], slopes: Sequence[Tensor], y: Tensor, matrix: Tensor, sums: Tensor) -> None:
    """With `slopes`, which take the maps' gradients, `y` is a gradient too, and `sums` takes the weights'."""
    groups, table, inputs = matrix.unflatten(0, (-1, COLUMNS)).mT.contiguous(), [], 0
    for x, dx in zip(maps, slopes or maps, strict=True):
        table.append((address(x), pixel_step(x), x.shape[1], inputs, address(dx)))
        inputs += x.shape[1]
    sizes = y.numel() // y.shape[1], inputs, y.shape[1]
    _share(_threads(y), np.array(table, np.int64), *map(address, (y, groups, sums)), sizes, bool(slopes))


def pixel_step(x: Tensor) -> int:
    """From one pixel's channels to the next one's, or 0 if the map is not laid out so."""
    (_, width, rows, columns), step = x.shape, x.stride(3)
    if x.is_contiguous(memory_format=torch.channels_last):
        return width
    return step if x.stride() == (rows * columns * step, 1, columns * step, step) else 0


@kept_on_disk
@compiled
def _share(threads: int, *arguments: object) -> None:
    share_out(_take_blocks, threads, arguments)


@threaded
def _take_blocks(
    thread: int, threads: int, maps: ndarray, y: int, weights: int, sums: int, sizes: tuple, is_backward: bool
) -> None:
    pixels, inputs, outputs = sizes
    start, stop, groups = pixels * thread // threads, pixels * (thread + 1) // threads, outputs // COLUMNS
    for first in range(start, stop, BLOCK):
        count, ys = min(BLOCK, stop - first), y + first * outputs
        for own in maps:
            xs, step, width, channel = own[0] + first * own[1], own[1], own[2], own[3]
            if is_backward:
                right = weights + channel * outputs, COLUMNS, outputs * COLUMNS
                slopes = own[4] + first * width, width, COLUMNS, False
                multiply((ys, outputs, 1, 0), right, slopes, (count, width // COLUMNS, 1, outputs))
                totals = sums + (thread * inputs + channel) * outputs, outputs, COLUMNS, first > start
                multiply((xs, 1, step, 0), (ys, outputs, COLUMNS), totals, (width, groups, 1, count))
            else:
                right = weights + channel * COLUMNS, COLUMNS, inputs * COLUMNS
                results = ys, outputs, COLUMNS, channel > 0
                multiply((xs, step, 1, 0), right, results, (count, groups, 1, width))
