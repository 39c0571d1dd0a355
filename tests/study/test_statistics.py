import numpy as np
import pytest
from scipy import stats

from shuffledet.study.sequential import FIRST_LOOK, SPENDING_POWER, look_rates
from shuffledet.study.statistics import Design, image_interval, single_pairs

MARGIN = 0.005
BASE = np.array([0.60, 0.62, 0.58, 0.61, 0.59])
WOBBLE = np.array([0.001, -0.001, 0.0005, -0.0005, 0.0])
PAIRED = Design(MARGIN, paired=True)


def simulate(design, studies, effect=0.0, seeds=5, baseline_spread=0.007):
    """Each study's differences."""
    random = np.random.default_rng(0)
    baselines = random.normal(0.6, baseline_spread, (studies, seeds))
    variants = random.normal(0.6 + effect, 0.007, (studies, design.comparisons, seeds))
    return [[design.judge(base, one) for one in own] for base, own in zip(baselines, variants, strict=True)]


def share(studies, *verdicts):
    return np.mean([any(one.verdict in verdicts for one in study) for study in studies])


@pytest.mark.parametrize("baseline_spread", [0.007, 0.02])
@pytest.mark.parametrize(
    "design", [Design(MARGIN), Design(MARGIN, 5), PAIRED, Design(MARGIN, cap=8), Design(MARGIN, 3, cap=6)]
)
def test_with_no_true_effect_one_study_in_twenty_claims_one(design, baseline_spread):
    studies = simulate(design, 1000, seeds=design.cap or 5, baseline_spread=baseline_spread)
    assert 0.015 < share(studies, "better", "worse") < 0.05 + 2 * np.sqrt(0.05 * 0.95 / len(studies))


@pytest.mark.parametrize(("variants", "effect", "verdict"), [(1, 0.03, "better"), (5, -0.03, "worse")])
def test_a_large_effect_is_nearly_always_found(variants, effect, verdict):
    found = [one.verdict for study in simulate(Design(MARGIN, variants), 100, effect) for one in study]
    assert found.count(verdict) > 0.95 * len(found)


def test_the_intervals_are_scipys():
    variant = [0.63, 0.62, 0.60, 0.65, 0.60]
    paired, welch = stats.ttest_rel(variant, BASE), stats.ttest_ind(variant[:3], BASE, equal_var=False)
    assert PAIRED.judge(BASE, variant).interval == pytest.approx(paired.confidence_interval(0.95))
    assert Design(MARGIN, 5).judge(BASE, variant[:3]).interval == pytest.approx(
        welch.confidence_interval(0.99)
    )


@pytest.mark.parametrize(("rate", "cap"), [(0.05, 3), (0.05, 30), (0.01, 12)])
def test_the_looks_spend_the_error_rate_as_planned(rate, cap):
    looks = look_rates(rate, cap)
    seeds = np.arange(FIRST_LOOK, cap + 1)
    z = np.random.default_rng(0).normal(size=(200_000, cap)).cumsum(axis=1)[:, seeds - 1] / seeds**0.5
    erred = np.maximum.accumulate(np.abs(z) > stats.norm.isf([looks[n] / 2 for n in seeds]), axis=1)
    assert erred.mean(axis=0) == pytest.approx(rate * (seeds / cap) ** SPENDING_POWER, rel=0.05, abs=3e-4)


def test_the_first_look_that_decides_is_final():
    design, wobble = Design(MARGIN, cap=10), np.tile(WOBBLE, 2)
    variant = np.r_[[0.7] * 5, [0.1] * 5] - wobble
    assert design.judge(0.6 + wobble, variant) == design.judge(0.6 + wobble[:3], variant[:3])
    assert design.judge(0.6 + wobble, variant).verdict == "better"
    assert design.judge(0.6 + wobble[:2], variant).interval is None


@pytest.mark.parametrize(
    ("shift", "verdict"),
    [
        (0.01 + WOBBLE, "better"),
        (0.002 + WOBBLE, "better"),
        (-0.01 + WOBBLE, "worse"),
        (WOBBLE, "no real difference"),
        (0 * WOBBLE, "no real difference"),
        (10 * WOBBLE, "inconclusive"),
    ],
)
def test_verdicts(shift, verdict):
    assert PAIRED.judge(BASE, BASE + shift).verdict == verdict


def test_one_run_decides_nothing():
    difference = Design(MARGIN).judge([0.5], [0.9])
    assert (difference.interval, difference.verdict) == (None, "inconclusive")


@pytest.mark.parametrize("effect", [0.0, 0.003, 0.006])
def test_the_advised_seeds_decide_about_four_times_in_five(effect):
    design, noise = Design(MARGIN), WOBBLE / WOBBLE.std(ddof=1) * 0.007  # as in the simulation
    seeds = design.seeds_needed(design.judge(0.6 + noise, 0.6 + effect - noise))
    assert share(simulate(design, 300, effect, seeds), "inconclusive") == pytest.approx(0.2, abs=0.08)


def test_single_pairs():
    pairs = single_pairs([0.50, 0.52], [0.503, 0.53], MARGIN)
    assert (pairs.pairs, pairs.gains, pairs.gains_over_margin) == (4, 3, 2)
    assert (pairs.lowest, pairs.highest) == pytest.approx((-0.017, 0.03))


def test_the_image_interval_passes_over_resamples_with_no_objects():
    assert image_interval(0.1, np.array([-1, 0, 1, np.nan]), 0.95) == pytest.approx((-1.86, 2.06), abs=1e-3)
