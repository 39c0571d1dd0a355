import numpy as np
import pytest
from scipy import stats

from shuffledet.study.statistics import image_interval, judge, single_pairs

MARGIN = 0.005
BASE = np.array([0.60, 0.62, 0.58, 0.61, 0.59])
WOBBLE = np.array([0.001, -0.001, 0.0005, -0.0005, 0.0])


def simulate(studies, variants, effect=0.0, seeds=5, paired=True):
    """Each study's verdicts. A seed moves all arms together, and each run has noise of its own too."""
    random = np.random.default_rng(0)
    scores = 0.6 + random.normal(0, 0.005, (studies, 1 + variants, seeds))
    scores += random.normal(0, 0.01, (studies, 1 if paired else 1 + variants, seeds))
    return [
        [judge(baseline, variant + effect, MARGIN, variants, paired).verdict for variant in others]
        for baseline, *others in scores
    ]


@pytest.mark.parametrize(("variants", "paired"), [(1, True), (5, True), (1, False)])
def test_with_no_true_effect_one_study_in_twenty_claims_one(variants, paired):
    studies = 1000
    verdicts = simulate(studies, variants, paired=paired)
    rate = np.mean([bool({"better", "worse"} & set(study)) for study in verdicts])
    assert 0.025 < rate < 0.05 + 2 * np.sqrt(0.05 * 0.95 / studies)


@pytest.mark.parametrize(("variants", "effect", "verdict"), [(1, 0.03, "better"), (5, -0.03, "worse")])
def test_a_large_effect_is_nearly_always_found(variants, effect, verdict):
    assert np.mean(np.array(simulate(100, variants, effect)) == verdict) > 0.97


def test_the_intervals_are_scipys():
    variant = [0.63, 0.62, 0.60, 0.65, 0.60]
    paired = stats.ttest_rel(variant, BASE)
    assert judge(BASE, variant, MARGIN).interval == pytest.approx(paired.confidence_interval(0.95))
    assert judge(BASE, variant, MARGIN, variants=5).interval == pytest.approx(
        paired.confidence_interval(0.99)
    )
    welch = stats.ttest_ind(variant[:3], BASE, equal_var=False).confidence_interval(0.95)
    assert judge(BASE, variant[:3], MARGIN, paired=False).interval == pytest.approx(welch)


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
    assert judge(BASE, BASE + shift, MARGIN).verdict == verdict


def test_one_run_decides_nothing():
    difference = judge([0.5], [0.9], MARGIN)
    assert (difference.interval, difference.verdict) == (None, "inconclusive")


@pytest.mark.parametrize("effect", [0.0, 0.003, 0.006])
def test_the_advised_seeds_decide_about_four_times_in_five(effect):
    noise = WOBBLE / WOBBLE.std(ddof=1) * 0.005 * np.sqrt(2)  # as in the simulation
    seeds = judge(BASE, BASE + effect + noise, MARGIN).seeds_needed
    assert np.mean(np.array(simulate(300, 1, effect, seeds)) != "inconclusive") == pytest.approx(
        0.8, abs=0.08
    )


def test_single_pairs():
    pairs = single_pairs([0.50, 0.52], [0.503, 0.53], MARGIN)
    assert (pairs.pairs, pairs.gains, pairs.gains_over_margin) == (4, 3, 2)
    assert (pairs.lowest, pairs.highest) == pytest.approx((-0.017, 0.03))


def test_the_image_interval_passes_over_resamples_with_no_objects():
    assert image_interval(0.1, np.array([-1, 0, 1, np.nan]), 1) == pytest.approx((-1.86, 2.06), abs=1e-3)
