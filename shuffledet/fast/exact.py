"""Which modules a shortcut may touch: those that are exactly ours, with nobody else's code round them."""

from collections.abc import Iterator
from typing import TypeGuard

from torch import nn

from shuffledet.model.blocks import Conv

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def is_ours(module: nn.Module) -> bool:
    is_built_in = type(module).__module__.startswith("shuffledet.model.") or type(module) in _CONTAINERS
    return is_built_in and "forward" not in vars(module) and not getattr(module, "_forward_hooks", True)


def own_modules(module: nn.Module) -> Iterator[nn.Module]:
    """A user's module may reach into its parts, so those are left alone too."""
    if is_ours(module):
        yield module
        for child in module.children():
            yield from own_modules(child)


def pass_on(module: nn.Module) -> None:
    """From now on it returns what it is given, for the next module does its work."""
    module.forward = _unchanged


def _unchanged(maps: object) -> object:
    return maps


def is_plain_conv(module: nn.Module) -> TypeGuard[Conv]:
    if not isinstance(module, Conv) or (type(module.conv), type(module.norm)) != (nn.Conv2d, nn.BatchNorm2d):
        return False
    return module.norm.affine and module.norm.track_running_stats and module.norm.momentum is not None
