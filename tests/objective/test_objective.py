import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F
from torchvision.ops import complete_box_iou_loss

from shuffledet.data.batches.augment import MASK_POINTS, Batch, box_points
from shuffledet.model.heads.outputs import HeadOutput, decode_boxes
from shuffledet.objective.assign import Grid, assign
from shuffledet.objective.iou import complete_iou
from shuffledet.objective.terms import Objective
from shuffledet.settings.schema import Settings

STRIDES, SIDE = [8, 16, 32], 96
CANVAS = Grid((SIDE, SIDE), STRIDES, torch.device("cpu"))
GRID = CANVAS.cells
SEEDED = settings(max_examples=20, derandomize=True, deadline=None)


def compute_losses(output, batch, strides):
    gains = Settings(box_gain=1, class_gain=1, dfl_gain=1, mask_gain=1)
    return torch.stack(list(Objective(gains, strides, lambda x: x)(output, batch).values()))


def random_boxes(count, side=SIDE):
    return torch.rand(count, 2, 2).sort(dim=1).values.flatten(1) * side


def scene(seed, boxes=None, side=SIDE, cells=12**2 + 6**2 + 3**2):
    torch.manual_seed(seed)
    boxes = random_boxes(6) if boxes is None else torch.as_tensor(boxes, dtype=torch.float32)
    count = len(boxes)
    batch = Batch(
        *(torch.zeros(2, 3, side, side), torch.randint(2, (count,)), torch.randint(3, (count,)), boxes),
        *(torch.ones(count, dtype=torch.bool), torch.rand(count, MASK_POINTS**2)),
    )
    sides = torch.randn(2, cells, 64) - 0.5 * torch.arange(16).repeat(4)
    parts = [
        sides,
        torch.randn(2, cells, 3),
        torch.randn(2, cells, 4),
        torch.randn(2, 4, side // 4, side // 4),
    ]
    return HeadOutput(*(part.requires_grad_() for part in parts)), batch


@SEEDED
@given(st.integers(0, 10**6))
def test_complete_iou_matches_torchvision(seed):
    torch.manual_seed(seed)
    a, b = random_boxes(50), random_boxes(50)
    torch.testing.assert_close(1 - complete_iou(a, b), complete_box_iou_loss(a, b), atol=1e-4, rtol=0)


def slow_assignment(output, batch):
    """(image, cell) → (object, target score)."""
    predicted, claims = decode_boxes(output.side_logits, GRID).detach(), {}
    for number, (owner, index, box) in enumerate(
        zip(batch.owners.tolist(), batch.classes, batch.boxes, strict=True)
    ):
        overlaps, ranked = complete_iou(predicted[owner], box).clamp(min=0.02).tolist(), []
        x1, y1, x2, y2 = box.tolist()
        for cell, (x, y, stride) in enumerate(GRID.tolist()):
            axes = [(x, (x1 + x2) / 2, x2 - x1), (y, (y1 + y2) / 2, y2 - y1)]
            if all(
                abs(p - c) < max(size, 16) / 2 and abs(p // stride - c // stride) <= 3 for p, c, size in axes
            ):
                score = output.class_logits[owner, cell, index].sigmoid().item()
                ranked.append((score**0.5 * overlaps[cell] ** 6, cell))
        for rank, cell in sorted(ranked)[-10:]:
            claims[owner, cell] = max(claims.get((owner, cell), (0,)), (overlaps[cell], number, rank))
    result = {}
    for place, (_, number, rank) in claims.items():
        own = [claim for claim in claims.values() if claim[1] == number]
        result[place] = number, rank / max(claim[2] for claim in own) * max(claim[0] for claim in own)
    return result


@SEEDED
@given(st.integers(0, 10**6))
def test_losses_match_a_plain_slow_version(seed):
    output, batch = scene(seed)
    assignment = slow_assignment(output, batch)
    targets, box, dfl, mask = torch.zeros_like(output.class_logits), 0, 0, 0
    for (image, cell), (number, score) in assignment.items():
        targets[image, cell, batch.classes[number]] = score
        truth, logits, (x, y, stride) = batch.boxes[number], output.side_logits[image, cell], GRID[cell]
        box += score * complete_box_iou_loss(decode_boxes(logits, GRID[cell]), truth)
        sides = torch.stack([x - truth[0], y - truth[1], truth[2] - x, truth[3] - y]) / stride
        for side, distance in zip(
            logits.view(4, 16).log_softmax(1), sides.clamp(0, 14.9999).tolist(), strict=True
        ):
            low = math.floor(distance)
            dfl -= score * ((low + 1 - distance) * side[low] + (distance - low) * side[low + 1]) / 4
        whole = torch.einsum("k,khw->hw", output.coefficients[image, cell], output.prototypes[image])
        grid = box_points(truth[None])[None] / SIDE * 2 - 1
        points = F.grid_sample(whole[None, None], grid, padding_mode="border", align_corners=False).flatten()
        mask += F.binary_cross_entropy_with_logits(points, batch.masks[number])
    classes = F.binary_cross_entropy_with_logits(output.class_logits, targets, reduction="sum")
    total = targets.sum().clamp(min=1)
    wanted = torch.stack([box / total, classes / total, dfl / total, mask / len(assignment)])
    torch.testing.assert_close(compute_losses(output, batch, STRIDES), wanted, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    "box", [[15.5, 2, 16.5, 90], [0, 0, 0.5, 0.5], [95, 95, 96, 96], [1, 31.9, 95, 32.1]]
)
def test_a_thin_box_has_a_positive_cell(box):
    output, batch = scene(0, [box])
    assert assign(output, batch, CANVAS).scores.max() > 0


def test_twin_boxes_never_share_a_cell():
    output, batch = scene(0, [[10, 10, 60, 60]] * 4)
    cells, scores = assign(output, batch, CANVAS)
    assert 0 < len(cells[scores > 0]) == len(cells[scores > 0].unique())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_batch_of_padding_alone_teaches_only_the_background(dtype):
    output, batch = scene(0, [[0, 0, 1, 1]] * 4)
    losses = compute_losses(
        HeadOutput(*(part.to(dtype) for part in output)), batch._replace(valid=~batch.valid), STRIDES
    )
    sides, classes, coefficients, prototypes = torch.autograd.grad(losses.sum(), output)
    assert (classes > 0).all() and not (sides.any() or coefficients.any() or prototypes.any())


def test_two_thousand_objects_all_get_cells():
    corners = torch.cartesian_prod(torch.arange(50), torch.arange(40)) * 16.0
    grid = Grid((800, 800), STRIDES, torch.device("cpu"))
    output, batch = scene(0, torch.cat([corners, corners + 16], dim=1), 800, len(grid.cells))
    assert (assign(output, batch, grid).scores.amax(dim=1) > 0).all()
