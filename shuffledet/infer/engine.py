"""Runs a network on a batch, and keeps the cells that are confident of something."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional as F

from shuffledet.data.letterbox import round_up
from shuffledet.hardware import PRECISIONS, autocast
from shuffledet.infer.fuse import FusedConv, PackedConv, can_pack, fuse
from shuffledet.model.heads import Segment, cell_grid, decode_boxes
from shuffledet.weights.checkpoint import Model

SPARSE_SHARE = 0.12  # past this share of a level's cells, running a branch on the whole map is quicker


class Proposals(NamedTuple):
    """N cells from a whole batch."""

    owners: Tensor  # (N,) the image that each is in
    scores: Tensor  # (N, classes)
    boxes: Tensor  # (N, 4) on the canvas
    coefficients: Tensor | None  # (N, prototypes)
    prototypes: Tensor | None  # (batch, prototypes, rows, columns)


class Engine(Protocol):
    names: list[str]
    imgsz: int
    stride: int
    has_masks: bool
    device: torch.device

    def canvas(self, rows: int, columns: int) -> tuple[int, int]:
        """The input shape for a picture of this shape."""

    def propose(self, images: Tensor, confidence: float) -> Proposals: ...


class TorchEngine:
    def __init__(self, model: Model, device: torch.device, precision: str = "fp32") -> None:
        dtype = PRECISIONS[precision]
        self.network = fuse(model.network, PackedConv if can_pack(device, dtype) else FusedConv, dtype).to(
            device
        )
        self.names, self.imgsz, self.device, self.precision = model.names, model.imgsz, device, precision
        self.stride, self.has_masks = self.network.stride, self.network.has_masks

    def canvas(self, rows: int, columns: int) -> tuple[int, int]:
        return round_up(rows, self.stride), round_up(columns, self.stride)

    @torch.inference_mode()
    def propose(self, images: Tensor, confidence: float) -> Proposals:
        """Classes come first. Boxes and masks, a quarter of the work, are then found only where they are needed."""
        head = self.network.head
        with autocast(self.device, self.precision):
            maps = self.network.features(images)
            scores = head.classify(maps).float().sigmoid()
            confident = scores.amax(dim=2) > confidence
            by_level = confident.split([x.shape[2] * x.shape[3] for x in maps], dim=1)
            places = [
                mask.unflatten(1, x.shape[2:]).nonzero() for mask, x in zip(by_level, maps, strict=True)
            ]

            def at_places(branches: Any) -> Tensor:
                return torch.cat(list(map(branch_at, branches, maps, places))).float()

            side_logits, coefficients, prototypes = at_places(head.box_branches), None, None
            if isinstance(head, Segment) and len(side_logits):
                coefficients, prototypes = (
                    at_places(head.coefficient_branches),
                    head.prototypes(maps[0]).float(),
                )

        owners, cells = _number_cells(places, maps)
        grid = cell_grid(images.shape[2:], head.strides, self.device)
        return Proposals(
            owners, scores[owners, cells], decode_boxes(side_logits, grid[cells]), coefficients, prototypes
        )


def _number_cells(places: Sequence[Tensor], maps: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Each level's (image, row, column) places → their images, and their numbers in a head's list of cells."""
    cells, first = [], 0
    for place, x in zip(places, maps, strict=True):
        cells.append(first + place[:, 1] * x.shape[3] + place[:, 2])
        first += x.shape[2] * x.shape[3]
    return torch.cat(list(places))[:, 0], torch.cat(cells)


def branch_at(branch: Any, x: Tensor, places: Tensor) -> Tensor:
    """`branch(x)` at (N, 3) places, as (N, channels). The branch is two fused 3×3 Convs and a linear layer."""
    first, second, linear = branch
    images, _, rows, columns = x.shape
    if not len(places):
        return x.new_zeros(0, linear.out_channels)
    if x.device.type != "cpu" or len(places) > SPARSE_SHARE * images * rows * columns:
        return branch(x).permute(0, 2, 3, 1)[places.unbind(1)]

    steps = torch.tensor([[0, down, across] for down in (-1, 0, 1) for across in (-1, 0, 1)])
    limits = torch.tensor([images, rows, columns])
    strides = torch.tensor([rows * columns, columns, 1])

    def neighbours(centres: Tensor) -> tuple[Tensor, Tensor]:
        """The flat numbers of the nine cells round each place, and which of them are on the map."""
        around = centres[:, None] + steps
        on_map = ((around >= 0) & (around < limits)).all(dim=2)
        return (around * strides).sum(dim=2) * on_map, on_map

    def convolve(conv: FusedConv, cells: Tensor, numbers: Tensor, on_map: Tensor) -> Tensor:
        patches = cells.index_select(0, numbers.flatten()).mul_(on_map.view(-1, 1)).view(len(numbers), -1)
        return F.silu(F.linear(patches, conv.weight.permute(0, 2, 3, 1).flatten(1), conv.bias))

    numbers, on_map = neighbours(places)
    needed, slots = numbers.unique(return_inverse=True)
    hidden = convolve(
        first, x.permute(0, 2, 3, 1).flatten(0, 2), *neighbours(needed[:, None] // strides % limits)
    )
    return F.linear(convolve(second, hidden, slots, on_map), linear.weight.flatten(1), linear.bias)
