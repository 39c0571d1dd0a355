"""How often a study's verdicts are wrong, and how many runs they take, with the noise of real runs.

    python benchmarks/verdicts.py STUDY... [--studies 2000]

Each STUDY is a finished study. The noise is its scores less their arm's mean, in units of the study's spread. Simulated
runs draw from it, with a little smoothing so that no two are equal.
"""

import argparse
from collections.abc import Callable
from functools import cache
from itertools import combinations
from pathlib import Path

import numpy as np
from scipy import stats

from shuffledet.study.gather import gather
from shuffledet.study.request import DEFAULT_CAP, DEFAULT_SEEDS
from shuffledet.study.scoring import scored_kind
from shuffledet.study.statistics import ERROR_RATE, Design

MARGIN = 0.7  # in standard deviations of a run, as the default margin is on small datasets
SMOOTHING = 0.2
# Each arm's standard deviation: the baseline's, the first variant's, and the others'.
SPREADS = {"equal": (1, 1, 1), "baseline ×2": (2, 1, 1), "one variant ×2": (1, 2, 1)}
random = np.random.default_rng(0)


def real_noise(folders: list[Path]) -> np.ndarray:
    """Also prints what pairing by seed would have gained."""
    noise = []
    for folder in folders:
        groups = gather([folder]).groups
        kind = scored_kind([group.runs[0].final for group in groups])
        seeds = min(len(group.runs) for group in groups)
        scores = np.array([[run.final[kind]["map"] for run in group.runs[:seeds]] for group in groups])
        residuals = scores - scores.mean(axis=1, keepdims=True)
        noise += [*(residuals / residuals.std()).ravel()]
        correlation = np.mean([np.corrcoef(a, b)[0, 1] for a, b in combinations(scores, 2)])
        spreads = ", ".join(f"{100 * spread:.2f}" for spread in scores.std(axis=1, ddof=1))
        print(
            f"{folder.name}: {scores.shape[1]} seeds, spreads {spreads}; arms of one seed correlate {correlation:.2f}"
        )
    return np.array(noise)


def draw(noise: np.ndarray, *shape: int) -> np.ndarray:
    return (random.choice(noise, shape) + random.normal(0, SMOOTHING, shape)) / np.hypot(1, SMOOTHING)


@cache
def dunnett_quantile(variants: int, freedom: int) -> float:
    means = random.normal(size=(400_000, 1 + variants))
    scale = np.sqrt(2 * random.chisquare(freedom, len(means)) / freedom)
    return float(np.quantile(np.abs(means[:, 1:] - means[:, :1]).max(axis=1) / scale, 1 - ERROR_RATE))


def pooled(scores: np.ndarray) -> list[tuple[float, float]]:
    """One variance for all arms, with Dunnett's correction."""
    arms, seeds = scores.shape
    reach = dunnett_quantile(arms - 1, arms * (seeds - 1)) * np.sqrt(
        2 * scores.var(axis=1, ddof=1).mean() / seeds
    )
    return [(delta - reach, delta + reach) for delta in scores[1:].mean(axis=1) - scores[0].mean()]


def ours(**options: object) -> Callable[[np.ndarray], list]:
    def intervals(scores: np.ndarray) -> list:
        design = Design(MARGIN, len(scores) - 1, **options)
        return [design.judge(scores[0], variant).interval for variant in scores[1:]]

    return intervals


def errors(noise: np.ndarray, studies: int) -> None:
    """A false verdict needs an interval that misses the truth. With no true effect, the two are the same."""
    methods = {
        "paired": (ours(paired=True), DEFAULT_SEEDS),
        "pooled, Dunnett": (pooled, DEFAULT_SEEDS),
        "Welch": (ours(), DEFAULT_SEEDS),
        "Welch, auto": (ours(cap=DEFAULT_CAP), DEFAULT_CAP),
    }
    print(
        f"\nstudies in which any interval misses the truth (±{stats.binom.std(studies, 0.05) / studies:.1%})"
    )
    for variants in (1, 5):
        for name, (method, seeds) in methods.items():
            cells = []
            for case, (baseline, first, rest) in SPREADS.items():
                spreads = np.array([baseline, first, *[rest] * (variants - 1)])[:, None]
                low, high = np.array(
                    [method(spreads * draw(noise, 1 + variants, seeds)) for _ in range(studies)]
                ).T
                width = f", ±{np.mean(high - low) / 2:.2f} sd" * (case == "equal" and seeds == DEFAULT_SEEDS)
                cells.append(f"{case} {((low > 0) | (high < 0)).any(axis=0).mean():.1%}{width}")
            print(f"{variants} variants, {name}: {'; '.join(cells)}", flush=True)


def savings(noise: np.ndarray, studies: int) -> None:
    """The fixed design is given the fewest seeds that have auto's power, which no user knows beforehand."""
    print("\nauto against a fixed design of the same power")
    for variants in (1, 5):
        for effect in (1, 1.25, 1.5, 2):
            scores = draw(noise, studies // variants, 1 + variants, 2 * DEFAULT_CAP)
            scores[:, 1:] += effect
            auto, fixed = Design(MARGIN, variants, cap=DEFAULT_CAP), Design(MARGIN, variants)
            found = [[auto.judge(own[0, :DEFAULT_CAP], one) for one in own[1:]] for own in scores]
            power = np.mean([[one.verdict == "better" for one in own] for own in found])
            used = np.array([[one.seeds for one in own] for own in found])
            runs = (used.sum(axis=1) + used.max(axis=1)).mean()
            low, high = 2, 2 * DEFAULT_CAP
            while high - low > 1:
                n = (low + high) // 2
                verdicts = [fixed.judge(own[0, :n], one[:n]).verdict for own in scores for one in own[1:]]
                low, high = (low, n) if verdicts.count("better") >= power * len(verdicts) else (n, high)
            fixed_runs = high * (1 + variants)
            print(
                f"{variants} variants, effect {effect} sd: power {power:.1%}, {runs:.1f} runs against {fixed_runs}, "
                f"{runs / fixed_runs:.2f}",
                flush=True,
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--studies", type=int, default=2000)
    options = parser.parse_args()
    noise = real_noise(options.folders)
    errors(noise, options.studies)
    savings(noise, options.studies)


if __name__ == "__main__":
    main()
