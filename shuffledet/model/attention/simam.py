"""Yang, Zhang, Li and Xie, "SimAM: A Simple, Parameter-Free Attention Module for CNNs", ICML 2021."""

import torch
from torch import Tensor, nn

from shuffledet.model.registry import register


@register("attention", flag="simam")
class SimAM(nn.Module):
    """A pixel is gated by how far it stands out in its channel. Nothing is learned, so it is never an identity."""

    def __init__(self, channels: int, regulariser: float = 1e-4) -> None:
        """`channels` has no effect. It is here because users' model files give it."""
        super().__init__()
        if regulariser <= 0:
            raise ValueError(f"the regulariser must be above 0, not {regulariser}")
        self.regulariser = regulariser

    def forward(self, x: Tensor) -> Tensor:
        pixels = x.float()
        squares = (pixels - pixels.mean(dim=(2, 3), keepdim=True)).square()
        variance = squares.sum(dim=(2, 3), keepdim=True) / max(x.shape[2] * x.shape[3] - 1, 1)
        return x * torch.sigmoid(squares / (4 * (variance + self.regulariser)) + 0.5).to(x.dtype)
