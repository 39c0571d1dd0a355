"""A batch's warp and colours as one loop that Numba compiles, where tensors would take dozens of passes."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy import float32, ndarray, uint64
from torch import Tensor

from shuffledet.data.batches import augment
from shuffledet.data.batches.plan import Plan
from shuffledet.fast.kernels import compiled, kept_on_disk, threaded
from shuffledet.fast.threads import share_out
from shuffledet.fast.trial import succeeds

_LANES, _HALVES = uint64(0x00FF_00FF_00FF), uint64(0x0040_0040_0040)


def paint(plan: Plan, shape: Sequence[int]) -> Tensor:
    if not succeeds(_compile):
        return augment.paint(plan, shape)
    left, column, across = augment.along(plan, 0, shape[1])
    top, row, down = augment.along(plan, 1, shape[0])
    pitches = plan.sizes[..., 0] + 2
    lines = plan.starts[..., None] + row * pitches[..., None]
    images = torch.empty(len(top), *shape, 3)
    whole = (
        x.long().contiguous().numpy() for x in (left.sum(1), top.sum(1), pitches, column, across, lines, down)
    )
    _paint(plan.pixels.numpy(), *whole, (plan.colours / 255).contiguous().numpy(), images.numpy())
    return images.permute(0, 3, 1, 2)


def _compile() -> None:
    whole = (np.zeros([0] * axes, np.int64) for axes in (1, 1, 2, 3, 3, 3, 3))
    _paint(np.zeros(0, np.int32), *whole, np.zeros((0, 3, 3), float32), np.zeros((0, 0, 0, 3), float32))


@kept_on_disk
@compiled
def _paint(*arguments: ndarray) -> None:
    images = arguments[-1]
    share_out(_paint_row, len(images) * images.shape[1], arguments)


@threaded
def _paint_row(
    number: int,
    _: int,
    pixels: ndarray,
    lefts: ndarray,
    tops: ndarray,
    pitches: ndarray,
    columns: ndarray,
    across: ndarray,
    lines: ndarray,
    down: ndarray,
    colours: ndarray,
    images: ndarray,
) -> None:
    image, y = divmod(number, images.shape[1])
    mixing, row = colours[image], images[image, y]
    for side in range(2):
        tile = side + 2 * (y >= tops[image])
        upper = pixels[lines[image, tile, y] :]
        lower = upper[pitches[image, tile] :]
        nearer, weights, weight = columns[image, tile], across[image, tile], down[image, tile, y]
        for x in range(uint64(side * lefts[image]), uint64(len(row) if side else lefts[image])):
            first, second = uint64(nearer[x]), uint64(nearer[x] + 1)
            above = _blend(_spread(upper[first]), _spread(upper[second]), weights[x])
            mixed = _blend(above, _blend(_spread(lower[first]), _spread(lower[second]), weights[x]), weight)
            red, blue, green = _lane(mixed, 0), _lane(mixed, 1), _lane(mixed, 2)
            for channel in range(3):
                value = mixing[channel, 0] * red + mixing[channel, 1] * green + mixing[channel, 2] * blue
                row[x, channel] = float32(0) if value < 0 else float32(1) if value > 1 else value


@threaded
def _spread(pixel: np.int32) -> uint64:
    """Red, blue and green, 16 bits apart, so that each has room to grow."""
    bits = uint64(np.uint32(pixel))
    return (bits | bits << uint64(24)) & _LANES


@threaded
def _lane(spread: uint64, number: int) -> float32:
    return float32(np.uint8(spread >> uint64(16 * number)))


@threaded
def _blend(first: uint64, second: uint64, weight: int) -> uint64:
    return (first * uint64(128 - weight) + second * uint64(weight) + _HALVES) >> uint64(7) & _LANES
