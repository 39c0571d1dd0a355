"""What the built-in attention modules share."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Gate(nn.Module):
    """A module that multiplies its input by sigmoids.

    A fresh sigmoid is well under 1, and would starve the pretrained layer after it. `gain` makes up for
    that. It is a constant, and stays 1 unless the module is inserted into trained weights.
    """

    gain: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("gain", torch.ones(()))

    def start_as_identity(self, stack: Sequence[nn.Module]) -> None:
        """Make this fresh module, one of `stack` in a row, pass its input through, yet able to learn."""
        raise NotImplementedError
