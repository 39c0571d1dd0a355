"""Hou, Zhou and Feng, "Coordinate Attention for Efficient Mobile Network Design", CVPR 2021."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shuffledet.model.attention.gate import Gate
from shuffledet.model.attention.parts import narrowed, silence
from shuffledet.model.registry import register


@register("attention", flag="ca")
class CoordAtt(Gate):
    """Each channel has a gate for each row and one for each column, drawn from their means."""

    def __init__(self, channels: int, reduction: int = 32) -> None:
        super().__init__()
        hidden = narrowed(channels, reduction, least=8)
        self.shared = nn.Sequential(
            nn.Conv2d(channels, hidden, 1, bias=False), nn.BatchNorm2d(hidden), nn.Hardswish()
        )
        self.rows = nn.Conv2d(hidden, channels, 1)
        self.columns = nn.Conv2d(hidden, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        means = torch.cat([x.mean(dim=3), x.mean(dim=2)], dim=2)  # (batch, channels, rows + columns)
        rows, columns = self.shared(means[..., None]).split(list(x.shape[2:]), dim=2)
        return x * (self.rows(rows).sigmoid() * self.gain) * self.columns(columns).sigmoid().transpose(2, 3)

    def start_as_identity(self, stack: Sequence[nn.Module]) -> None:
        silence(self.rows, self.columns)
        self.gain.fill_(4)
