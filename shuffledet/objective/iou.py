"""Box arithmetic on (..., 4) corners. It stays in fp32: bf16 would round 637.3 to 636."""

import math

import torch
from torch import Tensor

EPS = 1e-7


class Pair:
    """How two boxes lie. The hull is the smallest box that holds both.

    `sizes`, `hull` and `offset` have x and y along their first dimension, so one operation serves both.
    """

    def __init__(self, a: Tensor, b: Tensor) -> None:
        corners = (box.movedim(-1, 0).contiguous().split(2) for box in torch.broadcast_tensors(a, b))
        (a_low, a_high), (b_low, b_high) = corners
        a_size, b_size = self.sizes = a_high - a_low + EPS, b_high - b_low + EPS

        shared_size = a_high.minimum(b_high) - a_low.maximum(b_low)
        shared = torch.mul(*shared_size.clamp(min=0))
        self.union = torch.mul(*a_size) + torch.mul(*b_size) - shared + EPS
        self.iou = shared / self.union

        self.hull = a_size + b_size - shared_size
        self.offset = (a_low + a_high - (b_low + b_high)) / 2  # of the centres
        # Both are squared.
        self.diagonal = self.hull.square().sum(dim=0) + EPS
        self.distance = self.offset.square().sum(dim=0)


def complete_iou(a: Tensor, b: Tensor) -> Tensor:
    """IoU, less penalties for distant centres and unlike shapes (Zheng et al., 2020)."""
    pair = Pair(a, b)
    a_angle, b_angle = (torch.atan(width / height) for width, height in pair.sizes)
    unlike = (a_angle - b_angle).square() * (4 / math.pi**2)
    weight = (unlike / (1 - pair.iou + unlike + EPS)).detach()
    return pair.iou - pair.distance / pair.diagonal - weight * unlike
