"""From scores to a verdict. The unit of evidence is a seed, and every interval is a t interval."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Literal

import numpy as np
from scipy import special

from shuffledet.metrics.curves import weighted_map
from shuffledet.metrics.matching import Matches
from shuffledet.study.sequential import look_rates

ERROR_RATE = 0.05  # the chance that a study with no true effect calls any variant better or worse
POWER = 0.8  # the chance of a verdict that the advised number of seeds aims at
SPENT = 0.85  # of it, by looks: their rates are exact for a known spread, and too kind to an estimated one
MOST_SEEDS_ADVISED = 1000
RESAMPLES = 300

Verdict = Literal["better", "worse", "no real difference", "inconclusive"]
Interval = tuple[float, float]


@dataclass(frozen=True)
class Difference:
    delta: float
    interval: Interval | None  # None with too few runs
    verdict: Verdict | None  # None where nothing was learned
    seeds: int  # that it rests on
    spread: float = 0.0  # the standard deviation of one run's score less another's


@dataclass(frozen=True)
class SinglePairs:
    """What a paper would have reported from one run of the baseline and one of the variant."""

    pairs: int
    gains: int
    gains_over_margin: int
    lowest: float
    highest: float


@dataclass(frozen=True)
class Design:
    """How a study is judged. It is settled before the runs."""

    margin: float
    comparisons: int = 1  # that share the error rate (Bonferroni), so that all intervals hold together
    paired: bool = False  # whether scores are in the same order of seeds, and are compared seed by seed
    cap: int | None = None  # the most seeds, where each is looked at as it comes

    @property
    def confidence(self) -> float:
        """Each interval's level."""
        return 1 - ERROR_RATE / self.comparisons

    def judge(self, baseline: Sequence[float], variant: Sequence[float]) -> Difference:
        """With a `cap`, the first look that decides is final, and later seeds do not count."""
        if not self.cap:
            return self._look(baseline, variant, 1 - self.confidence)
        rates = look_rates(SPENT * (1 - self.confidence), self.cap)
        for seeds in range(1, min(len(baseline), len(variant)) + 1):
            difference = self._look(baseline[:seeds], variant[:seeds], rates.get(seeds))
            if difference.verdict != "inconclusive":
                break
        return difference

    def seeds_needed(self, difference: Difference) -> int | None:
        """In all, to decide an inconclusive difference; None if no sane number would do."""
        if difference.verdict != "inconclusive" or not difference.interval:
            return None
        return _seeds_needed(difference, self, (1 + self.confidence) / 2)

    def _look(self, baseline: Sequence[float], variant: Sequence[float], rate: float | None) -> Difference:
        delta, seeds = fmean(variant) - fmean(baseline), min(len(baseline), len(variant))
        if seeds < 2 or not rate:
            return Difference(delta, None, "inconclusive", seeds)
        # Welch's interval lets each arm have a spread of its own. Pooled, a noisy arm would borrow the others' calm.
        samples = [np.subtract(variant, baseline)] if self.paired else [baseline, variant]
        shares = [(float(np.var(sample, ddof=1)) / len(sample), len(sample) - 1) for sample in samples]
        error = sum(share for share, _ in shares) ** 0.5
        freedom = error**4 / sum(share**2 / count for share, count in shares) if error else 1
        reach = float(special.stdtrit(freedom, 1 - rate / 2)) * error
        low, high = delta - reach, delta + reach
        verdict: Verdict = "no real difference" if max(-low, high) <= self.margin else "inconclusive"
        verdict = "better" if low > 0 else "worse" if high < 0 else verdict
        return Difference(delta, (low, high), verdict, seeds, error * seeds**0.5)


def _seeds_needed(difference: Difference, design: Design, quantile: float) -> int | None:
    """The fewest seeds that would probably decide, if the difference and its spread are as they seem."""
    delta, margin, counts = (
        difference.delta,
        design.margin,
        np.arange(difference.seeds + 1, MOST_SEEDS_ADVISED + 1),
    )
    error = difference.spread / np.sqrt(counts)
    reach = special.stdtrit((counts - 1) * (1 if design.paired else 2), quantile) * error

    def within(bound: np.ndarray) -> np.ndarray:
        """The chance that the mean difference comes out between −bound and bound."""
        return special.ndtr((bound - delta) / error) - special.ndtr((-bound - delta) / error)

    # A study stays undecided when its mean is too near 0 to exclude it, yet too far out to fit the margin.
    undecided = within(reach) - within(np.clip(margin - reach, 0, reach))
    enough = counts[undecided <= 1 - POWER]
    return int(enough[0]) if len(enough) else None


def single_pairs(baseline: Sequence[float], variant: Sequence[float], margin: float) -> SinglePairs:
    gaps = np.subtract.outer(variant, baseline)
    gains, large = int((gaps > 0).sum()), int((gaps > margin).sum())
    return SinglePairs(gaps.size, gains, large, float(gaps.min()), float(gaps.max()))


def resampled_scores(runs: Sequence[Matches], at_50: bool = False) -> np.ndarray:
    """(runs, RESAMPLES): mAP50-95, or mAP50, on redrawn validation sets. Every call draws the same sets."""
    images = len(runs[0].image_ids)
    weights = np.random.default_rng(0).multinomial(images, np.full(images, 1 / images), RESAMPLES)
    runs = [replace(matches, outcomes=matches.outcomes[:, : 1 if at_50 else None]) for matches in runs]
    return np.array([weighted_map(matches, weights) for matches in runs])


def image_interval(delta: float, resampled_differences: np.ndarray, confidence: float) -> Interval:
    """How far `delta` would move on other validation images: the paired bootstrap's normal interval."""
    error = np.nanstd(resampled_differences, ddof=1)  # NaN where a resample holds no object
    reach = float(special.ndtri((1 + confidence) / 2) * error)
    return delta - reach, delta + reach
