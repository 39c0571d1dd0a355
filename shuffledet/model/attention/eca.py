"""Wang et al., "ECA-Net: Efficient Channel Attention for Deep Convolutional Neural Networks", CVPR 2020."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from shuffledet.model.attention.gate import Gate
from shuffledet.model.attention.parts import same_padding, silence
from shuffledet.model.registry import register


@register("attention", flag="eca")
class ECA(Gate):
    """Each channel is gated by its own mean and its neighbours'."""

    def __init__(self, channels: int, kernel: int = 0) -> None:
        """A `kernel` of 0 takes the paper's rule, which grows with the logarithm of the width."""
        super().__init__()
        kernel = kernel or int((math.log2(channels) + 1) / 2) // 2 * 2 + 1
        self.mix = nn.Conv1d(1, 1, kernel, padding=same_padding(kernel), bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate = self.mix(x.mean(dim=(2, 3))[:, None]).sigmoid() * self.gain
        return x * gate[:, 0, :, None, None]

    def start_as_identity(self, stack: Sequence[nn.Module]) -> None:
        silence(self.mix)
        self.gain.fill_(2)
