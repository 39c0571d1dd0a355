"""The shortcuts of a training step."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor, nn

from shuffledet import fast
from shuffledet.fast.exact import own_modules
from shuffledet.fast.gpu_convs import GpuConvs
from shuffledet.fast.prototypes import joined_forward
from shuffledet.fast.transformer import speed_up_transformers
from shuffledet.fast.trial import succeeds
from shuffledet.hardware import suits_channels_last
from shuffledet.model.heads.segment import Prototypes


class Shortcuts(NamedTuple):
    context: Callable[[], AbstractContextManager] = nullcontext  # of a forward and a backward pass
    stand_ins: Mapping[Tensor, Tensor] = {}  # that get a parameter's gradient in its place


def speed_up(
    network: nn.Module, weights: Tensor, dtype: torch.dtype, compiled: bool, graph: bool = False
) -> Shortcuts:
    """Change how the network computes, and not what. Its trained parameters are views of `weights`."""
    if weights.is_cuda and fast.enabled() and suits_channels_last(weights.device) and not compiled:
        convs = GpuConvs(network, weights, dtype, triton=graph)
        return Shortcuts(convs.step, convs.stand_ins)
    if not (weights.is_cpu and fast.enabled()):
        return Shortcuts()
    modules = list(own_modules(network))
    options = []
    if not compiled and succeeds(import_module, "shuffledet.fast.norm"):  # Numba is slow to import
        from shuffledet.fast import avx2, norm, softmax

        norm.fuse_norms(network)
        if dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX2":
            avx2.speed_up_convolutions(network)
        options = [softmax.weighted_mean]
    speed_up_transformers(network, *options)
    for module in modules:
        if isinstance(module, Prototypes):
            module.forward = partial(joined_forward, *module.children())  # type: ignore[method-assign,arg-type]
    return Shortcuts()


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if fast.enabled() and hasattr(torch, "_foreach_copy_"):
        for dtype in {source.dtype for source in sources}:  # a mixed list would be copied one by one
            chosen = [index for index, source in enumerate(sources) if source.dtype == dtype]
            torch._foreach_copy_([targets[i] for i in chosen], [sources[i] for i in chosen])
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
