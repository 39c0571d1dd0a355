"""The objective: how far a head's output is from the labels."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from shuffledet.data.augment import Batch, box_points
from shuffledet.geometry import complete_iou
from shuffledet.model.heads import BINS, HeadOutput, cell_grid, decode_boxes
from shuffledet.training.assign import assign, pick
from shuffledet.training.ranks import ALONE, Ranks

LOSSES = ("box_loss", "class_loss", "dfl_loss", "mask_loss")


def compute_losses(output: HeadOutput, batch: Batch, strides: Sequence[int], ranks: Ranks = ALONE) -> Tensor:
    """The four LOSSES, before their gains. Summed over ranks, they are the whole batch's."""
    grid = cell_grid(batch.images.shape[2:], strides, batch.images.device)
    cells, targets = assign(output, batch, grid, strides)
    positive = targets > 0
    total_score, positives = ranks.sum(torch.stack([targets.sum(), positive.sum()])).clamp(min=1)

    # Cross-entropy is softplus(logit) − target × logit, and few cells have a target, so no map of them is made.
    class_logits = output.class_logits.float()
    own_class = cells * class_logits.shape[2] + batch.classes[:, None]
    own_logits = class_logits.flatten().index_select(0, own_class.flatten())
    class_loss = F.softplus(class_logits).sum() - own_logits @ targets.flatten()

    side_logits, places, boxes = (
        pick(output.side_logits, cells).float(),
        grid[cells % len(grid)],
        batch.boxes[:, None],
    )
    box_loss = ((1 - complete_iou(decode_boxes(side_logits, places), boxes)) * targets).sum()
    dfl_loss = (distribution_focal_loss(side_logits, places, boxes) * targets).sum()

    mask_loss = box_loss.new_zeros(())
    if output.prototypes is not None and output.coefficients is not None and batch.masks is not None:
        logits = pick(output.coefficients, cells).float() @ prototypes_in_boxes(output.prototypes, batch)
        errors = F.softplus(logits) - batch.masks[:, None] * logits
        mask_loss = (errors.mean(dim=2) * positive).sum()
    return torch.stack(
        [box_loss / total_score, class_loss / total_score, dfl_loss / total_score, mask_loss / positives]
    )


def distribution_focal_loss(side_logits: Tensor, places: Tensor, boxes: Tensor) -> Tensor:
    """Cross-entropy with the two bins round each side's true distance (Li et al., 2020), over the four sides."""
    centres, strides = places[..., :2], places[..., 2:]
    distances = torch.cat([centres - boxes[..., :2], boxes[..., 2:] - centres], dim=-1) / strides
    bins = torch.arange(BINS, device=boxes.device)
    shares = (1 - (distances.clamp(0, BINS - 1)[..., None] - bins).abs()).clamp(min=0)
    return -(shares * side_logits.unflatten(-1, (4, BINS)).log_softmax(dim=-1)).sum(dim=-1).mean(dim=-1)


def prototypes_in_boxes(prototypes: Tensor, batch: Batch) -> Tensor:
    """(objects, prototypes, points): their values at each object's `box_points`."""
    images, _, rows, _ = prototypes.shape
    x, y = box_points(batch.boxes).unbind(2)
    # With the batch stacked into one tall image, a single lookup serves objects from all of it.
    tall = prototypes.float().transpose(0, 1).flatten(1, 2)[None]
    y = (y * (rows / batch.images.shape[2])).clamp(0.5, rows - 0.5) + batch.owners[:, None] * rows
    grid = torch.stack([x / batch.images.shape[3], y / (images * rows)], dim=2) * 2 - 1
    return F.grid_sample(tall, grid[None], padding_mode="border", align_corners=False)[0].transpose(0, 1)
