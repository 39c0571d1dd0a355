"""The device's half of augmentation: mosaic, zoom, shift and flips as one warp, then colour."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from shuffledet.data.batches.plan import Plan

MASK_POINTS = 20  # a mask is judged at this many by this many points of its box
MASKS_AT_ONCE = 1024  # more are taken in groups, to bound the memory
_RED_AND_BLUE, _GREEN = 0xFF00FF, 0x00FF00
Painter = Callable[[Plan, Sequence[int]], Tensor]  # of a plan's images, on a canvas of some shape


class Batch(NamedTuple):
    images: Tensor  # (batch, 3, rows, columns) from 0 to 1, channels-last
    owners: Tensor  # (objects,) the image that each object is in
    classes: Tensor  # (objects,)
    boxes: Tensor  # (objects, 4)
    valid: Tensor  # (objects,) false for padding
    masks: Tensor | None  # (objects, MASK_POINTS²): coverage from 0 to 1 at `box_points`
    ignored: Tensor | None = None  # as in a Plan
    plan: Plan | None = None  # that made it


def paint(plan: Plan, shape: Sequence[int]) -> Tensor:
    mixing = F.pad(plan.colours.mT / 255, (0, 0, 0, 1))  # the fourth byte counts for nothing
    pixels = warp(plan, shape).flatten(1, 2).float() @ mixing
    return pixels.clamp_(0, 1).unflatten(1, shape).permute(0, 3, 1, 2)


def render(plan: Plan, shape: Sequence[int], painter: Painter = paint) -> Batch:
    images = painter(plan, shape)
    masks = None
    if plan.bitmaps.shape[1]:
        groups = (field.split(MASKS_AT_ONCE) for field in (plan.bitmaps, plan.frames, plan.boxes))
        masks = torch.cat(list(map(_masks_in_boxes, *groups)))
    ignored = plan.ignored if len(plan.ignored) else None
    return Batch(images, plan.owners, plan.classes, plan.boxes, plan.valid, masks, ignored, plan)


def _masks_in_boxes(bitmaps: Tensor, frames: Tensor, boxes: Tensor) -> Tensor:
    first, last = frames[:, None, :2], frames[:, None, 2:]
    grid = 2 * (box_points(boxes) - first) / (last - first) - 1
    coverage = bitmaps[:, None].float() / 255
    return F.grid_sample(coverage, grid[:, None], padding_mode="border", align_corners=False).flatten(1)


def box_points(boxes: Tensor) -> Tensor:
    """(objects, MASK_POINTS², 2): the x and y of an even grid in each box, row by row."""
    steps = (torch.arange(MASK_POINTS, device=boxes.device) + 0.5) / MASK_POINTS
    grid = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), dim=2).flatten(0, 1)
    return boxes[:, None, :2] + grid * (boxes[:, None, 2:] - boxes[:, None, :2])


def warp(plan: Plan, shape: Sequence[int]) -> Tensor:
    """(batch, rows, columns, 4) bytes, RGB and a zero: each pixel read, bilinearly, from its tile."""
    # The warp never rotates, so each axis is worked out alone, for all four tiles.
    left, column, across = along(plan, 0, shape[1])
    top, row, down = along(plan, 1, shape[0])
    pitch = (plan.sizes[..., :1] + 2).expand_as(row)

    def by_column(values: Tensor) -> Tensor:
        halves = torch.where(left[:, None], values[:, 0::2], values[:, 1::2])
        return torch.where(top[:, :, None], halves[:, :1], halves[:, 1:])

    def by_row(values: Tensor) -> Tensor:
        halves = torch.where(top[:, None], values[..., :2, :], values[..., 2:, :])
        return torch.where(left[:, None], halves[..., 0, :, None], halves[..., 1, :, None])

    def read(pixels: Tensor, index: Tensor) -> Tensor:
        rows = index.flatten(0, 1).flatten(1)
        return pixels.expand(len(rows), -1).gather(1, rows).view_as(index)

    upper_row = plan.starts[..., None] + row * pitch
    index = by_row(torch.stack([upper_row, upper_row + pitch])).add_(by_column(column))
    upper, lower = _blend(read(plan.pixels, index), read(plan.pixels[1:], index), by_column(across))
    return _blend(upper, lower, by_row(down))[..., None].view(torch.uint8)


def along(plan: Plan, axis: int, length: int) -> tuple[Tensor, Tensor, Tensor]:
    """Along one axis of the canvas: which pixels come before the seam, (batch, length); and for each tile the
    nearer source pixel and the next one's weight out of 128, both (batch, 4, length)."""
    centres = torch.arange(length, device=plan.seams.device) + 0.5
    first, last = plan.tile_frames[..., axis, None], plan.tile_frames[..., axis + 2, None]
    size = plan.sizes[..., axis, None]
    position = (centres - first) / (last - first) * size + 0.5  # the border is pixel 0
    position = position.clamp(min=0).minimum(size + 1)
    nearer = position.long().minimum(size)
    return centres < plan.seams[:, axis, None], nearer, ((position - nearer) * 128).round().int()


def _blend(first: Tensor, second: Tensor, weight: Tensor) -> Tensor:
    """Mix packed pixels without unpacking them: with green masked out, red has room to grow under blue."""

    def mix(mask: int, half: int) -> Tensor:
        start = first & mask
        total = (second & mask).sub_(start).mul_(weight).add_(start, alpha=128).add_(half)
        return total.bitwise_right_shift_(7).bitwise_and_(mask)

    return mix(_RED_AND_BLUE, 0x400040).bitwise_or_(mix(_GREEN, 0x4000))
