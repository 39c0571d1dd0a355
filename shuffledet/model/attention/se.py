"""Hu, Shen and Sun, "Squeeze-and-Excitation Networks", CVPR 2018."""

from collections.abc import Sequence

from torch import Tensor, nn

from shuffledet.model.attention.gate import Gate
from shuffledet.model.attention.parts import bottleneck, silence
from shuffledet.model.registry import register


@register("attention", flag="se")
class SE(Gate):
    """Each channel is gated by a small network that sees the means of all of them."""

    def __init__(self, channels: int, reduction: int = 16) -> None:
        super().__init__()
        self.excite = bottleneck(channels, reduction)

    def forward(self, x: Tensor) -> Tensor:
        gate = self.excite(x.mean(dim=(2, 3))).sigmoid() * self.gain
        return x * gate[:, :, None, None]

    def start_as_identity(self, stack: Sequence[nn.Module]) -> None:
        silence(self.excite[-1])
        self.gain.fill_(2)
