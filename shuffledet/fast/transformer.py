"""A frozen transformer's blocks on a CPU in bf16: cast once, and run on one image at a time, which stays in cache."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from shuffledet import fast
from shuffledet.fast.exact import own_modules
from shuffledet.model.backbones import ViT, tapped

WeightedMean = Callable[[Tensor, Tensor], Tensor]


def plain_weighted_mean(logits: Tensor, values: Tensor) -> Tensor:
    return logits.softmax(1) @ values


def speed_up_transformers(network: nn.Module, mean: WeightedMean = plain_weighted_mean) -> None:
    for module in own_modules(network) if fast.enabled() else ():
        if isinstance(module, ViT):
            module.run_blocks = partial(_run_blocks, module.body.blocks, module.taps, [], mean)  # type: ignore[method-assign]


def _run_blocks(
    blocks: nn.Module, taps: list[int], cast: list[nn.Module], mean: WeightedMean, tokens: Tensor
) -> Tensor:
    if not (torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu") == torch.bfloat16):
        return tapped(blocks, taps, tokens)
    if not cast:
        cast.append(copy.deepcopy(blocks).bfloat16())
    has_amx = torch.cpu.get_capabilities().get("amx_bf16")
    with torch.autocast("cpu", enabled=False), nullcontext() if has_amx else _HeadByHead(mean):
        return torch.cat([tapped(cast[0], taps, image) for image in tokens.bfloat16().split(1)])


class _HeadByHead(TorchFunctionMode):
    """PyTorch's fused attention gains from bf16 only with AMX. Without it, plain products are twice as fast."""

    def __init__(self, mean: WeightedMean) -> None:
        super().__init__()
        self.mean = mean

    def __torch_function__(self, func: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not F.scaled_dot_product_attention or any(
            torch.is_tensor(x) or x for x in kwargs.values()
        ):
            return func(*args, **kwargs)
        (queries,), (keys,), (values,) = args
        heads = zip(queries * queries.shape[2] ** -0.5, keys.contiguous(), values.contiguous(), strict=True)
        return torch.stack([self.mean(query @ key.T, value) for query, key, value in heads], dim=1)[
            None
        ].transpose(1, 2)
