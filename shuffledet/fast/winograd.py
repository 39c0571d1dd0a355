"""3×3 convolutions by Winograd's method (Lavin and Gray, 2016), which takes a quarter of the multiplications.

Along one axis, four outputs are `LEAVING @ ((ENTERING @ six inputs) × (WEIGHING @ three taps))`. So a map is cut into
tiles, and each enters as 6×6 points. Each point has one matrix product over the channels, and the products leave as
4×4 pixels. The tiles are taken in blocks that stay in the cache.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.nn import functional as F

from shuffledet.fast.kernels import compiled, kept_on_disk, threaded
from shuffledet.fast.threads import share_out
from shuffledet.fast.vectors import COLUMNS, address, multiply, start_of, transforms

ENTERING = np.array(
    [
        [4, 0, -5, 0, 1, 0],
        [0, -4, -4, 1, 1, 0],
        [0, 4, -4, -1, 1, 0],
        [0, -2, -1, 2, 1, 0],
        [0, 2, -1, -2, 1, 0],
        [0, 4, 0, -5, 0, 1],
    ]
)
WEIGHING = np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24
LEAVING = np.array([[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]])
SIDE, POINTS = 4, 36
BLOCK = 48  # tiles

_ENTER, _LEAVE, _RETURN = range(3)  # the last takes an output's gradient back to the points
_transform = transforms([ENTERING, LEAVING, LEAVING.T])
_BOTH_WAYS = torch.from_numpy(np.kron(WEIGHING, WEIGHING)).float()


class _Map(NamedTuple):
    address: int
    rows: int
    columns: int
    channels: int
    move: int  # between it and its points
    pitch: int  # from one tile's point to the next tile's


def convolve(x: Tensor, weight: Tensor) -> Tensor:
    """With a padding of 1, for channels-last maps in fp32 that have a multiple of LANES channels."""
    y = torch.empty(len(x), len(weight), *x.shape[2:], memory_format=torch.channels_last)
    padded = F.pad(weight, [0] * 7 + [-len(weight) % COLUMNS])
    taps = padded.unflatten(0, (-1, COLUMNS)).permute(3, 4, 0, 2, 1).reshape(9, -1)
    _run(x, y, _LEAVE, _BOTH_WAYS @ taps)
    return y


def weight_gradient(x: Tensor, dy: Tensor) -> Tensor:
    sums = torch.empty(_threads(x), POINTS, x.shape[1], _round_up(dy.shape[1], COLUMNS))
    _run(x, dy, _RETURN, sums)
    taps = (_BOTH_WAYS.T @ sums.flatten(2)).sum(0).view(3, 3, *sums.shape[2:])
    return taps.permute(3, 2, 0, 1)[: dy.shape[1]]


def _round_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


def _tiles(x: Tensor) -> int:
    return len(x) * -(-x.shape[2] // SIDE) * -(-x.shape[3] // SIDE)


def _threads(x: Tensor) -> int:
    return min(torch.get_num_threads(), -(-_tiles(x) // BLOCK))


def _run(x: Tensor, y: Tensor, move: int, weights: Tensor) -> None:
    """`weights` has their points; or, if `y` is a gradient, takes each thread's sums for them."""
    (_, inputs, rows, columns), outputs, threads = x.shape, y.shape[1], _threads(x)
    source = _Map(address(x), rows, columns, inputs, _ENTER, inputs)
    target = _Map(address(y), rows, columns, outputs, move, _round_up(outputs, COLUMNS))
    # Each thread has the points of both maps, and a pixel for each that stands for all beyond its edge.
    scratch = torch.empty(threads, (POINTS * BLOCK + 1) * (inputs + target.pitch) + 2 * POINTS * COLUMNS)
    scratch[:, : None if outputs % COLUMNS else inputs + outputs] = 0
    tables = np.empty((threads, 3, POINTS), np.int64)
    _share(threads, _tiles(x), source, target, address(weights), scratch.numpy(), tables)


@kept_on_disk
@compiled
def _share(threads: int, *arguments: object) -> None:
    share_out(_take_blocks, threads, arguments)


@threaded
def _take_blocks(
    thread: int, threads: int, tiles: int, x: _Map, y: _Map, weights: int, scratch: ndarray, tables: ndarray
) -> None:
    inputs, outputs, groups, finds_weights = x.pitch, y.pitch, y.pitch // COLUMNS, y.move == _RETURN
    beyond_x = start_of(scratch[thread])
    beyond_y, xs = beyond_x + inputs, beyond_x + inputs + outputs
    ys, own = xs + POINTS * _plane(x), tables[thread]

    start, stop = tiles * thread // threads, tiles * (thread + 1) // threads
    for first in range(start, stop, BLOCK):
        count = min(BLOCK, stop - first)
        _move_tiles(x, first, count, beyond_x, xs, own)
        if finds_weights:
            _move_tiles(y, first, count, beyond_y, ys, own)
        for point in range(POINTS):
            left, results = xs + point * _plane(x), ys + point * _plane(y)
            if finds_weights:
                sums = weights + (thread * POINTS + point) * inputs * outputs, outputs, COLUMNS, first > start
                multiply((left, 1, inputs, 0), (results, outputs, COLUMNS), sums, (inputs, groups, 1, count))
            else:
                right = weights + point * inputs * outputs, COLUMNS, inputs * COLUMNS
                sums = results, outputs, COLUMNS, False
                multiply((left, inputs, 1, 0), right, sums, (count, groups, 1, inputs))
        if not finds_weights:
            _move_tiles(y, first, count, beyond_y, ys, own)


@threaded
def _plane(x: _Map) -> int:
    """One point of a block's tiles. It is a little longer than they are, or all would share a few cache lines."""
    return BLOCK * x.pitch + COLUMNS


@threaded
def _move_tiles(x: _Map, first: int, count: int, beyond: int, planes: int, tables: ndarray) -> None:
    """Between a map and the planes of its points. A pixel outside the map lies at `beyond`."""
    padding = 1 if x.move == _ENTER else 0
    side, down, across = SIDE + 2 * padding, -(-x.rows // SIDE), -(-x.columns // SIDE)
    points, inner, edge = tables[0], tables[1], tables[2]
    for index in range(POINTS):
        points[index] = index * _plane(x)
        inner[index] = (index // side * x.columns + index % side) * x.channels
    for tile in range(count):
        line, left = (first + tile) // across, (first + tile) % across * SIDE - padding
        image, top = line // down, line % down * SIDE - padding
        corner, pixels = x.address + ((image * x.rows + top) * x.columns + left) * x.channels, inner
        if min(top, left) < 0 or top + side > x.rows or left + side > x.columns:
            pixels = edge
            for row in range(side):
                for column in range(side):
                    is_inside = (0 <= top + row < x.rows) & (0 <= left + column < x.columns)
                    edge[row * side + column] = inner[row * side + column] if is_inside else beyond - corner
        squares = (corner, pixels), (planes + tile * x.pitch, points)
        source, target = squares[::-1] if x.move == _LEAVE else squares
        _transform(x.move, source, target, x.channels)
