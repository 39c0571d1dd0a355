"""An example plug-in. Copy it, and change the class.

shuffledet ablate --data shapes --imgsz 160 --epochs 10 --plugin configs/spatial_gate.py --attention SpatialGate
"""

from torch import Tensor, nn


class SpatialGate(nn.Module):
    """Weighs each place by what lies round it."""

    def __init__(self, channels: int, kernel: int = 3) -> None:
        super().__init__()
        self.score = nn.Conv2d(channels, 1, kernel, padding=kernel // 2)
        # Twice sigmoid(0) is 1, so the module starts as an identity and leaves pretrained weights intact.
        for parameter in self.score.parameters():
            nn.init.zeros_(parameter)

    def forward(self, x: Tensor) -> Tensor:
        return x * 2 * self.score(x).sigmoid()
