"""The blocks of YOLOv8 and YOLO11. All take and return maps of shape (batch, channels, height, width)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shuffledet.model.registry import register


@register("scaled")
class Conv(nn.Module):
    """Convolution, batch norm and SiLU: nearly everything else is made of these."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 1,
        stride: int = 1,
        padding: int | None = None,
        groups: int = 1,
        dilation: int = 1,
        activate: bool = True,
    ) -> None:
        super().__init__()
        if padding is None:
            padding = (dilation * (kernel - 1) + 1) // 2
        if not 1 <= dilation <= 100 or type(padding) is not int or not 0 <= padding <= dilation * kernel:
            raise ValueError(f"padding {padding!r} and dilation {dilation} do not suit a kernel of {kernel}")
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, groups, bias=False)
        self.norm = nn.BatchNorm2d(outputs, eps=1e-3)
        self.activate = activate

    def forward(self, x: Tensor) -> Tensor:
        return self.finish(self.conv(x))

    def finish(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        return F.silu(x) if self.activate else x


def norm_as_line(norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    """Once its statistics are fixed, a norm is gain × x + shift in each channel."""
    gain = norm.weight * torch.rsqrt(norm.get_buffer("running_var") + norm.eps)
    return gain, norm.bias - norm.get_buffer("running_mean") * gain


@register("scaled")
class DWConv(Conv):
    """A depthwise Conv: each channel is filtered alone."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 1,
        stride: int = 1,
        dilation: int = 1,
        activate: bool = True,
    ) -> None:
        super().__init__(inputs, outputs, kernel, stride, None, math.gcd(inputs, outputs), dilation, activate)


@register("scaled")
class Bottleneck(nn.Module):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        shortcut: bool = True,
        groups: int = 1,
        kernels: Sequence[int] = (3, 3),
        expansion: float = 0.5,
    ) -> None:
        super().__init__()
        hidden = int(outputs * expansion)
        first_kernel, second_kernel = kernels
        self.entry = Conv(inputs, hidden, first_kernel)
        self.exit = Conv(hidden, outputs, second_kernel, groups=groups)
        self.residual = shortcut and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        y = self.exit(self.entry(x))
        return x + y if self.residual else y


@register("scaled")
class C2f(nn.Module):
    """Half of the channels run through a chain of blocks, and the exit sees every stage of that chain."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        shortcut: bool = False,
        groups: int = 1,
        expansion: float = 0.5,
        *,
        repeats: int = 1,
    ) -> None:
        super().__init__()
        self.hidden = hidden = int(outputs * expansion)
        self.entry = Conv(inputs, 2 * hidden)
        self.blocks = nn.ModuleList(self.inner_block(hidden, shortcut, groups) for _ in range(repeats))
        self.concat = Concat()
        self.exit = Conv((2 + repeats) * hidden, outputs)

    def inner_block(self, width: int, shortcut: bool, groups: int) -> nn.Module:
        return Bottleneck(width, width, shortcut, groups, expansion=1.0)

    def forward(self, x: Tensor) -> Tensor:
        kept, chained = self.entry(x).split([self.hidden, self.hidden], dim=1)
        stages = [kept, chained.clone()]  # a slice has gaps in memory, which slow all that reads it
        for block in self.blocks:
            stages.append(block(stages[-1]))
        return self.exit(self.concat(stages))


@register("scaled")
class C3(nn.Module):
    """Two branches, one through a chain of Bottlenecks and one around it."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        shortcut: bool = True,
        groups: int = 1,
        expansion: float = 0.5,
        *,
        repeats: int = 1,
        kernels: Sequence[int] = (1, 3),
    ) -> None:
        super().__init__()
        hidden = int(outputs * expansion)
        self.entry = Conv(inputs, hidden)
        self.blocks = nn.Sequential(
            *(Bottleneck(hidden, hidden, shortcut, groups, kernels, expansion=1.0) for _ in range(repeats))
        )
        self.bypass = Conv(inputs, hidden)
        self.concat = Concat()
        self.exit = Conv(2 * hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.exit(self.concat([self.blocks(self.entry(x)), self.bypass(x)]))


@register("scaled")
class C3k2(C2f):
    """YOLO11's C2f, whose inner blocks are narrow Bottlenecks or, with `c3k`, small C3s."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        c3k: bool = False,
        expansion: float = 0.5,
        groups: int = 1,
        shortcut: bool = True,
        *,
        repeats: int = 1,
        scale: str = "",
    ) -> None:
        self.c3k = c3k or scale in ("m", "l", "x")  # a rule of the family that its files do not state
        super().__init__(inputs, outputs, shortcut, groups, expansion, repeats=repeats)

    def inner_block(self, width: int, shortcut: bool, groups: int) -> nn.Module:
        if self.c3k:
            return C3(width, width, shortcut, groups, repeats=2, kernels=(3, 3))
        return Bottleneck(width, width, shortcut, groups)


@register("scaled")
class SPPF(nn.Module):
    """Max-pools in a chain, so that each cell also sees three ever wider neighbourhoods."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 5, *, sppf_activation: bool = True) -> None:
        super().__init__()
        self.entry = Conv(inputs, inputs // 2, activate=sppf_activation)
        self.pool = nn.MaxPool2d(kernel, stride=1, padding=kernel // 2)
        self.concat = Concat()
        self.exit = Conv(4 * (inputs // 2), outputs)

    def forward(self, x: Tensor) -> Tensor:
        stages = [self.entry(x)]
        for _ in range(3):
            stages.append(self.pool(stages[-1]))
        return self.exit(self.concat(stages))


class SelfAttention(nn.Module):
    """Every cell attends to every other. A depthwise Conv of the values stands in for positions."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.value_size = width // heads
        self.key_size = self.value_size // 2
        self.qkv = Conv(width, width + 2 * self.key_size * heads, activate=False)
        self.position = DWConv(width, width, 3, activate=False)
        self.exit = Conv(width, width, activate=False)

    def forward(self, x: Tensor) -> Tensor:
        batch, width, rows, columns = x.shape

        def as_map(per_head: Tensor) -> Tensor:
            return per_head.transpose(1, 2).reshape(batch, rows, columns, width).permute(0, 3, 1, 2)

        sizes = [self.key_size, self.key_size, self.value_size]
        # (batch, heads, cells, channels of one head)
        qkv = (
            self.qkv(x)
            .permute(0, 2, 3, 1)
            .reshape(batch, rows * columns, self.heads, sum(sizes))
            .transpose(1, 2)
        )
        query, key, value = qkv.split(sizes, dim=3)
        weights = ((query * self.key_size**-0.5) @ key.transpose(2, 3)).softmax(dim=3)
        return self.exit(as_map(weights @ value) + self.position(as_map(value)))


class PSABlock(nn.Module):
    """A transformer block."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention = SelfAttention(width, heads=max(width // 64, 1))
        self.feedforward = nn.Sequential(Conv(width, 2 * width), Conv(2 * width, width, activate=False))

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(x)
        return x + self.feedforward(x)


@register("scaled")
class C2PSA(nn.Module):
    """Transformer blocks on half of the channels."""

    def __init__(self, inputs: int, outputs: int, expansion: float = 0.5, *, repeats: int = 1) -> None:
        super().__init__()
        if inputs != outputs:
            raise ValueError(f"its width, {outputs}, must equal its input's, {inputs}")
        self.hidden = hidden = int(inputs * expansion)
        self.entry = Conv(inputs, 2 * hidden)
        self.blocks = nn.Sequential(*(PSABlock(hidden) for _ in range(repeats)))
        self.concat = Concat()
        self.exit = Conv(2 * hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        kept, attended = self.entry(x).split([self.hidden, self.hidden], dim=1)
        return self.exit(self.concat([kept, self.blocks(attended)]))


@register("plain", name="nn.Upsample")
class Upsample(nn.Upsample):
    def __init__(self, size: None = None, factor: int = 2, mode: str = "nearest") -> None:
        if size is not None or not 1 <= factor <= 32:
            raise ValueError("its arguments must be None, a factor from 1 to 32, and a mode")
        super().__init__(scale_factor=factor, mode=mode)


@register("join")
class Concat(nn.Module):
    def __init__(self, dimension: int = 1) -> None:
        super().__init__()
        if dimension != 1:
            raise ValueError("only dimension 1, the channels, is implemented")

    def forward(self, maps: list[Tensor]) -> Tensor:
        return torch.cat(maps, dim=1)


@register("join")
class Index(nn.Module):
    """One of the maps of a row that gives several."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index

    def forward(self, maps: list[Tensor]) -> Tensor:
        return maps[self.index]
