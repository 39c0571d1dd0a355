"""The head that turns a few feature maps into a box and class scores for every cell."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from shuffledet.model.blocks import Conv, DWConv
from shuffledet.model.heads.outputs import BINS, Dense, HeadOutput, Level, cell_grid, decode_boxes
from shuffledet.model.registry import register


def per_cell(branches: Iterable[Callable[[Tensor], Tensor]], maps: Sequence[Tensor]) -> Tensor:
    """Run each level's branch, and list the results as (batch, cells, channels)."""
    return as_cells([branch(x) for branch, x in zip(branches, maps, strict=True)])


def as_cells(maps: Sequence[Tensor]) -> Tensor:
    return torch.cat([x.permute(0, 2, 3, 1).flatten(1, 2) for x in maps], dim=1)


def plain_branch(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(Conv(inputs, hidden, 3), Conv(hidden, hidden, 3), nn.Conv2d(hidden, outputs, 1))


def depthwise_branch(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        nn.Sequential(DWConv(inputs, inputs, 3), Conv(inputs, hidden)),
        nn.Sequential(DWConv(hidden, hidden, 3), Conv(hidden, hidden)),
        nn.Conv2d(hidden, outputs, 1),
    )


def last_layers(branches: nn.ModuleList) -> list[nn.Conv2d]:
    return [branch.get_submodule("2") for branch in branches]  # type: ignore[misc]


def side_biases() -> Tensor:
    return -0.4 * torch.arange(float(BINS)).repeat(4)


@register("head")
class Detect(nn.Module):
    def __init__(
        self,
        levels: Sequence[Level],
        classes: int,
        *,
        depthwise: bool = False,
        class_width: int | None = None,
    ) -> None:
        super().__init__()
        self.strides = [level.stride for level in levels]
        self.class_width = class_width or max(levels[0].width, min(classes, 100))
        box_width = max(4 * BINS, levels[0].width // 4)
        class_branch = depthwise_branch if depthwise else plain_branch
        self.box_branches = nn.ModuleList(plain_branch(x.width, box_width, 4 * BINS) for x in levels)
        self.class_branches = nn.ModuleList(class_branch(x.width, self.class_width, classes) for x in levels)
        # Never trained, but published parameter counts include the bins' values.
        self.bins = nn.Parameter(torch.tensor(range(BINS), dtype=torch.float32), requires_grad=False)

    @torch.no_grad()
    def initialise_biases(self, share: Tensor) -> None:
        """Start from a sensible guess: objects are a few cells wide, and fill this (classes,) share of cells."""
        for layer in last_layers(self.box_branches):
            layer.get_parameter("bias").copy_(side_biases())
        self.initialise_class_biases(share)

    def initialise_class_biases(self, share: Tensor) -> None:
        for layer in last_layers(self.class_branches):
            layer.get_parameter("bias").copy_(share.logit(eps=1e-6))

    def decode(self, output: HeadOutput, size: Sequence[int]) -> Dense:
        """What `forward`'s output means, for images of this (height, width)."""
        boxes = decode_boxes(output.side_logits, cell_grid(size, self.strides, output.side_logits.device))
        return Dense(boxes, output.class_logits.float().sigmoid(), output.coefficients, output.prototypes)

    def classify(self, maps: Sequence[Tensor]) -> Tensor:
        return per_cell(self.class_branches, maps)

    def forward(self, maps: Sequence[Tensor]) -> HeadOutput:
        return HeadOutput(per_cell(self.box_branches, maps), self.classify(maps))
