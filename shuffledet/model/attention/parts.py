"""Parts that several gates are made of."""

from torch import nn

MIN_HIDDEN = 4  # a narrower layer of ReLUs may start with every unit dead


def bottleneck(channels: int, reduction: int) -> nn.Sequential:
    """(..., channels) → (..., channels), through a hidden layer `reduction` times as narrow."""
    hidden = narrowed(channels, reduction, MIN_HIDDEN)
    return nn.Sequential(nn.Linear(channels, hidden), nn.ReLU(), nn.Linear(hidden, channels))


def narrowed(channels: int, reduction: int, least: int) -> int:
    if reduction < 1:
        raise ValueError(f"the reduction must be 1 or more, not {reduction}")
    return max(channels // reduction, least)


def same_padding(kernel: int) -> int:
    if kernel < 1 or kernel % 2 == 0:
        raise ValueError(f"the kernel size must be odd and positive, not {kernel}")
    return kernel // 2


def silence(*layers: nn.Module) -> None:
    """Zero the layers that feed sigmoids, which then give exactly ½.

    The layers before them keep their random weights, so these get a gradient at once, and those a step later.
    """
    for layer in layers:
        for parameter in layer.parameters():
            nn.init.zeros_(parameter)
