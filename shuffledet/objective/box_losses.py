"""The choices of `box_loss`. Each takes predicted and true corners in pixels, and gives a loss for each pair."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from shuffledet.errors import InputError, suggest
from shuffledet.model.plugins import say_once
from shuffledet.model.registry import BLOCKS, Block, Blocks
from shuffledet.objective.iou import EPS, Pair, complete_iou
from shuffledet.settings.schema import Settings


def ciou(predicted: Tensor, true: Tensor) -> Tensor:
    return 1 - complete_iou(predicted, true)


def giou(predicted: Tensor, true: Tensor) -> Tensor:
    """Rezatofighi et al., 2019: the share of the hull that neither box covers costs too."""
    pair = Pair(predicted, true)
    hull = pair.hull[0] * pair.hull[1] + EPS
    return 1 - pair.iou + (hull - pair.union) / hull


def diou(predicted: Tensor, true: Tensor) -> Tensor:
    """Zheng et al., 2020: so does the distance between the centres."""
    pair = Pair(predicted, true)
    return 1 - pair.iou + pair.distance / pair.diagonal


def eiou(predicted: Tensor, true: Tensor) -> Tensor:
    """Zhang et al., 2022: and the errors of the width and the height, each by itself."""
    pair = Pair(predicted, true)
    errors = (torch.sub(*pair.sizes).square() / (pair.hull.square() + EPS)).sum(dim=0)
    return 1 - pair.iou + pair.distance / pair.diagonal + errors


def siou(predicted: Tensor, true: Tensor) -> Tensor:
    """Gevorgyan, 2022: the distance is weighed by its angle to the axes."""
    pair = Pair(predicted, true)
    # The paper's 1 − 2 sin²(angle − π/4) is the sine of twice the angle.
    angle = 2 * (pair.offset[0] * pair.offset[1]).abs() / (pair.distance + EPS)
    shares = pair.offset.square() / (pair.hull.square() + EPS)
    distance = 1 - torch.exp((angle - 2) * shares)
    shape = (1 - torch.exp(-torch.sub(*pair.sizes).abs() / (torch.maximum(*pair.sizes) + EPS))) ** 4
    return 1 - pair.iou + (distance + shape).sum(dim=0) / 2


def wiou(predicted: Tensor, true: Tensor, usual: Tensor, alpha: float = 1.9, delta: float = 3) -> Tensor:
    """Version 3 of Tong et al., 2023: boxes count most if their 1 − IoU is near the `usual` one."""
    pair = Pair(predicted, true)
    outlying = (1 - pair.iou.detach()) / usual
    focus = outlying / (delta * alpha ** (outlying - delta))
    return focus * torch.exp(pair.distance / pair.diagonal.detach()) * (1 - pair.iou)


def nwd(predicted: Tensor, true: Tensor, size: float) -> Tensor:
    """Wang et al., 2021: the Wasserstein distance of two Gaussians, in units of a typical object's `size`."""
    pair = Pair(predicted, true)
    sides = torch.sub(*pair.sizes).square().sum(dim=0) / 4
    return 1 - torch.exp(-(pair.distance + sides + EPS).sqrt() / size)


LOSSES: dict[str, Callable[..., Tensor]] = {f.__name__: f for f in (ciou, giou, diou, eiou, siou, wiou, nwd)}


def own_loss(name: str, blocks: Blocks) -> Block | None:
    """The plug-in's function that `box_loss=name` means, if any. As with blocks, none replaces the default."""
    functions = {key: block for key, block in blocks.items() if block.kind == "function"}
    spelled = [key for key in functions if name.lower() in (key.lower(), key.partition(":")[2].lower())]
    found = [key for key in spelled if name in (key, key.partition(":")[2])] or spelled
    if found and name == "ciou":
        say_once(f"box_loss=ciou is the built-in loss; for your own, give box_loss={found[0]}")
        return None
    if len(found) > 1:
        raise InputError(f"box_loss={name} may mean {' or '.join(found)}; give one of those")
    if not found and name.lower() not in LOSSES:
        names = [*LOSSES, *(key.partition(":")[2] for key in functions)]
        raise InputError(
            f"unknown box_loss '{name}'; {suggest(name, names)} (a function of your own needs --plugin)"
        )
    if found and name.lower() in LOSSES:
        say_once(
            f"box_loss={name} is the function in {functions[found[0]].files[0]}, and not the built-in one"
        )
    return functions[found[0]] if found else None


class BoxLoss:
    def __init__(
        self, settings: Settings, device: torch.device, steps: int = 1, blocks: Blocks = BLOCKS
    ) -> None:
        self.own = own_loss(settings.box_loss, blocks)
        self.measure = _checked(self.own.module) if self.own else LOSSES[settings.box_loss.lower()]
        self.state: dict[str, Tensor] = {}  # that a resumed run needs
        if self.measure is nwd:
            self.measure = partial(nwd, size=settings.nwd_size or 12.8)  # the paper's, where no dataset tells
        elif self.measure is wiou:
            self.state["usual"] = torch.ones((), device=device)
            self.measure = partial(wiou, usual=self.state["usual"])
        # WIoU's running mean starts at 1, and is 95% real after a quarter of the run.
        self.momentum = 1 - 0.05 ** (4 / max(steps, 1))

    def __call__(
        self, predicted: Tensor, true: Tensor, used: Tensor, sum_ranks: Callable[[Tensor], Tensor]
    ) -> Tensor:
        if self.own:  # padding has empty boxes, which a user's function may not expect
            unit = (torch.arange(4, device=true.device) // 2).float()
            predicted, true = (
                predicted.where(used[..., None], 2 * unit + 0.25),
                true.where(used[..., None], unit),
            )
            return self.measure(predicted.flatten(0, 1), true.flatten(0, 1)).reshape(used.shape)
        if self.state:
            with torch.no_grad():
                total, count = sum_ranks(
                    torch.stack([((1 - Pair(predicted, true).iou) * used).sum(), used.sum()])
                )
                mean, usual = total / count, self.state["usual"]
                usual.lerp_(mean.where(mean.isfinite(), usual), self.momentum).clamp_(min=1e-3)
        return self.measure(predicted, true)


def _checked(function: Callable[..., object]) -> Callable[..., Tensor]:
    """It is tried on three pairs first: a function that gives the IoU, and not a loss, would teach the opposite."""
    true = torch.tensor([10.0, 10, 50, 40]).repeat(3, 1)
    predicted = (true + torch.tensor([[0.5], [8], [20]])).requires_grad_()
    try:
        losses = function(predicted, true)
    except Exception as error:  # the user's own code may raise anything
        raise InputError(f"box_loss={function.__name__} failed: {type(error).__name__}: {error}") from error
    if not isinstance(losses, Tensor) or losses.numel() != 3 or not losses.requires_grad:
        raise InputError(
            f"box_loss={function.__name__} must give one loss for each of N pairs, with a gradient"
        )
    if losses.flatten()[0] > losses.flatten()[1:].max():
        raise InputError(
            f"box_loss={function.__name__} is highest for the best box; return 1 − IoU, not the IoU"
        )
    return function  # type: ignore[return-value]
