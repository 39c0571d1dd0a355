"""Draws score against time for every race that race.py has left in the scratch folder.

python benchmarks/plot_races.py FILE.png
"""

import json
import sys

from common import SCRATCH
from matplotlib.axes import Axes
from matplotlib.figure import Figure

OURS, PEERS = "#1565c0", {"default": "#555555", "tuned": "#c77700"}


def draw(axes: Axes, race: dict) -> None:
    points = race["ours"]
    minutes, scores = [point["seconds"] / 60 for point in points], [point["score"] for point in points]
    axes.plot(minutes, scores, "o-", color=OURS, label="shuffledet: whole runs, by their epochs")
    for point, place in zip(points, zip(minutes, scores, strict=True), strict=True):
        axes.plot([place[0]] * len(point["scores"]), point["scores"], "_", color=OURS, alpha=0.6)
        axes.annotate(point["epochs"], place, xytext=(7, -9), textcoords="offset points", color=OURS)
    for recipe, result in race["peers"].items():
        label = f"Ultralytics, {recipe}" + " (time projected)" * result["projected"]
        axes.plot(result["seconds"] / 60, result["score"], "s", color=PEERS[recipe], label=label, ms=8)
        axes.hlines(result["score"], 0, result["seconds"] / 60, PEERS[recipe], "dotted", linewidth=1)
    axes.margins(x=0.06, y=0.15)
    axes.set(title=race["title"], xlabel="minutes", xlim=0)
    axes.spines[["top", "right"]].set_visible(False)


def main() -> None:
    races = [json.loads(file.read_text()) for file in sorted(SCRATCH.glob("race-*.json"))]
    figure = Figure(figsize=(max(3.6 * len(races), 10), 3.6), layout="constrained")
    (panels,) = figure.subplots(1, len(races), squeeze=False)
    for axes, race in zip(panels, races, strict=True):
        draw(axes, race)
    panels[0].set_ylabel("mAP50-95")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(sys.argv[1], dpi=120)


if __name__ == "__main__":
    main()
