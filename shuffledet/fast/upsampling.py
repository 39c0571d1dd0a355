"""A neck enlarges a map, joins it to a finer one, and applies a 1×1 convolution. That convolution's part for the
coarse map may as well come before the enlarging, where it is a quarter of the work and needs no joined copy."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from shuffledet.fast.exact import is_ours, is_plain_conv, pass_on
from shuffledet.model.blocks import C2f, Concat, Upsample
from shuffledet.model.network import Network

Convolve = Callable[[Tensor, Tensor], Tensor]  # of a map and a weight


def fold_upsampling(network: Network, convolve: Convolve = F.conv2d) -> None:
    """The two rows before the convolution then only pass their maps on."""
    rows = network.spec.rows
    readers = Counter(source for row in rows for source in row.sources)
    for number in range(len(rows) - 2):
        trio: Any = network.rows[number : number + 3]
        upsample, concat, block = trio
        if not (type(upsample) is Upsample and type(concat) is Concat and isinstance(block, C2f)):
            continue
        is_chain = rows[number + 1].sources[:-1] == [number] and rows[number + 2].sources == [number + 1]
        is_private = all(readers[n] == 1 and str(n) not in network.attention for n in (number, number + 1))
        is_plain = all(map(is_ours, [*trio, block.entry])) and is_plain_conv(block.entry)
        if is_chain and is_private and is_plain and upsample.mode == "nearest":
            pass_on(upsample)
            pass_on(concat)
            conv: Any = block.entry.conv
            conv.forward = partial(_forward, convolve, conv.weight, upsample.scale_factor)


def _forward(convolve: Convolve, weight: Tensor, factor: Any, maps: Sequence[Tensor]) -> Tensor:
    coarse, *fine = map(convolve, maps, weight.split([x.shape[1] for x in maps], dim=1))
    return sum(fine, F.interpolate(coarse, scale_factor=factor))
