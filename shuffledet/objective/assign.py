"""Task-aligned assignment (Feng et al., "TOOD", 2021): which cells should answer for which object."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from shuffledet.data.batches.augment import MASKS_AT_ONCE, Batch
from shuffledet.model.heads.outputs import HeadOutput, cell_grid, decode_boxes
from shuffledet.objective.iou import complete_iou

POSITIVES = 10  # cells per object, at most
REACH = 3  # candidates lie within this many cells of the object's centre, on each level


class Assignment(NamedTuple):
    """Both are (objects, POSITIVES)."""

    cells: Tensor  # numbered through the whole batch
    scores: Tensor  # what each should score for the object's class; 0 where the slot is unused


def pick(per_cell: Tensor, cells: Tensor) -> Tensor:
    """(batch, cells, C) at `cells` of any shape → (*shape, C). Unlike indexing, its gradient is repeatable."""
    return per_cell.flatten(0, 1).index_select(0, cells.flatten()).unflatten(0, cells.shape)


class Grid:
    """The cells of one shape of canvas."""

    def __init__(self, shape: Sequence[int], strides: Sequence[int], device: torch.device) -> None:
        self.cells, self.finest = cell_grid(shape, strides, device), min(strides)
        candidates, first, window = [], 0, range(-REACH, REACH + 1)
        for stride in strides:
            rows, columns = shape[0] // stride, shape[1] // stride
            candidates += [
                (x, y, columns - 1, rows - 1, stride, columns, first) for y in window for x in window
            ]
            first += rows * columns
        table = torch.tensor(candidates).T.contiguous().to(device, non_blocking=True)[:, None]
        self._steps, self._lasts, (self._strides, self._columns, self._firsts) = table.split([2, 2, 3])

    def nearby(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """A window of cells round each box's centre on each level, and which exist; both (objects, candidates).

        Looking no further keeps the cost the same for every image size, and small with thousands of objects.
        """
        centres = ((boxes[:, :2] + boxes[:, 2:]) / 2).T.contiguous()[..., None]
        wanted = (centres / self._strides).long() + self._steps
        x, y = places = wanted.clamp(min=0).minimum(self._lasts)
        return self._firsts + y * self._columns + x, (places == wanted).all(dim=0)


def covers(boxes: Tensor, centres: Tensor, stride: int) -> Tensor:
    """Whether cells lie in boxes. A thin box is widened, or it could fall between the cells' centres."""
    half = ((boxes[..., 2:] - boxes[..., :2]) / 2).clamp(min=stride)
    return ((centres - (boxes[..., :2] + boxes[..., 2:]) / 2).abs() < half).all(dim=-1)


@torch.no_grad()
def assign(output: HeadOutput, batch: Batch, grid: Grid) -> Assignment:
    """Give each object the cells that already both recognise it and outline it best."""
    images, cells_per_image, classes = output.class_logits.shape
    cells, usable = grid.nearby(batch.boxes)
    boxes = batch.boxes[:, None]
    usable &= covers(boxes, grid.cells[cells, :2], grid.finest) & batch.valid[:, None]
    cells = cells + batch.owners[:, None] * cells_per_image

    # The floors let an object that no cell has found yet still teach some.
    overlap = complete_iou(pick(decode_boxes(output.side_logits, grid.cells), cells), boxes).clamp(min=0.02)
    score = (
        output.class_logits.flatten()[cells * classes + batch.classes[:, None]]
        .float()
        .sigmoid()
        .clamp(min=1e-9)
    )
    rank, best = (score.sqrt() * overlap**6 * usable).topk(POSITIVES, dim=1)
    cells, overlap, chosen = cells.gather(1, best), overlap.gather(1, best), rank > 0

    # A cell claimed twice goes to the object that it overlaps most; the object's number settles a tie.
    numbers = torch.arange(len(cells), device=cells.device)[:, None]
    claims = ((overlap * 2**20).long() * len(cells) + numbers) * chosen
    strongest = claims.new_zeros(images * cells_per_image).scatter_reduce_(
        0, cells.flatten(), claims.flatten(), "amax"
    )
    chosen &= claims == strongest[cells]

    rank, overlap = rank * chosen, overlap * chosen
    relative = rank / rank.amax(dim=1, keepdim=True).clamp(min=1e-30)
    return Assignment(cells, relative * overlap.amax(dim=1, keepdim=True))


def without_spare_slots(batch: Batch, assignment: Assignment, total: int) -> tuple[Batch, Assignment]:
    """A crowded batch has more slots than its `total` of cells. Each cell in use then becomes one object."""
    if len(batch.boxes) <= MASKS_AT_ONCE or assignment.cells.numel() <= total:
        return batch, assignment
    slots = assignment.scores.flatten().topk(total).indices
    names = ["owners", "classes", "boxes", "valid", *["masks"] * (batch.masks is not None)]
    batch = batch._replace(**{name: getattr(batch, name)[slots // POSITIVES] for name in names})
    return batch, Assignment(*(field.reshape(-1, 1)[slots] for field in assignment))
