"""The shortcuts of a training step."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shuffledet import fast
from shuffledet.data.batches.augment import Painter, paint
from shuffledet.fast.exact import is_ours, own_modules
from shuffledet.fast.gpu_convs import GpuConvs
from shuffledet.fast.prototypes import enlarge, joined_forward
from shuffledet.fast.transformer import WeightedMean, speed_up_transformers
from shuffledet.fast.trial import succeeds
from shuffledet.fast.upsampling import Convolve, fold_upsampling
from shuffledet.hardware import suits_channels_last
from shuffledet.model.heads.segment import Prototypes
from shuffledet.model.network import Network


class Shortcuts(NamedTuple):
    context: Callable[[], AbstractContextManager] = nullcontext  # of a forward and a backward pass
    stand_ins: Mapping[Tensor, Tensor] = {}  # that get a parameter's gradient in its place
    painter: Painter = paint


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
    options: list[WeightedMean] = []
    convolve: Convolve = F.conv2d
    enlarging: Convolve = enlarge
    painter: Painter = paint
    if not compiled and succeeds(import_module, "shuffledet.fast.norm"):  # Numba is slow to import
        from shuffledet.fast import avx2, norm, painting, softmax

        norm.fuse_norms(network)
        is_avx2 = dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX2"
        if is_avx2 and avx2.speed_up_convolutions(network):
            convolve, enlarging = avx2.convolve, avx2.enlarge
        options, painter = [softmax.weighted_mean], painting.paint
    if isinstance(network, Network) and is_ours(network):
        fold_upsampling(network, convolve)
    speed_up_transformers(network, *options)
    for module in modules:
        if isinstance(module, Prototypes):
            module.forward = partial(joined_forward, [*module.children()], enlarging)  # type: ignore[method-assign]
    return Shortcuts(painter=painter)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    if fast.enabled() and hasattr(torch, "_foreach_copy_"):
        for dtype in {source.dtype for source in sources}:  # a mixed list would be copied one by one
            chosen = [index for index, source in enumerate(sources) if source.dtype == dtype]
            torch._foreach_copy_([targets[i] for i in chosen], [sources[i] for i in chosen])
    else:
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
