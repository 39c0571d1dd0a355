"""The exponentials of a softmax over bf16 rows, as a loop that Numba compiles. PyTorch's takes thrice as long."""

import math

import numpy as np
import torch
from numba import njit
from numpy import float32, int32, ndarray
from torch import Tensor

from shuffledet.fast.kernels import UNCOUNTED, compiled, kept_on_disk, narrow, widen
from shuffledet.fast.threads import share_out
from shuffledet.fast.transformer import plain_weighted_mean
from shuffledet.fast.trial import succeeds


def weighted_mean(logits: Tensor, values: Tensor) -> Tensor:
    """softmax(logits) @ values. The logits are overwritten."""
    if not succeeds(_compile):
        return plain_weighted_mean(logits, values)
    totals = torch.empty(len(logits), 1)
    _exponentiate(logits.view(torch.uint16).numpy(), totals.numpy()[:, 0])
    return (logits @ values).div_(totals)


def _compile() -> None:
    _exponentiate(np.zeros((1, 1), np.uint16), np.zeros(1, float32))


@kept_on_disk
@compiled
def _exponentiate(logits: ndarray, totals: ndarray) -> None:
    share_out(_exponentiate_row, len(logits), (logits, totals))


@njit(error_model="numpy", fastmath=True, **UNCOUNTED)
def _exponentiate_row(number: int, _: int, logits: ndarray, totals: ndarray) -> None:
    row, highest, total = logits[number], int32(-(2**31)), float32(0)
    for i in range(len(row)):  # with a negative number's other bits flipped, floats sort as integers do
        bits = int32(np.int16(row[i]))
        highest = max(highest, int32(bits ^ ((bits >> 15) & 0x7FFF)))
    peak = widen(np.uint16(highest ^ ((highest >> 15) & 0x7FFF)))
    for i in range(len(row)):
        # 2ⁿ is made from its bits, and 2 to the fraction by a parabola that is as exact as bf16.
        power = max((widen(row[i]) - peak) * float32(1 / math.log(2)), float32(-60))
        n = np.floor(power)
        fraction = power - n
        value = float32(1) + fraction * (float32(0.6565) + fraction * float32(0.3435))
        value *= int32((int32(n) + 127) << 23).view(float32)
        total += value
        row[i] = narrow(value, row[i])
    totals[number] = total
