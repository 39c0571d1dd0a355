"""A comparison's figures, each about a column wide: a PDF for print, and an SVG for the report."""

import io
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Final

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from shuffledet.report import plots
from shuffledet.report.plots import COLOURS, FAINT, INK, MUTED
from shuffledet.study.analysis import Comparison
from shuffledet.study.gather import Group
from shuffledet.study.statistics import Design
from shuffledet.study.wording import METRIC_NAMES, metric_name

WIDTH = 4.4  # inches
MOST_CLASSES = 12
ABOVE: Final = "outside upper center"
LINK = "#c9d0d7"  # between the runs of one seed


def colour(arm: int) -> str:
    return COLOURS[(arm - 1) % len(COLOURS)] if arm else MUTED


class Figures:
    def __init__(self, comparison: Comparison, groups: Sequence[Group]) -> None:
        self.comparison, self.groups, self.arms = comparison, groups, comparison.variants
        self.score = f"{metric_name(comparison)} (points)"
        self.labels = plots.drawable_names([one.name for one in self.arms], limit=24, kind="variant")
        names = list(groups[0].runs[0].final[comparison.metric]["per_class"])  # all, for their true numbers
        self.class_labels = dict(zip(names, plots.drawable_names(names), strict=True))
        self.classes = self._most_changed_classes()

    def save(self, folder: Path) -> dict[str, bytes]:
        """Write the PDFs, and return each figure's SVG by name."""
        arms, legend = len(self.arms), 0.2 * -(-len(self.arms) // 2)
        class_height = 0.8 + len(self.classes) * (0.12 + 0.11 * (arms - 1))
        drawings: list[tuple[Callable[[Axes], None], float]] = [
            (self.differences, 1.3 + 0.36 * arms),
            (self.seeds, 1.3 + 0.36 * arms),
            (self.curves, 2.7 + legend),
            (self.latency, 2.7 + legend),
            (self.per_class, max(class_height, 2.0) + legend),
        ]
        folder.mkdir(exist_ok=True)
        svgs, labels = {}, [*self.labels, *self.class_labels.values()]
        for draw, height in drawings:
            # Journals and thesis offices refuse the Type 3 fonts that are matplotlib's default.
            path = folder / f"{draw.__name__}.pdf"
            with rc_context({"pdf.fonttype": 42}), plots.saved_figure(path, WIDTH, height, labels) as figure:
                figure.set_layout_engine("constrained")
                draw(figure.add_subplot())
                figure.savefig(svg := io.BytesIO(), format="svg")
            svgs[draw.__name__] = svg.getvalue()
        return svgs

    def differences(self, axes: Axes) -> None:
        margin = 100 * self.comparison.margin
        band = axes.axvspan(-margin, margin, color=FAINT, linewidth=0)
        axes.axvline(0, color=INK, linewidth=0.7)
        for arm, one in enumerate(self.arms[1:], start=1):
            for interval, shift, width in ((one.interval, 0, 2.6), (one.image_interval, 0.2, 0.9)):
                if interval:
                    axes.hlines(arm + shift, *np.multiply(interval, 100), color=colour(arm), linewidth=width)
            axes.plot(100 * one.delta, arm, "o", color=colour(arm), markersize=8, markeredgecolor="white")
        self._rows(axes, self.labels[1:], first=1)
        axes.set_xlabel("difference from the baseline (points)")
        lines = [Line2D([], [], color=INK, linewidth=width) for width in (2.6, 0.9)]
        axes.figure.legend([*lines, band], ["over seeds", "over images", "margin"], loc=ABOVE, ncols=3)

    def seeds(self, axes: Axes) -> None:
        for seed in self.arms[0].seeds:
            path = [
                (100 * o.scores[o.seeds.index(seed)], a) for a, o in enumerate(self.arms) if seed in o.seeds
            ]
            axes.plot(*zip(*path, strict=True), color=LINK, linewidth=0.7)
        for arm, one in enumerate(self.arms):
            scores = np.multiply(one.scores, 100)
            axes.plot(scores, [arm] * len(scores), "o", color=colour(arm), markeredgecolor="white")
            axes.vlines(100 * one.mean, arm - 0.26, arm + 0.26, color=INK, linewidth=1.4, zorder=3)
        self._rows(axes, self.labels)
        axes.set_xlabel(self.score)
        run = Line2D([], [], color=INK, linestyle="", marker="o", markersize=5)
        mean = Line2D([], [], color=INK, linestyle="", marker="|", markersize=11)
        link = Line2D([], [], color=LINK)
        axes.figure.legend([run, mean, link], ["a run", "the mean", "one seed"], loc=ABOVE, ncols=3)

    def curves(self, axes: Axes) -> None:
        metric = "map50" if self.comparison.judged_by == "map50" else "map"  # the two that training records
        for arm, group in enumerate(self.groups):
            epochs, scores = group.curves(f"{self.comparison.metric}_{metric}")
            scores = 100 * scores
            ink, marker = colour(arm), "." * (len(epochs) < 12)
            axes.fill_between(epochs, scores.min(0), scores.max(0), color=ink, alpha=0.16, linewidth=0)
            axes.plot(epochs, scores.mean(0), color=ink, linewidth=1.3, marker=marker)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.set(xlabel="epoch", ylabel=f"validation {METRIC_NAMES[metric]} (points)")
        axes.grid(axis="y")
        self._name_arms(axes)

    def latency(self, axes: Axes) -> None:
        for arm, one in enumerate(self.arms):
            ink = colour(arm)
            axes.vlines(one.latency_ms, 100 * min(one.scores), 100 * max(one.scores), color=ink)
            axes.plot(one.latency_ms, 100 * one.mean, "o", color=ink, markersize=8, markeredgecolor="white")
        # A tight axis would make a gulf of the clock's own noise.
        times = [one.latency_ms for one in self.arms]
        axes.set_xlim(0.9 * min(times), 1.1 * max(times))
        axes.set(xlabel="latency for one image (ms)", ylabel=self.score)
        axes.grid()
        self._name_arms(axes)

    def per_class(self, axes: Axes) -> None:
        baseline, variants = self.arms[0], len(self.arms) - 1
        axes.axvline(0, color=INK, linewidth=0.7)
        for arm, one in enumerate(self.arms[1:], start=1):
            for row, name in enumerate(self.classes):
                count = len(one.seeds) if one.paired else None
                found = Design(0, paired=one.paired).judge(
                    baseline.per_class[name][:count], one.per_class[name]
                )
                y = row + 0.7 * ((arm - 0.5) / variants - 0.5)
                if found.interval:
                    axes.hlines(y, *np.multiply(found.interval, 100), color=colour(arm), linewidth=1.1)
                axes.plot(100 * found.delta, y, "o", color=colour(arm), markersize=4.5)
        self._rows(axes, [self.class_labels[name] for name in self.classes])
        axes.set_xlabel("difference in AP50-95 (points)")
        self._name_arms(axes, first=1)

    def _most_changed_classes(self) -> list[str]:
        means = {name: [np.mean(one.per_class[name]) for one in self.arms] for name in self.arms[0].per_class}
        chosen = sorted(means, key=lambda name: -np.ptp(means[name]))[:MOST_CLASSES]
        return [name for name in means if name in chosen]

    @staticmethod
    def _rows(axes: Axes, labels: Sequence[str], first: int = 0) -> None:
        axes.set_yticks(range(first, first + len(labels)), labels, color=INK)
        axes.set_ylim(first + len(labels) - 0.5, first - 0.5)
        axes.spines["left"].set_visible(False)
        axes.grid(axis="x")

    def _name_arms(self, axes: Axes, first: int = 0) -> None:
        dots = [Line2D([], [], color=colour(arm), linestyle="", marker="o") for arm in range(len(self.arms))]
        axes.figure.legend(dots[first:], self.labels[first:], loc=ABOVE, ncols=2)
