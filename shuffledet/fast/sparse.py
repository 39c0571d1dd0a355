"""Runs a head's branches on the few parts of a map where something was found, and nowhere else."""

import math
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from shuffledet.data.batches.letterbox import round_up
from shuffledet.fast.exact import is_ours
from shuffledet.fast.fuse import FusedConv
from shuffledet.model.heads.detect import Detect
from shuffledet.model.heads.outputs import Proposals, cell_grid, decode_boxes
from shuffledet.model.heads.segment import Segment

SPARSE_SHARE = 0.12  # past this share of a level's cells, running a branch on the whole map is quicker
BAND_HEIGHTS = 6  # each is compiled when it is first met
MARGIN = 2  # rows of a band that feel its edge, through two 3×3 Convs and a mask's resizing
_DOWN, _ACROSS = np.mgrid[-1:2, -1:2].reshape(2, 9)


def suits(head: Detect) -> bool:
    parts = [part for branch in head.box_branches for part in list(branch.children())[:2]]
    return is_ours(head) and bool(parts) and all(isinstance(part, FusedConv) for part in parts)


def propose(head: Detect, maps: Sequence[Tensor], size: Sequence[int], confidence: float) -> Proposals:
    """Classes come first. Boxes and masks, a quarter of the work, are then found only where they are needed."""
    scores, coefficients, prototypes = head.classify(maps).float().sigmoid(), None, None
    sizes = [x.shape[2] * x.shape[3] for x in maps]
    confident = (scores.amax(dim=2) > confidence).split(sizes, dim=1)
    levels = [ChosenCells(x, mask.flatten().nonzero()[:, 0]) for x, mask in zip(maps, confident, strict=True)]
    side_logits = torch.cat(list(map(ChosenCells.run, levels, head.box_branches)))
    owners, cells = _in_head_order(levels, sizes)
    with torch.autocast(scores.device.type, enabled=False):
        boxes = decode_boxes(side_logits, kept_grid(size, tuple(head.strides), scores.device)[cells])
    if isinstance(head, Segment) and len(boxes):
        coefficients = torch.cat(list(map(ChosenCells.run, levels, head.coefficient_branches)))
        prototypes = prototypes_under(boxes, head.prototypes, maps[0], head.strides[0])
    return Proposals(owners, scores[owners, cells], boxes, coefficients, prototypes)


class Patches(NamedTuple):
    """The nine cells round each of N cells; both are (N × 9,)."""

    numbers: np.ndarray
    off_map: np.ndarray


class ChosenCells:
    """Some cells of the map `x`, by their numbers: image by image, and row by row."""

    def __init__(self, x: Tensor, numbers: Tensor) -> None:
        self.x, self.numbers = x, numbers

    def run(self, branch: Any) -> Tensor:
        """`branch(x)` at the cells, as (N, channels) in fp32. It is two fused 3×3 Convs and a linear layer."""
        first, second, linear = branch
        if not len(self.numbers):
            return self.x.new_zeros(0, linear.out_channels, dtype=torch.float32)
        share = SPARSE_SHARE if self.x.dtype == torch.float32 else SPARSE_SHARE / 2
        if len(self.numbers) > share * self.x[:, 0].numel():
            return _cells(branch(self.x))[self.numbers].float()
        # A bf16 product is compiled anew for each size, which takes longer than it saves.
        with torch.autocast("cpu", enabled=False):
            outer, inner = self._patches
            hidden = _convolve(second, _convolve(first, _cells(self.x), outer), inner)
            return F.linear(hidden, linear.weight.flatten(1), linear.bias)

    @cached_property
    def _patches(self) -> tuple[Patches, Patches]:
        """What the first Conv reads of the map, and what the second reads of the first's results."""
        around, off_map = self._neighbours(self.numbers.numpy())
        needed, slots = np.unique(around, return_inverse=True)
        return self._neighbours(needed), Patches(slots, off_map)

    def _neighbours(self, numbers: np.ndarray) -> Patches:
        rows, columns = self.x.shape[2:]
        row, column = numbers[:, None] // columns % rows + _DOWN, numbers[:, None] % columns + _ACROSS
        off_map = (row < 0) | (row >= rows) | (column < 0) | (column >= columns)
        return Patches((numbers[:, None] + (_DOWN * columns + _ACROSS) * ~off_map).ravel(), off_map.ravel())


def prototypes_under(boxes: Tensor, branch: Any, x: Tensor, stride: int) -> Tensor:
    """`branch(x)` in fp32. For one image, it is worked out only in the band of rows that the boxes reach."""
    images, _, rows, _ = x.shape
    if images > 1:
        return branch(x).float()
    top, bottom = (boxes[:, 1::2] / stride).nan_to_num().clamp(0, rows).aminmax()
    first, last = max(math.floor(top) - MARGIN, 0), math.ceil(bottom) + MARGIN
    height = min(round_up(last - first, math.ceil(rows / BAND_HEIGHTS)), rows)
    first = min(first, rows - height)
    band = branch(x[:, :, first : first + height]).float()
    return F.pad(band, (0, 0, 2 * first, 2 * (rows - first - height)))


kept_grid = lru_cache(maxsize=8)(cell_grid)


def _in_head_order(levels: Sequence[ChosenCells], sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Each chosen cell's image, and its number in that image's list of the cells of all levels."""
    owners, cells, first = [], [], 0
    for level, size in zip(levels, sizes, strict=True):
        owners.append(level.numbers // size)
        cells.append(first + level.numbers % size)
        first += size
    return torch.cat(owners), torch.cat(cells)


def _cells(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1).flatten(0, 2)


def _convolve(conv: FusedConv, cells: Tensor, patches: Patches) -> Tensor:
    """A 3×3 convolution is a linear layer on each patch."""
    values = cells.index_select(0, torch.from_numpy(patches.numbers)).float()
    values.numpy()[patches.off_map] = 0
    weight = conv.weight.permute(0, 2, 3, 1).flatten(1).float()
    return F.silu(F.linear(values.view(-1, weight.shape[1]), weight, conv.bias.float()), inplace=True)
