"""Zhang and Yang, "SA-Net: Shuffle Attention for Deep Convolutional Neural Networks", ICASSP 2021."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from shuffledet.model.attention.gate import Gate
from shuffledet.model.registry import register


@register("attention", flag="shuffle")
class ShuffleAttention(Gate):
    """In each group, one half of the channels is gated by its mean, and the other by its own pixels.

    Both gates are sigmoid(slope × pixel + offset), with a slope of zero for the first half. Written so, the
    map is never cut into groups, and it keeps its memory layout.
    """

    order: Tensor

    def __init__(self, channels: int, reduction: int = 16, groups: int = 8) -> None:
        """`reduction` has no effect. It is here because users' model files give it."""
        super().__init__()
        if groups < 1 or channels % (2 * groups):
            raise ValueError(
                f"with {groups} groups it needs a multiple of {2 * groups} channels, not {channels}"
            )
        half = channels // (2 * groups)
        self.halves = (-1, 1, 1, groups, 2, half)
        self.channel_weight = nn.Parameter(torch.zeros(half))
        self.channel_bias = nn.Parameter(torch.ones(half))
        self.spatial_weight = nn.Parameter(torch.zeros(half))
        self.spatial_bias = nn.Parameter(torch.ones(half))
        self.norm_weight = nn.Parameter(torch.ones(half))
        self.norm_bias = nn.Parameter(torch.zeros(half))
        self.register_buffer(
            "order", torch.tensor([j // 2 + j % 2 * (channels // 2) for j in range(channels)])
        )

    def forward(self, x: Tensor) -> Tensor:
        pixels = x.permute(0, 2, 3, 1).float()
        mean = pixels.mean(dim=(1, 2), keepdim=True)
        variance = (pixels - mean).square().mean(dim=(1, 2), keepdim=True)
        channel_mean, spatial_mean = mean.reshape(self.halves).unbind(4)
        _, spatial_variance = variance.reshape(self.halves).unbind(4)

        channel_offset = self.channel_weight * channel_mean + self.channel_bias
        spatial_slope = self.spatial_weight * self.norm_weight * torch.rsqrt(spatial_variance + 1e-5)
        spatial_offset = (
            self.spatial_weight * self.norm_bias + self.spatial_bias - spatial_slope * spatial_mean
        )
        slope = torch.stack([torch.zeros_like(spatial_slope), spatial_slope], dim=4).flatten(3)
        offset = torch.stack([channel_offset, spatial_offset], dim=4).flatten(3)

        gated = (pixels * torch.sigmoid(slope * pixels + offset) * self.gain).to(x.dtype)
        return gated.index_select(3, self.order).permute(0, 3, 1, 2)

    def start_as_identity(self, stack: Sequence[nn.Module]) -> None:
        self.gain.fill_(1 / torch.sigmoid(torch.tensor(1.0)))
        if self is stack[-1]:
            # The modules of a stack still shuffle for each other. The last restores the order that the
            # next layer was trained on, which is the same as reordering that layer's weights.
            order = torch.arange(len(self.order))
            for module in stack[:-1]:
                order = order[module.get_buffer("order")]
            self.order.copy_(order.argsort())
