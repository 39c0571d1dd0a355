"""Rewrites a network for inference: each Conv's norm is folded into its weights."""

import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shuffledet.model.blocks import Conv, norm_as_line
from shuffledet.model.heads import Prototypes, Segment, join_kernels, last_layers, upsample_joined
from shuffledet.model.network import Network
from shuffledet.model.text_head import YOLOEDetect


class FusedConv(nn.Module):
    def __init__(self, block: Conv) -> None:
        super().__init__()
        conv, (gain, shift) = block.conv, norm_as_line(block.norm)
        self.weight = nn.Parameter(conv.weight * gain[:, None, None, None])
        self.bias = nn.Parameter(shift)
        self.stride, self.padding, self.dilation, self.groups = (
            conv.stride,
            conv.padding,
            conv.dilation,
            conv.groups,
        )
        self.activate = block.activate

    def forward(self, x: Tensor) -> Tensor:
        x = F.conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)
        return F.silu(x, inplace=True) if self.activate else x


class PackedConv(FusedConv):
    """On x86, oneDNN can keep the weights in the order that it reads them, and apply SiLU before it writes."""

    arguments: tuple[Any, ...] = ()  # gathered once, since a small map takes less time than finding them

    def forward(self, x: Tensor) -> Tensor:
        if not self.arguments:
            geometry = (self.padding, self.stride, self.dilation, self.groups)
            packed = torch.ops.mkldnn._reorder_convolution_weight(self.weight, *geometry, x.shape)
            self.arguments = (packed, self.bias.data, *geometry, "swish" if self.activate else "none", [], "")
        x = x.to(self.arguments[0].dtype).contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise.default(x, *self.arguments)


class ExactScores(nn.Module):
    """A class branch's last layer, kept in fp32: with fewer digits, two classes would often tie."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            cells = x.permute(0, 2, 3, 1).float()
            return F.linear(cells, self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)


class JoinedPrototypes(nn.Module):
    def __init__(self, fused: Prototypes) -> None:
        super().__init__()
        weight, self.bias = fused.refine.get_parameter("weight"), fused.refine.get_parameter("bias")
        self.kernel = nn.Parameter(join_kernels(fused.upsample, weight.float()).to(weight.dtype))
        self.entry, self.exit = fused.entry, fused.exit

    def forward(self, x: Tensor) -> Tensor:
        return self.exit(F.silu(upsample_joined(self.entry(x), self.kernel, self.bias), inplace=True))


def can_pack(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    supported = dtype == torch.float32 or (
        dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )
    return supported and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")


@torch.no_grad()
def fuse(network: Network, kind: type[FusedConv] = FusedConv, dtype: torch.dtype = torch.float32) -> Network:
    """A copy of `network`, ready for inference."""
    # Given as already copied, each Conv is replaced wherever it stands.
    fused = {id(module): kind(module).to(dtype) for module in network.modules() if isinstance(module, Conv)}
    network = copy.deepcopy(network, fused)
    if isinstance(network.head, YOLOEDetect):
        network.rows[-1] = network.head.folded()
    if dtype != torch.float32:
        branches = network.head.class_branches
        for branch, layer in zip(branches, last_layers(branches), strict=True):
            branch.add_module("2", ExactScores(layer))
    if isinstance(network.head, Segment) and kind is PackedConv:
        network.head.add_module("prototypes", JoinedPrototypes(network.head.prototypes))
    return network.eval().requires_grad_(False)
