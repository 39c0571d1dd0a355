"""A comparison's tables, and users' text made safe for LaTeX, Markdown and CSV."""

import re
from collections.abc import Callable
from typing import NamedTuple

from shuffledet.report.pages import csv_table
from shuffledet.study import wording
from shuffledet.study.analysis import ArmResult, Comparison
from shuffledet.study.statistics import Difference
from shuffledet.study.wording import points, signed, span, verdict

TICK = "✓"
_METRIC_HEADINGS = {"precision": "P", "recall": "R", "map50": "mAP50", "map": "mAP50-95", "map_small": "APs"}
_LATEX = {letter: "\\" + letter for letter in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # these two, at the start of a row, would be read as part of the \\ before it
    "*": "{*}",
    "−": "$-$",
    "±": r"$\pm$",
    "×": r"$\times$",
    TICK: r"$\surd$",
}


class Table(NamedTuple):
    headings: list[str]
    sections: list[tuple[str, list[list[str]]]]  # a dataset's name, if there are several, and its rows
    caption: str
    ticks: int = 0  # columns of them, after the first

    @property
    def alignments(self) -> str:
        """As LaTeX spells them."""
        rest = self.headings[1 + self.ticks :]
        return (
            "l" + "c" * self.ticks + "".join("l" if heading.endswith("erdict") else "r" for heading in rest)
        )


def verdict_table(*parts: Comparison) -> Table:
    first = parts[0]
    has_steps = any(one.previous for one in first.variants)

    def cells(one: ArmResult, is_baseline: bool) -> list[str]:
        own = [points(one.mean) + ("" if one.sd is None else f" ± {points(one.sd)}")]
        own += [""] * 3 if is_baseline else [signed(one.delta), span(one.interval), verdict(one)]
        if has_steps:
            step = _step_gain(one)
            own += [signed(step.delta), span(step.interval), verdict(step)] if step else [""] * 3
        return own + [str(len(one.seeds))] * bool(first.max_seeds)

    headings = [_METRIC_HEADINGS[first.judged_by], "Difference", "Interval", "Verdict"]
    headings += ["Step's gain", "Step's interval", "Step's verdict"] * has_steps + ["Seeds"] * bool(
        first.max_seeds
    )
    return Table(["Variant", *headings], _sections(parts, cells), wording.caption(*parts))


def scores_table(*parts: Comparison) -> Table:
    """The one that papers print."""
    steps = max((one.steps for one in parts[0].variants), key=len)

    def cells(one: ArmResult, _: bool) -> list[str]:
        means = (one.metrics[name].mean for name in _METRIC_HEADINGS)
        cost = [f"{one.parameters:,}", f"{one.gflops:.3f}", f"{one.latency_ms:.1f}", f"{one.size_mb:.1f}"]
        ticks = [TICK * (place < len(one.steps)) for place in range(len(steps))]
        return [*ticks, *("n/a" if mean is None else points(mean) for mean in means), *cost]

    headings = [
        "Variant",
        *steps,
        *_METRIC_HEADINGS.values(),
        "Parameters",
        "GFLOPs",
        "Latency (ms)",
        "Size (MB)",
    ]
    sections = _sections(parts, cells)
    for (_, rows), part in zip(sections, parts, strict=True):
        for row, one in zip(rows, part.variants, strict=True):
            row[0] = f"step {len(one.steps)}" if one.steps else one.name  # the ticks say what it is
    return Table(headings, sections, wording.scores_caption(*parts), len(steps))


def _step_gain(one: ArmResult) -> ArmResult | Difference | None:
    """Before the first step comes the baseline."""
    return one.previous or (one if one.steps else None)


def _sections(
    parts: tuple[Comparison, ...], cells: Callable[[ArmResult, bool], list[str]]
) -> list[tuple[str, list[list[str]]]]:
    return [
        (
            part.dataset * (len(parts) > 1),
            [[one.name, *cells(one, not n)] for n, one in enumerate(part.variants)],
        )
        for part in parts
    ]


def seed_rows(comparison: Comparison) -> list[list[str]]:
    """A heading, then each seed's score in each arm."""
    arms = [dict(zip(one.seeds, map(points, one.scores), strict=True)) for one in comparison.variants]
    rows = [[str(seed), *(arm.get(seed, "") for arm in arms)] for seed in sorted(set().union(*arms))]
    return [["Seed", *(one.name for one in comparison.variants)], *rows]


def results_csv(*parts: Comparison) -> str:
    """A row for each arm. Scores are fractions, unrounded."""
    heading = (
        "variant seeds mean sd delta low high verdict paired seeds_needed images_low images_high parameters gflops "
        "latency_ms size_mb dataset steps step_delta step_low step_high step_verdict"
    )
    heading += "".join(f" {name} {name}_sd" for name in _METRIC_HEADINGS)

    def row(one: ArmResult, dataset: str) -> list[object]:
        step, none = _step_gain(one), (None, None)
        return [
            *(one.name, len(one.seeds), one.mean, one.sd, one.delta, *(one.interval or none)),
            *(one.verdict, one.paired, one.seeds_needed, *(one.image_interval or none)),
            *(one.parameters, one.gflops, one.latency_ms, one.size_mb, dataset, len(one.steps)),
            *((step.delta, *(step.interval or none), step.verdict) if step else 2 * none),
            *(value for name in _METRIC_HEADINGS for value in (one.metrics[name].mean, one.metrics[name].sd)),
        ]

    return csv_table([heading.split(), *(row(one, part.dataset) for part in parts for one in part.variants)])


def scores_csv(comparison: Comparison) -> str:
    """A row for each run: its score, then each class's."""
    classes = list(comparison.variants[0].per_class)
    rows = [
        [one.name, seed, one.scores[place], *(one.per_class[name][place] for name in classes)]
        for one in comparison.variants
        for place, seed in enumerate(one.seeds)
    ]
    return csv_table([["variant", "seed", comparison.judged_by, *classes], *rows])


def latex_text(text: str) -> str:
    """A letter that plain pdfLaTeX cannot set is spelled as its code, so that the table always compiles."""
    settable = re.compile(r"[ -~À-ÏÑ-ÖØ-Ýß-ïñ-öø-ýÿ]")
    return "".join(
        _LATEX.get(letter) or (letter if settable.match(letter) else f"(U+{ord(letter):04X})")
        for letter in " ".join(text.split())
    )


def markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~#]", r"\\\g<0>", " ".join(text.split()))
