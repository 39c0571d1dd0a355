"""The objective and its named terms: how far a head's output is from the labels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from shuffledet.data.batches.augment import MASKS_AT_ONCE, Batch, box_points
from shuffledet.model.heads.outputs import BINS, HeadOutput, decode_boxes
from shuffledet.objective.assign import Grid, assign, covers, pick, without_spare_slots
from shuffledet.objective.box_losses import BoxLoss
from shuffledet.objective.distillation import Distillation
from shuffledet.settings.schema import Resolved


class Matched(NamedTuple):
    """A batch, the head's output for it, and the cells that answer for each object."""

    batch: Batch
    output: HeadOutput
    grid: Tensor  # (cells, 3)
    cells: Tensor  # (objects, POSITIVES), numbered through the whole batch
    targets: Tensor  # (objects, POSITIVES) what each should score; 0 where the slot is unused
    side_logits: Tensor  # (objects, POSITIVES, 4 × BINS)
    total_score: Tensor  # of the targets, over all ranks
    positives: Tensor  # their number, over all ranks

    @property
    def places(self) -> Tensor:
        return self.grid[self.cells % len(self.grid)]


class Objective(nn.Module):
    """Gives the losses by name, after their gains. Logs, plots and checkpoints follow the names."""

    def __init__(
        self,
        settings: Resolved,
        strides: Sequence[int],
        sum_ranks: Callable[[Tensor], Tensor],
        distillation: Distillation | None = None,
        box_loss: BoxLoss | None = None,
    ) -> None:
        super().__init__()
        self.settings, self.strides, self.sum_ranks = settings, strides, sum_ranks
        self.distillation, self.box_loss = distillation, box_loss or BoxLoss(settings, torch.device("cpu"))
        self._grids: dict[torch.Size, Grid] = {}

    def forward(self, output: HeadOutput, batch: Batch, maps: Sequence[Tensor] = ()) -> dict[str, Tensor]:
        """`maps` are the head's inputs. Summed over ranks, the losses are the whole batch's."""
        settings, matched = self.settings, self.match(output, batch)
        losses = {
            "box_loss": settings.box_gain * box_loss(matched, self.box_loss, self.sum_ranks),
            "class_loss": settings.class_gain * class_loss(matched, min(self.strides)),
            "dfl_loss": settings.dfl_gain * dfl_loss(matched),
        }
        if batch.masks is not None:
            losses["mask_loss"] = settings.mask_gain * mask_loss(matched)
        if self.distillation and batch.plan is not None:
            share = len(batch.images) / settings.batch
            loss = self.distillation(maps, batch.plan, batch.images.shape[2:], self.sum_ranks)
            losses["teacher_loss"] = settings.teacher_gain * share * loss
        return losses

    def match(self, output: HeadOutput, batch: Batch) -> Matched:
        if (shape := batch.images.shape[2:]) not in self._grids:
            self._grids[shape] = Grid(shape, self.strides, batch.images.device)
        grid, assignment = self._grids[shape].cells, assign(output, batch, self._grids[shape])
        batch, (cells, targets) = without_spare_slots(batch, assignment, len(batch.images) * len(grid))
        totals = self.sum_ranks(torch.stack([targets.sum(), (targets > 0).sum()])).clamp(min=1)
        return Matched(batch, output, grid, cells, targets, pick(output.side_logits, cells).float(), *totals)


def box_loss(matched: Matched, measure: BoxLoss, sum_ranks: Callable[[Tensor], Tensor]) -> Tensor:
    predicted, true = decode_boxes(matched.side_logits, matched.places), matched.batch.boxes[:, None]
    return (
        measure(predicted, true, matched.targets > 0, sum_ranks) * matched.targets
    ).sum() / matched.total_score


def class_loss(matched: Matched, stride: int) -> Tensor:
    """Cross-entropy is softplus(logit) − target × logit, and few cells have a target, so no map of them is made."""
    batch, logits, targets = matched.batch, matched.output.class_logits.float(), matched.targets.flatten()
    own_class = (matched.cells * logits.shape[2] + batch.classes[:, None]).flatten()
    costs = F.softplus(logits)
    if batch.ignored is not None:
        taught = outside_ignored(batch.ignored, matched.grid, stride, logits.shape).flatten()
        costs = costs.flatten() * taught.scatter_reduce(0, own_class, (targets > 0).float(), "amax")
    return (costs.sum() - logits.flatten().index_select(0, own_class) @ targets) / matched.total_score


def outside_ignored(ignored: Tensor, grid: Tensor, stride: int, shape: Sequence[int]) -> Tensor:
    """(batch, cells, classes): 0 inside an ignored object of that class, which is no background; else 1."""
    images, cells, classes = shape
    maps = (ignored[:, 0] * classes + ignored[:, 1]).long()
    counts = grid.new_zeros(images * classes, cells)
    for own, boxes in zip(maps.split(256), ignored[:, None, 2:].split(256), strict=True):
        counts.index_add_(0, own, covers(boxes, grid[:, :2], stride).float())
    return (counts == 0).float().view(images, classes, cells).mT


def dfl_loss(matched: Matched) -> Tensor:
    """Distribution focal loss (Li et al., 2020): cross-entropy with the two bins round each side's true distance."""
    places, boxes = matched.places, matched.batch.boxes[:, None]
    centres, strides = places[..., :2], places[..., 2:]
    distances = torch.cat([centres - boxes[..., :2], boxes[..., 2:] - centres], dim=-1) / strides
    bins = torch.arange(BINS, device=boxes.device)
    shares = (1 - (distances.clamp(0, BINS - 1)[..., None] - bins).abs()).clamp(min=0)
    sides = -(shares * matched.side_logits.unflatten(-1, (4, BINS)).log_softmax(dim=-1)).sum(dim=-1)
    return (sides.mean(dim=-1) * matched.targets).sum() / matched.total_score


def mask_loss(matched: Matched) -> Tensor:
    batch, output = matched.batch, matched.output
    assert output.coefficients is not None and output.prototypes is not None and batch.masks is not None
    coefficients = pick(output.coefficients, matched.cells).float()
    per_object = coefficients, batch.boxes, batch.owners, batch.masks, matched.targets > 0
    find = partial(mask_errors, output.prototypes, batch.images.shape[2:])
    if len(coefficients) > MASKS_AT_ONCE:  # each group is worked out again for its gradient, and not kept
        find = partial(checkpoint, find, use_reentrant=False, preserve_rng_state=False)
    return sum(map(find, *(field.split(MASKS_AT_ONCE) for field in per_object))) / matched.positives


def mask_errors(
    prototypes: Tensor,
    shape: Sequence[int],
    coefficients: Tensor,
    boxes: Tensor,
    owners: Tensor,
    masks: Tensor,
    positive: Tensor,
) -> Tensor:
    """Each positive cell's mean cross-entropy over its object's box, summed."""
    logits = coefficients @ prototypes_in_boxes(prototypes, shape, boxes, owners)
    errors = F.softplus(logits) - masks[:, None] * logits
    return (errors.mean(dim=2) * positive).sum()


def prototypes_in_boxes(prototypes: Tensor, shape: Sequence[int], boxes: Tensor, owners: Tensor) -> Tensor:
    """(objects, prototypes, points): their values at each object's `box_points`, on canvases of this shape."""
    images, _, rows, _ = prototypes.shape
    x, y = box_points(boxes).unbind(2)
    # With the batch stacked into one tall image, a single lookup serves objects from all of it.
    tall = prototypes.float().transpose(0, 1).flatten(1, 2)[None]
    y = (y * (rows / shape[0])).clamp(0.5, rows - 0.5) + owners[:, None] * rows
    grid = torch.stack([x / shape[1], y / (images * rows)], dim=2) * 2 - 1
    return F.grid_sample(tall, grid[None], padding_mode="border", align_corners=False)[0].transpose(0, 1)
