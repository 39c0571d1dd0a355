"""A segmenter's prototypes, with their upsampling and the next convolution as one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shuffledet.model.heads.segment import Prototypes


def join_kernels(upsample: nn.ConvTranspose2d, following: Tensor) -> Tensor:
    """Nothing stands between the upsampling and the 3×3 convolution that follows it, so together they are one
    transposed 4×4 convolution, with two fifths of the work. The bias becomes the weights of one more input."""
    bias = upsample.get_parameter("bias")[None, :, None, None].expand(-1, -1, 2, 2)
    return F.conv2d(torch.cat([upsample.weight, bias]), following, padding=2)


def enlarge(x: Tensor, kernel: Tensor, bias: Tensor | None = None) -> Tensor:
    with_ones = torch.cat([x, torch.ones_like(x[:, :1])], dim=1)
    return F.conv_transpose2d(with_ones, kernel, bias, stride=2, padding=1)


def joined_forward(parts: Sequence[Any], enlarge: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> Tensor:
    entry, upsample, refine, exit = parts
    return exit(refine.finish(enlarge(entry(x), join_kernels(upsample, refine.conv.weight))))


class JoinedPrototypes(nn.Module):
    def __init__(self, fused: Prototypes) -> None:
        super().__init__()
        weight, self.bias = fused.refine.get_parameter("weight"), fused.refine.get_parameter("bias")
        self.kernel = nn.Parameter(join_kernels(fused.upsample, weight.float()).to(weight.dtype))
        self.entry, self.exit = fused.entry, fused.exit

    def forward(self, x: Tensor) -> Tensor:
        return self.exit(F.silu(enlarge(self.entry(x), self.kernel, self.bias), inplace=True))
