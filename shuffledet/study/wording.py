"""A comparison in plain sentences. Scores are told in points, which are hundredths of mAP."""

from collections.abc import Mapping, Sequence
from typing import Any

from shuffledet.errors import counted
from shuffledet.study.analysis import UNTRAINED, ArmResult, Comparison
from shuffledet.study.identity import starting_weights
from shuffledet.study.request import setting_text
from shuffledet.study.sequential import FIRST_LOOK, SPENDING_POWER
from shuffledet.study.statistics import MOST_SEEDS_ADVISED, RESAMPLES, SPENT, Difference, Interval

METRIC_NAMES = {
    "precision": "precision",
    "recall": "recall",
    "map50": "mAP50",
    "map": "mAP50-95",
    "map_small": "small-object AP",
}
SPLIT_NAMES = {"val": "validation", "test": "test"}
# What is said of one variant, and of several.
_PREDICATES = {
    "better": ("is better", "are better"),
    "worse": ("is worse", "are worse"),
    "no real difference": ("makes no real difference", "make no real difference"),
    "inconclusive": ("is inconclusive", "are inconclusive"),
    None: ("has no verdict", "have no verdict"),
}


def points(score: float) -> str:
    return f"{100 * score:.2f}"


def signed(difference: float) -> str:
    return f"{100 * difference:+.2f}".replace("-", "−")


def span(interval: Interval | None) -> str:
    return f"{signed(interval[0])} to {signed(interval[1])}" if interval else "n/a"


def metric_name(comparison: Comparison) -> str:
    return f"{comparison.metric} {METRIC_NAMES[comparison.judged_by]}"


def seed_count(*parts: Comparison) -> str:
    counts = sorted({len(one.seeds) for part in parts for one in part.variants})
    return f"{counts[0]} to {counts[-1]} seeds" if counts[1:] else counted(counts[0], "seed")


def verdict(one: ArmResult | Difference) -> str:
    return one.verdict or "no verdict"


def headline(comparison: Comparison) -> str:
    variants, seeds = comparison.variants[1:], seed_count(comparison)
    if all(one.verdict is None for one in variants):
        return "These models have learned almost nothing, so this study gives no verdict."
    if all(one.verdict == "inconclusive" for one in variants):
        subject = variants[0].name if len(variants) == 1 else f"any of the {len(variants)} variants"
        return f"With {seeds}, this study cannot tell whether {subject} helps."
    clauses = []
    for word, (singular, plural) in _PREDICATES.items():
        if names := [one.name for one in variants if one.verdict == word]:
            clauses.append(f"{_listing(names)} {plural if names[1:] else singular}")
    return f"Against the baseline, over {seeds}, {'; '.join(clauses)}."


def finding(one: ArmResult, comparison: Comparison) -> str:
    """The reason for one variant's verdict."""
    margin = f"the margin of ±{points(comparison.margin)}"
    opening = f"{signed(one.delta)} points against the baseline"
    if one.verdict is None:
        return (
            f"Neither it nor the baseline has learned: each was not trained, or scores under {points(UNTRAINED)} "
            "points. Train for longer or from trained weights, and check the labels."
        )
    if one.interval is None:
        return f"{opening}, but too few runs cannot show their own noise. Train more seeds."
    if one.verdict == "inconclusive":
        counting = "in a study with a fixed number" if comparison.max_seeds else "in all"
        reason = f"includes 0 and reaches past {margin}. " + (
            f"About {one.seeds_needed} seeds {counting} would probably decide"
            if one.seeds_needed
            else f"Even {MOST_SEEDS_ADVISED:,} seeds might not decide"
        )
    elif one.verdict == "no real difference":
        reason = f"lies inside {margin}"
    else:
        reason = "excludes 0"
        if max(map(abs, one.interval)) <= comparison.margin:
            reason += f", but lies inside {margin}: the effect is real, and too small to matter"
        elif one.image_interval and one.image_interval[0] <= 0 <= one.image_interval[1]:
            reason += ", though other validation images might not show it"
    return f"{opening}. The interval, {span(one.interval)}, {reason}."


def step_finding(one: ArmResult) -> str:
    if not (step := one.previous):
        return ""
    judged = f"{signed(step.delta)} points ({span(step.interval)})"
    return f"Against the step before, {one.steps[-1]} {_PREDICATES[step.verdict][0]}: {judged}."


def single_pair(one: ArmResult, comparison: Comparison) -> str:
    """What one run of each would have claimed."""
    pairs = one.single_pairs
    if pairs is None or pairs.pairs == 1:
        return ""
    return (
        f"A single pair of runs would have claimed a gain in {pairs.gains} of {pairs.pairs} pairings "
        f"({pairs.gains / pairs.pairs:.0%}), and one over the margin in "
        f"{pairs.gains_over_margin}. Its result could have been anything from {span((pairs.lowest, pairs.highest))}."
    )


def noise(comparison: Comparison) -> str:
    scores = comparison.variants[0].scores
    if len(scores) < 2:
        return ""
    return (
        f"The baseline's own runs score from {points(min(scores))} to {points(max(scores))}: "
        f"the seed alone moves it by {points(max(scores) - min(scores))} points."
    )


def interval_method(comparison: Comparison) -> str:
    variants = comparison.variants[1:]
    kinds = dict.fromkeys("paired t" if one.paired else "Welch t" for one in variants)
    level = f"{100 * comparison.confidence:.4g}%"
    widened = f", each widened to {level} for {comparison.comparisons} comparisons (Bonferroni)"
    looks = (
        " They allow for a look after each seed, and a variant is set against as many of the baseline's runs as "
        "it had when it was decided."
    )
    return (
        f"Intervals are 95% {' or '.join(kinds)} intervals over seeds{widened * (comparison.comparisons > 1)}."
        + looks * bool(comparison.max_seeds)
    )


def caption(*parts: Comparison) -> str:
    """Of the table of verdicts, for one dataset or several."""
    first, metrics = parts[0], " or ".join(dict.fromkeys(map(metric_name, parts)))
    return (
        f"Mean ± standard deviation of {metrics} on the {SPLIT_NAMES[first.split]} split, in points, over "
        f"{seed_count(*parts)}. {interval_method(first)} The margin of no real difference is ±{points(first.margin)}."
        + " The study's plan was changed after a look at its scores."
        * any(part.extended for part in parts)
    )


def scores_caption(*parts: Comparison) -> str:
    kinds = " or ".join(dict.fromkeys(part.metric for part in parts))
    return (
        f"Means of the {kinds} scores on the {SPLIT_NAMES[parts[0].split]} split, in points, over "
        f"{seed_count(*parts)}. Precision (P) and recall (R) are at IoU 0.5 and the confidence with the best F1, "
        f"and APs is for objects under 32 × 32 px. Latency is for one image on {parts[0].hardware}."
    )


def recipe(settings: Mapping[str, Any]) -> str:
    """What a reader needs to train the baseline again."""
    model, weights = (
        settings.get("model") or settings["weights"],
        starting_weights(settings["model"], settings["weights"]),
    )
    start = f"the weights {setting_text('model', weights)}" if weights else "scratch"
    if settings.get("backbone") and not weights:
        start = f"a pretrained {setting_text('backbone', settings['backbone']).partition('=')[2]} backbone"
    teacher = (
        f", with the teacher {setting_text('model', settings['teacher'])}" if settings.get("teacher") else ""
    )
    optimizer = (
        "Muon (AdamW for all but the hidden convolutions)" if settings["optimizer"] == "muon" else "AdamW"
    )
    return (
        f"The baseline is {setting_text('model', model)}, trained from {start}{teacher} for "
        f"{counted(settings['epochs'], 'epoch')} at {settings['imgsz']} px, in batches of {settings['batch']} and in "
        f"{settings['precision']}. The optimizer is {optimizer}, with a peak learning rate of {settings['lr']:g} that "
        f"falls linearly to 0 over the last {settings['decay']:.0%} of the run, momentum {settings['momentum']:g} and "
        f"weight decay {settings['weight_decay']:g}."
    )


def method(comparison: Comparison, settings: Mapping[str, Any]) -> str:
    """A paragraph that a thesis can use as it stands. `settings` are the baseline's."""
    seeds, split = comparison.variants[0].seeds, SPLIT_NAMES[comparison.split]
    shared = all(one.seeds[0] in seeds for one in comparison.variants)
    sentences = [
        recipe(settings),
        f"The baseline and each variant were trained with {seed_count(comparison)}.",
        f"From {FIRST_LOOK} seeds on, one was added at a time until a variant was decided or had "
        f"{comparison.max_seeds}, and {SPENT:.0%} of the error rate was spent over these looks by the "
        f"Lan-DeMets method, as the share of the seeds to the power {SPENDING_POWER}."
        * bool(comparison.max_seeds),
        "Runs with the same seed share their starting weights, data order and augmentation, as far as their "
        "networks and settings agree." * shared,
        f"A run's score is the {metric_name(comparison)} of its final averaged weights on "
        f"{comparison.images:,} {split} images; no epoch was picked.",
        interval_method(comparison),
        "A variant is called better or worse if its interval excludes 0. Otherwise it makes no real difference "
        f"if the interval lies within ±{points(comparison.margin)} points, and is inconclusive if not.",
        "No verdict is given where neither the variant nor the baseline has learned."
        * any(one.verdict is None for one in comparison.variants),
        f"The interval over images is the normal interval, at the same level, of a paired bootstrap with "
        f"{RESAMPLES} resamples of the {split} set; it has no part in the verdict."
        * any(one.image_interval for one in comparison.variants),
        f"Latency is the median of whole calls on one image in fp32, taken in turns on {comparison.hardware}.",
    ]
    return " ".join(filter(None, sentences))


def _listing(names: Sequence[str]) -> str:
    return names[0] if len(names) == 1 else f"{', '.join(names[:-1])} and {names[-1]}"
