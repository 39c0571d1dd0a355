"""`--seeds auto` looks at the scores after every seed. Each look gets a part of the error rate to spend
(Lan and DeMets, 1983), so that the chance of an error at any of them is still the whole rate."""

from functools import cache

import numpy as np
from scipy import special

FIRST_LOOK = 3  # seeds
SPENDING_POWER = 3  # by a share s of the seeds, s to this power of the error rate is spent
_GRID = 0.02  # in standard deviations of one seed's difference


@cache
def look_rates(error_rate: float, cap: int) -> dict[int, float]:
    """Seeds → the error rate of the interval at that look."""
    half = np.arange(0, 6 * cap**0.5, _GRID)
    sums = np.r_[-half[:0:-1], half]  # that the seeds' differences may add up to, with no true effect
    step = np.exp(-(sums[np.abs(sums) < 6] ** 2) / 2)
    chances, rates = (sums == 0).astype(float), {}  # of each sum, in the studies that have not erred yet
    for seeds in range(1, cap + 1):
        chances = np.convolve(chances, step / step.sum(), "same")
        if seeds >= FIRST_LOOK:
            allowed = error_rate * (seeds / cap) ** SPENDING_POWER - (1 - chances.sum())
            beyond = 2 * chances[::-1].cumsum()[: len(half) - 1]
            bound = np.interp(allowed, beyond, half[:0:-1] - _GRID / 2)
            chances *= ((bound - np.abs(sums)) / _GRID + 0.5).clip(0, 1)
            rates[seeds] = float(2 * special.ndtr(-bound / seeds**0.5))
    return rates
