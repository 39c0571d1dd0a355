"""The heads, which turn a few feature maps into a box, class scores and perhaps a mask for every cell."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shuffledet.model.blocks import Conv, DWConv
from shuffledet.model.registry import register

BINS = 16  # a side's distance from the cell is a distribution over 0 to 15 strides


class Level(NamedTuple):
    """One map that the head reads."""

    width: int
    stride: int


class HeadOutput(NamedTuple):
    """The cells of all levels in one list, level by level and row by row."""

    side_logits: Tensor  # (batch, cells, 4 × BINS): left, top, right, bottom
    class_logits: Tensor  # (batch, cells, classes)
    coefficients: Tensor | None = None  # (batch, cells, prototypes)
    prototypes: Tensor | None = None  # (batch, prototypes, height, width)


def cell_grid(size: Sequence[int], strides: Sequence[int], device: torch.device) -> Tensor:
    """(cells, 3): the centre x, centre y and stride of each cell of an image of this (height, width)."""
    levels = []
    for stride in strides:
        ys, xs = ((torch.arange(side // stride, device=device) + 0.5) * stride for side in size)
        y, x = torch.meshgrid(ys, xs, indexing="ij")
        levels.append(torch.stack([x, y, torch.full_like(x, stride)], dim=2).flatten(0, 1))
    return torch.cat(levels)


def decode_boxes(side_logits: Tensor, cells: Tensor) -> Tensor:
    """(..., 4 × BINS) logits at (..., 3) cells → (..., 4) corners in pixels, always in fp32."""
    chances = side_logits.float().reshape(*side_logits.shape[:-1], 4, BINS).softmax(dim=-1)
    reach = (chances @ torch.arange(BINS, dtype=torch.float32, device=cells.device)) * cells[..., 2:]
    return torch.cat([cells[..., :2] - reach[..., :2], cells[..., :2] + reach[..., 2:]], dim=-1)


def per_cell(branches: Iterable[Callable[[Tensor], Tensor]], maps: Sequence[Tensor]) -> Tensor:
    """Run each level's branch, and list the results as (batch, cells, channels)."""
    outputs = [branch(x).permute(0, 2, 3, 1).flatten(1, 2) for branch, x in zip(branches, maps, strict=True)]
    return torch.cat(outputs, dim=1)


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
    def expect(self, share: Tensor) -> None:
        """Start from a sensible guess: objects are a few cells wide, and fill this (classes,) share of cells."""
        for layer in last_layers(self.box_branches):
            layer.get_parameter("bias").copy_(-0.4 * self.bins.repeat(4))
        self.expect_classes(share)

    def expect_classes(self, share: Tensor) -> None:
        for layer in last_layers(self.class_branches):
            layer.get_parameter("bias").copy_(share.logit(eps=1e-6))

    def classify(self, maps: Sequence[Tensor]) -> Tensor:
        return per_cell(self.class_branches, maps)

    def forward(self, maps: Sequence[Tensor]) -> HeadOutput:
        return HeadOutput(per_cell(self.box_branches, maps), self.classify(maps))


class Prototypes(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.entry = Conv(inputs, hidden, 3)
        self.upsample = nn.ConvTranspose2d(hidden, hidden, 2, stride=2)
        self.refine = Conv(hidden, hidden, 3)
        self.exit = Conv(hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.entry(x)
        if self.training and x.device.type == "cpu":
            joined = upsample_joined(x, join_kernels(self.upsample, self.refine.conv.weight))
            return self.exit(self.refine.finish(joined))
        return self.exit(self.refine(self.upsample(x)))


def join_kernels(upsample: nn.ConvTranspose2d, following: Tensor) -> Tensor:
    """Nothing stands between the upsampling and the 3×3 convolution that follows it, so together they are one
    transposed 4×4 convolution, with two fifths of the work. The bias becomes the weights of one more input."""
    bias = upsample.get_parameter("bias")[None, :, None, None].expand(-1, -1, 2, 2)
    return F.conv2d(torch.cat([upsample.weight, bias]), following, padding=2)


def upsample_joined(x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    ones = torch.ones_like(x[:, :1])
    return F.conv_transpose2d(torch.cat([x, ones], dim=1), kernel, bias, stride=2, padding=1)


@register("head")
class Segment(Detect):
    """A mask is a weighted sum of prototypes that the whole image shares; each cell gives the weights."""

    def __init__(
        self,
        levels: Sequence[Level],
        classes: int,
        prototypes: int = 32,
        hidden: int = 256,
        *,
        scale_width: Callable[[int], int],
        depthwise: bool = False,
        class_width: int | None = None,
    ) -> None:
        super().__init__(levels, classes, depthwise=depthwise, class_width=class_width)
        branch_width, hidden = max(levels[0].width // 4, prototypes), scale_width(hidden)
        self.coefficient_branches = nn.ModuleList(
            plain_branch(x.width, branch_width, prototypes) for x in levels
        )
        self.prototypes = Prototypes(levels[0].width, hidden, prototypes)

    def forward(self, maps: Sequence[Tensor]) -> HeadOutput:
        coefficients = per_cell(self.coefficient_branches, maps)
        return super().forward(maps)._replace(coefficients=coefficients, prototypes=self.prototypes(maps[0]))
