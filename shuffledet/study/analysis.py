"""What the runs show: each arm's scores, its difference from the baseline, and its cost."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, get_args

import numpy as np
import torch

from shuffledet.cost.bench import measure
from shuffledet.cost.summary import summarise
from shuffledet.cost.workloads import inference
from shuffledet.engines.pytorch import TorchEngine
from shuffledet.errors import InputError
from shuffledet.hardware import describe
from shuffledet.infer.detector import Detector
from shuffledet.study import statistics
from shuffledet.study.folder import Metric, Split, comparisons, dataset_name
from shuffledet.study.gather import Evidence, Group
from shuffledet.study.scoring import scored_kind
from shuffledet.study.statistics import Design, Difference, Interval, SinglePairs, Verdict

LATENCY_CALLS = 50
UNTRAINED = 0.02  # a mean mAP under this says that nothing was learned
STILL_RISING = (
    0.05  # a score that gains this share of itself in the last quarter of a run is far from its best
)


@dataclass(frozen=True)
class Spread:
    mean: float | None  # None where there is no object to find
    sd: float | None


@dataclass(frozen=True)
class ArmResult:
    """What one arm costs and scores (as fractions). The defaults are the baseline's, set against itself."""

    parameters: int
    gflops: float
    latency_ms: float  # the median of whole calls on one image, in fp32
    size_mb: float  # of its weights file
    name: str
    changes: dict[str, Any]  # every setting that is not the baseline's
    seeds: list[int]
    scores: list[float]  # in the metric that the verdict goes by
    mean: float
    sd: float | None
    per_class: dict[str, list[float]]  # AP50-95 by seed, for the classes that have objects
    metrics: dict[str, Spread]
    steps: list[str]
    delta: float = 0.0
    interval: Interval | None = (0.0, 0.0)  # over seeds
    verdict: Verdict | None = "no real difference"  # None where nothing was learned
    paired: bool = False
    seeds_needed: int | None = None
    image_interval: Interval | None = None  # over validation images
    single_pairs: SinglePairs | None = None
    previous: Difference | None = None  # from the step before, unless that is the baseline


@dataclass(frozen=True)
class Comparison:
    variants: list[ArmResult]  # the baseline first
    dataset: str
    metric: str  # "box" or "mask"
    judged_by: Metric
    split: Split
    margin: float
    confidence: float  # of each interval
    comparisons: int  # that share the error rate
    max_seeds: int | None  # if a variant stopped once it was decided
    images: int
    extended: bool
    notes: list[str]
    hardware: str  # that the latency was measured on
    out: Path

    @property
    def report(self) -> Path:
        return self.out / "report.html"

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"out": str(self.out), "report": str(self.report)}


@dataclass(frozen=True)
class Comparisons:
    """One study on several datasets."""

    datasets: list[Comparison]
    out: Path

    @property
    def report(self) -> Path:
        return self.out / "report.html"

    def to_json(self) -> dict[str, Any]:
        parts = [part.to_json() for part in self.datasets]
        variants = [{"dataset": part["dataset"]} | one for part in parts for one in part["variants"]]
        return {"variants": variants, "datasets": parts, "out": str(self.out), "report": str(self.report)}


def analyse(evidence: Evidence, margin: float, metric: Metric, device: torch.device, out: Path) -> Comparison:
    groups, design, first = evidence.groups, _design(evidence, margin), evidence.groups[0].runs[0]
    kind = scored_kind([group.runs[0].final for group in groups])
    if first.final[kind][metric] is None:
        raise InputError(f"--metric {metric}: the {first.scorer.split} split has no object that it counts")
    results = list(_describe(groups, kind, metric, device))
    untrained = [
        (one.metrics["map"].mean or 0) < UNTRAINED or group.settings["epochs"] == 0
        for one, group in zip(results, groups, strict=True)
    ]
    resampled = []
    if has_matches(groups) and metric in ("map", "map50"):
        resampled = [
            statistics.resampled_scores([run.matches for run in g.runs], metric == "map50") for g in groups
        ]
    for arm, other in comparisons([group.steps for group in groups]):
        one, against = results[arm], results[other]
        own = replace(design, paired=design.paired and bool(design.cap or one.seeds == against.seeds))
        difference = own.judge(against.scores, one.scores)
        if untrained[arm] and untrained[other]:  # they agree closely, whatever the variant is worth
            difference = replace(difference, verdict=None)
        if other:
            results[arm] = replace(one, previous=difference)
            continue
        count, over_images = difference.seeds if design.cap else None, None
        if resampled:
            gaps = resampled[arm][:count].mean(axis=0) - resampled[0][:count].mean(axis=0)
            over_images = statistics.image_interval(difference.delta, gaps, design.confidence)
        results[arm] = replace(
            one,
            delta=difference.delta,
            interval=difference.interval,
            verdict=difference.verdict,
            paired=own.paired,
            seeds_needed=own.seeds_needed(difference),
            image_interval=over_images,
            single_pairs=statistics.single_pairs(against.scores, one.scores, margin)
            if difference.verdict
            else None,
        )
    results[0] = replace(
        results[0], paired=design.paired, verdict=None if all(untrained) else results[0].verdict
    )
    return Comparison(
        variants=results,
        dataset=dataset_name(first.settings["data"]),
        metric=kind,
        judged_by=metric,
        split=first.scorer.split,
        margin=margin,
        confidence=design.confidence,
        comparisons=design.comparisons,
        max_seeds=design.cap,
        images=first.final["images"],
        extended=any(study.earlier for study in evidence.studies),
        notes=[*evidence.notes, *_cautions(evidence, results, margin, metric), *_rising(groups[0], kind)],
        hardware=describe(device),
        out=out,
    )


def _design(evidence: Evidence, margin: float) -> Design:
    studies = evidence.studies
    count = len(comparisons([group.steps for group in evidence.groups]))
    return Design(
        margin,
        max([count, *(study.design.comparisons for study in studies)]),
        paired=bool(studies) and all(study.paired for study in studies),
        cap=studies[0].design.cap if studies and evidence.sources == 1 else None,
    )


def has_matches(groups: Sequence[Group]) -> bool:
    """A segmenter keeps the image-by-image record of its masks only, so it has none to set beside a detector's."""
    return len({"mask" in group.runs[0].final for group in groups}) == 1


def _describe(
    groups: Sequence[Group], kind: str, metric: Metric, device: torch.device
) -> Iterator[ArmResult]:
    """Each arm by itself, before it is judged."""
    models = [group.runs[0].model() for group in groups]
    sizes = [summarise(model.network, model.imgsz) for model in models]
    workloads = [
        inference("", Detector(TorchEngine(model, device, "fp32")), None, 1, "fp32") for model in models
    ]
    for group, size, timing in zip(groups, sizes, measure(workloads, device, LATENCY_CALLS), strict=True):
        finals = [run.final[kind] for run in group.runs]
        scores = [final[metric] for final in finals]
        classes = [name for name, score in finals[0]["per_class"].items() if score is not None]
        yield ArmResult(
            parameters=size.parameters,
            gflops=size.gflops,
            latency_ms=timing.median_ms,
            size_mb=group.runs[0].folder.last.stat().st_size / 1e6,
            name=group.name,
            changes=group.changes(groups[0]),
            seeds=group.seeds,
            scores=scores,
            mean=float(np.mean(scores)),
            sd=_spread(scores).sd,
            per_class={name: [final["per_class"][name] for final in finals] for name in classes},
            metrics={name: _spread([final[name] for final in finals]) for name in get_args(Metric)},
            steps=group.steps,
        )


def _spread(scores: Sequence[Any]) -> Spread:
    if None in scores:
        return Spread(None, None)
    return Spread(float(np.mean(scores)), float(np.std(scores, ddof=1)) if scores[1:] else None)


def _rising(baseline: Group, kind: str) -> list[str]:
    epochs, curves = baseline.curves(f"{kind}_map")
    if len(epochs) < 2 or (last := curves[:, -1].mean()) < UNTRAINED:
        return []
    if (gain := last - np.interp(0.75 * epochs[-1], epochs, curves.mean(axis=0))) < STILL_RISING * last:
        return []
    return [
        f"The baseline is far from trained: it gained {100 * gain:.1f} of its {100 * last:.1f} points in the last "
        "quarter of its runs. A verdict on so short a schedule may not hold on a long one."
    ]


def _cautions(evidence: Evidence, results: Sequence[ArmResult], margin: float, metric: str) -> list[str]:
    """What a reader must know before trusting the verdicts."""
    notes = []
    if evidence.sources > 1 and any(study.auto for study in evidence.studies):
        notes.append(
            "A study that stopped because of its scores is joined with other runs here. These intervals do not allow "
            "for that, so judge fresh seeds by themselves too."
        )
    for study in evidence.studies:
        for before in study.earlier:
            now = dict(study.stage(before.finished_seeds))
            moved = "; ".join(f"{key} from {old} to {now[key]}" for key, old in before if old != now[key])
            notes.append(
                f"This study's plan was changed after scores from {before.finished_seeds} of its seeds could be seen"
                f"{f' ({moved})' if moved else ''}. Each look makes a false verdict more likely than the stated "
                "5%, so confirm a narrow result on fresh seeds."
            )
    for key, value in {
        "margin": margin,
        "metric": metric,
        "split": evidence.groups[0].runs[0].scorer.split,
    }.items():
        if any(getattr(study, key) != value for study in evidence.studies):
            notes.append(f"The {key}, {value}, was chosen after the runs; the plan had another.")
    for result in results[1:]:
        if results[0].paired and not result.paired:
            notes.append(
                f"The runs of {result.name} are not paired with the baseline's: their seeds are {result.seeds} "
                f"and {results[0].seeds}. The interval is Welch's, for independent runs."
            )
        if len(result.changes) > 1 and not result.steps:
            notes.append(
                f"{result.name} differs from the baseline in {', '.join(result.changes)}, and the "
                "difference cannot be credited to any one of them."
            )
    return notes
