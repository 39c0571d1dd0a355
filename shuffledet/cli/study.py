"""The commands that ask whether a module helps: `ablate`, `compare` and `explain`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import shuffledet
from shuffledet.cli import STARTED
from shuffledet.cli import options as o
from shuffledet.cli.launch import under_torchrun
from shuffledet.cli.terminal import duration, finish, plain, progress_bar, say, table
from shuffledet.cli.terminal import out as console

if TYPE_CHECKING:
    from shuffledet.infer.explain import Explanation
    from shuffledet.study.ablate import StudyProgress
    from shuffledet.study.analysis import Comparison, Comparisons

STYLES: dict[str | None, str] = {"better": "green", "worse": "red"}
WHOLE_TABLE = 132  # columns
NEED_ROOM = ("P", "R", "APs", "Size (MB)", "Interval", "Step's interval", "Step's verdict")

Margin = Annotated[
    float | None, Option(help="A difference in mAP under this does not matter.  [default: 0.005]")
]
Metric = Annotated[
    str | None,
    Option(help="What the verdict goes by: map, map50, map_small, precision or recall.  [default: map]"),
]
Split = Annotated[str | None, Option(help="The images that are scored: val or test.  [default: val]")]
Steps = Annotated[
    list[str] | None,
    Option(metavar="MODEL|KEY=VALUE,...", help="A change that adds to the steps before it. Repeatable."),
]
Variants = Annotated[
    list[str] | None,
    Option(metavar="MODEL|KEY=VALUE,...", help="A variant with another model or settings. Repeatable."),
]


def ablate(
    cfg: o.Cfg = None,
    model: o.Model = None,
    data: Annotated[
        list[str] | None, Option(help="A dataset's YAML, folder or COCO JSON. Repeatable.")
    ] = None,
    weights: o.Weights = None,
    teacher: o.Teacher = None,
    unlabelled: o.Unlabelled = None,
    out: o.Out = None,
    resume: Annotated[str | None, Option(metavar="DIR", help="Continue or extend this study.")] = None,
    attention: o.Attentions = None,
    backbone: o.Backbone = None,
    variant: Variants = None,
    step: Steps = None,
    seeds: Annotated[
        str | None,
        Option(
            metavar="N|auto", help="Runs of each variant; auto adds them until it is decided.  [default: 5]"
        ),
    ] = None,
    max_seeds: Annotated[int | None, Option(help="The most that auto may take.  [default: 30]")] = None,
    time: Annotated[str | None, Option(metavar="90m", help="End the whole study by then.")] = None,
    jobs: Annotated[
        int | None, Option(help="Runs side by side.  [default: from the cores and the memory]")
    ] = None,
    reuse: Annotated[str | None, Option(metavar="DIR", help="Take the baseline's runs from there.")] = None,
    margin: Margin = None,
    metric: Metric = None,
    split: Split = None,
    plugin: o.Plugin = None,
    scale: o.Scale = None,
    nc: o.Nc = None,
    classes: o.Classes = None,
    imgsz: o.Imgsz = None,
    batch: o.Batch = None,
    epochs: o.Epochs = None,
    lr: o.Lr = None,
    seed: Annotated[int | None, Option(help="The first seed.  [default: 0]")] = None,
    freeze: o.Freeze = None,
    device: o.Device = None,
    precision: o.Precision = None,
    pairs: o.Set = None,
    as_json: o.Json = False,
) -> None:
    """Train a baseline and variants over several seeds, and say which really help."""
    flags = o.with_settings(pairs, o.given(locals()))
    if seeds and seeds.isdecimal():
        flags["seeds"] = int(seeds)
    under_torchrun(flags, cfg)
    estimated = False
    with progress_bar() as show:

        def on_progress(now: StudyProgress) -> None:
            nonlocal estimated
            label = f"run {now.number}/{now.runs}: {now.name}, seed {now.seed}"
            left = duration(now.seconds_left)
            if now.run.row and now.run.done and not estimated:
                estimated = True
                about = "at most" if seeds == "auto" else "about"
                say(f"this will take {about} {left}; Ctrl-C stops it, and it can be continued")
            if now.run.row and now.run.epoch == now.run.epochs:
                say(f"{label}, in {duration(now.run.row['seconds'])}  ({left} left)")
            show(label, now.done, f"{left} left")

        result = shuffledet.ablate(**flags, on_progress=on_progress, started=STARTED)
    if result:
        finish(result, as_json, show_comparison)


def compare(
    folders: Annotated[list[str], Argument(help="Runs, studies, or folders of them. The baseline first.")],
    out: Annotated[str | None, Option(metavar="DIR", help="[default: the study's, or a new folder]")] = None,
    margin: Margin = None,
    metric: Metric = None,
    split: Split = None,
    data: Annotated[str | None, Option(help="Where the dataset is, if it has moved.")] = None,
    plugin: o.Plugin = None,
    device: o.Device = None,
    as_json: o.Json = False,
) -> None:
    """The same report as ablate's, from finished runs."""
    flags = o.given(locals())
    finish(shuffledet.compare(flags.pop("folders"), **flags), as_json, show_comparison)


def explain(
    weights: Annotated[list[str], Argument(help="The models to set side by side, the baseline first.")],
    source: Annotated[list[str], Option(help="An image, a folder or a pattern. Repeatable.")],
    out: o.Out = None,
    site: Annotated[
        str | None,
        Option(metavar="SITES", help="Where to look: p5, backbone.p4, 9.  [default: the head's inputs]"),
    ] = None,
    classes: Annotated[list[str] | None, Option(metavar="A,B", help="Explain these classes only.")] = None,
    conf: Annotated[float | None, Option(help="The lowest score explained.  [default: 0.25]")] = None,
    imgsz: o.Imgsz = None,
    device: o.Device = None,
    plugin: o.Plugin = None,
    as_json: o.Json = False,
) -> None:
    """Heatmaps of what each model's detections rest on, side by side."""
    flags = o.given(locals())
    from shuffledet.infer.sources import UnreadFiles

    def show(result: Explanation) -> None:
        say(f"the heatmaps are in {result.out}")

    try:
        finish(shuffledet.explain(flags.pop("weights"), **flags), as_json, show)
    except UnreadFiles as error:
        if error.results:
            finish(error.results, as_json, show)
        raise


def show_comparison(result: Comparison | Comparisons) -> None:
    from shuffledet.study import tables, wording

    parts: list[Comparison] = getattr(result, "datasets", None) or [result]
    for content in (tables.scores_table(*parts), tables.verdict_table(*parts)):
        # The names say what the ticks do, and the intervals are spelled out below.
        left_out = NEED_ROOM if console.width < WHOLE_TABLE else ()
        columns = [
            n for n, heading in enumerate(content.headings) if n > content.ticks and heading not in left_out
        ]
        for (title, rows), part in zip(content.sections, parts, strict=True):
            grid = table(content.headings[:1], [content.headings[n] for n in columns], title)
            for row, one in zip(rows, part.variants, strict=True):
                grid.add_row(plain(one.name), *(row[n] for n in columns), style=STYLES.get(one.verdict))
            console.print(grid)
        console.print(plain(content.caption), style="dim")
    for part in parts:
        where = f" on {part.dataset}" * (len(parts) > 1)
        for one in part.variants[1:]:
            style = f"bold {STYLES.get(one.verdict, '')}"
            console.print(plain(f"\n{one.name}{where}: {wording.verdict(one)}"), style=style)
            sentences = wording.finding(one, part), wording.step_finding(one), wording.single_pair(one, part)
            console.print(plain(" ".join(filter(None, sentences))))
        for note in part.notes:
            console.print(plain(f"\nnote{where}: {note}"), style="yellow")
    console.print()
    for part in parts:
        console.print(plain(f"{part.dataset}: " * (len(parts) > 1) + wording.headline(part)), style="bold")
    console.print(plain(f"report: {result.report}"), soft_wrap=True)
