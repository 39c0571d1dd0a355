"""Woo, Park, Lee and Kweon, "CBAM: Convolutional Block Attention Module", ECCV 2018."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shuffledet.model.attention.gate import Gate
from shuffledet.model.attention.parts import bottleneck, same_padding, silence
from shuffledet.model.registry import register


@register("attention", flag="cbam")
class CBAM(Gate):
    """A gate for each channel, then one for each place. Both see the mean and the maximum."""

    def __init__(self, channels: int, reduction: int = 16, kernel: int = 7) -> None:
        super().__init__()
        self.channel = bottleneck(channels, reduction)
        self.spatial = nn.Conv2d(2, 1, kernel, padding=same_padding(kernel))

    def forward(self, x: Tensor) -> Tensor:
        logits = self.channel(x.mean(dim=(2, 3))) + self.channel(x.amax(dim=(2, 3)))
        x = x * logits.sigmoid()[:, :, None, None]
        places = torch.stack([x.mean(dim=1), x.amax(dim=1)], dim=1)
        return x * (self.spatial(places).sigmoid() * self.gain)

    def start_as_identity(self, stack: Sequence[nn.Module]) -> None:
        silence(self.channel[-1], self.spatial)
        self.gain.fill_(4)
