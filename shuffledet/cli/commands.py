"""The commands. Each passes its flags to the Python function of the same name, and shows the result."""

import shutil
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import shuffledet
from shuffledet.cli import STARTED, study, tables, terminal
from shuffledet.cli import options as o
from shuffledet.cli.launch import under_torchrun
from shuffledet.cli.pairs import Group, PairsCommand
from shuffledet.cli.terminal import duration, finish, progress_bar, say
from shuffledet.errors import counted
from shuffledet.runs import output_folder

app = typer.Typer(
    cls=Group,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_command = app.command(cls=o.Command)
_pairs_command = app.command(cls=PairsCommand, epilog="Ultralytics' key=value words work too.")


def _print_version(asked: bool) -> None:
    if asked:
        print(f"shuffledet {shuffledet.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Train YOLOv8 and YOLO11 fast, and find out whether an attention module really helps."""


@_pairs_command
def train(
    cfg: o.Cfg = None,
    model: o.Model = None,
    data: o.Data = None,
    weights: o.Weights = None,
    teacher: o.Teacher = None,
    unlabelled: o.Unlabelled = None,
    out: o.Out = None,
    resume: Annotated[str | None, Option(metavar="DIR", help="Continue the run in this folder.")] = None,
    attention: o.Attention = None,
    backbone: o.Backbone = None,
    plugin: o.Plugin = None,
    scale: o.Scale = None,
    nc: o.Nc = None,
    classes: o.Classes = None,
    imgsz: o.Imgsz = None,
    batch: o.Batch = None,
    epochs: o.Epochs = None,
    time: Annotated[
        str | None, Option(metavar="10m", help="End after this long, in place of --epochs.")
    ] = None,
    lr: o.Lr = None,
    seed: o.Seed = None,
    freeze: o.Freeze = None,
    encoder: o.Encoder = None,
    wordings: Annotated[
        str | None, Option(metavar="FILE", help="For YOLOE, other wordings of each class.")
    ] = None,
    device: o.Device = None,
    precision: o.Precision = None,
    tensorboard: Annotated[bool | None, Option(help="Write each epoch for TensorBoard too.")] = None,
    pairs: o.Set = None,
    as_json: o.Json = False,
) -> None:
    """Train, validate, and write a run folder."""
    flags = o.with_settings(pairs, o.given(locals()))
    under_torchrun(flags, cfg)
    with progress_bar() as show:

        def on_progress(now: Any) -> None:
            if now.row:
                say(tables.epoch_line(now.row, now.epochs, now.seconds_left))
            remark = f"{tables.losses_text(now.losses)}  {duration(now.seconds_left)} left"
            show(f"epoch {now.epoch}/{now.epochs}", now.done, remark)

        result = shuffledet.train(**flags, on_progress=on_progress, started=STARTED)
    finish(result, as_json, tables.show_run)


@_pairs_command
def val(
    weights: Annotated[str | None, Argument(help="A .safetensors, .pt or exported file.")] = None,
    data: o.Data = None,
    predictions: Annotated[
        str | None, Option(metavar="FILE", help="Score this COCO results file instead.")
    ] = None,
    split: Annotated[str | None, Option(help="train, val, test or all.  [default: val]")] = None,
    classes: o.Classes = None,
    save_json: Annotated[
        str | None, Option(metavar="FILE", help="Save the detections as COCO results.")
    ] = None,
    out: Annotated[str | None, Option(metavar="DIR", help="Write a report of the errors here.")] = None,
    conf: Annotated[
        float | None, Option(help="Give precision and recall here.  [default: the best F1's]")
    ] = None,
    imgsz: o.Imgsz = None,
    tile: o.Tile = None,
    batch: o.Batch = None,
    max_det: o.MaxDet = None,
    device: o.Device = None,
    precision: o.Precision = None,
    prompt: o.Prompt = None,
    encoder: o.Encoder = None,
    plugin: o.Plugin = None,
    as_json: o.Json = False,
) -> None:
    """COCO's metrics, for weights or a results file."""
    flags = o.given(locals())
    with progress_bar() as show:
        result = shuffledet.val(
            **flags, on_image=lambda done, total: show("val", done / total, f"{done}/{total}")
        )
    finish(result, as_json, tables.show_scores)


@_pairs_command
def predict(
    weights: o.WeightsArgument,
    source: Annotated[
        list[str], Argument(help="Images, folders, patterns, videos, a camera's number or a URL.")
    ],
    out: o.Out = None,
    conf: Annotated[float | None, Option(help="The lowest score kept.  [default: 0.25]")] = None,
    iou: Annotated[float | None, Option(help="Boxes that overlap more are merged.  [default: 0.7]")] = None,
    classes: Annotated[
        list[str] | None, Option(metavar="A,B", help="Keep these names or indices only.")
    ] = None,
    pictures: Annotated[bool, Option(help="Draw the detections.")] = True,
    tile: o.Tile = None,
    stride: Annotated[int | None, Option(metavar="N", help="Take every Nth frame of a video.")] = None,
    imgsz: o.Imgsz = None,
    max_det: Annotated[int | None, Option(help="The most detections in an image.  [default: all]")] = None,
    device: o.Device = None,
    graph: o.Graph = None,
    precision: o.Precision = None,
    prompt: o.Prompt = None,
    encoder: o.Encoder = None,
    plugin: o.Plugin = None,
    as_json: o.Json = False,
) -> None:
    """Find objects in images or video."""
    flags = o.given(locals())
    from shuffledet.infer.sources import UnreadFiles

    counts, images, unread = Counter[str](), 0, None
    with output_folder(flags.pop("out", None), "predict") as folder, progress_bar() as show:
        try:
            with closing(shuffledet.stream(**flags, out=folder)) as predictions:
                for images, prediction in enumerate(predictions, start=1):
                    counts.update(found.name for found in prediction.detections)
                    show("predict", None, f"{images:,} images")
        except UnreadFiles as error:
            unread = error
            if not images and not out:  # the folder is new, and holds no result
                for file in filter(Path.is_file, folder.iterdir()):
                    file.unlink()
    if images:
        found = ", ".join(f"{count:,} {name}" for name, count in counts.most_common()) or "nothing"
        say(f"found {found} in {counted(images, 'image')}; the results are in {folder}")
    if images and as_json:
        with (folder / "predictions.json").open() as results:
            shutil.copyfileobj(results, sys.stdout)
    if unread:
        raise unread


@_pairs_command
def export(
    weights: o.WeightsArgument,
    format: Annotated[str, Option(help="onnx, or openvino for the fastest file on a CPU.")] = "onnx",
    out: Annotated[str | None, Option(metavar="FILE", help="[default: beside the weights]")] = None,
    fixed: Annotated[bool, Option("--fixed", help="Take one square image, not any batch and size.")] = False,
    int8: Annotated[bool, Option("--int8", help="Quantise the convolutions, calibrated on --data.")] = False,
    data: Annotated[
        str | None, Option(help="A dataset, on which the file is scored against the weights.")
    ] = None,
    nms: Annotated[bool, Option("--nms", help="Give finished detections, not every cell.")] = False,
    conf: Annotated[float | None, Option(help="With --nms, the lowest score kept.  [default: 0.25]")] = None,
    iou: Annotated[float | None, Option(help="With --nms, the most overlap kept.  [default: 0.7]")] = None,
    imgsz: o.Imgsz = None,
    prompt: o.Prompt = None,
    encoder: o.Encoder = None,
    plugin: o.Plugin = None,
    as_json: o.Json = False,
) -> None:
    """Write an ONNX or OpenVINO file, checked against the original."""
    finish(shuffledet.export(**o.given(locals())), as_json, tables.show_export)


@_command
def summary(
    model: o.ModelArgument,
    attention: o.Attention = None,
    backbone: o.Backbone = None,
    plugin: o.Plugin = None,
    scale: o.Scale = None,
    nc: o.Nc = None,
    imgsz: o.Imgsz = None,
    diagram: Annotated[str | None, Option(metavar="FILE.svg", help="Draw the network too.")] = None,
    as_json: o.Json = False,
) -> None:
    """The layers, with shapes, parameters and FLOPs."""
    finish(shuffledet.summary(**o.given(locals())), as_json, tables.show_summary)


@_command
def bench(
    models: Annotated[
        list[str] | None, Argument(help="[default: yolo11n, without and with ShuffleAttention]")
    ] = None,
    mode: Annotated[str, Option(help="infer, train or data.")] = "infer",
    layers: Annotated[bool, Option("--layers", help="Time each layer too.")] = False,
    runs: Annotated[int | None, Option(help="Timed calls of each model.  [default: 2 s, or 10]")] = None,
    warmup: Annotated[int, Option(help="Untimed calls before them.")] = 3,
    attention: o.Attentions = None,
    backbone: o.Backbone = None,
    plugin: o.Plugin = None,
    scale: o.Scale = None,
    nc: o.Nc = None,
    imgsz: o.Imgsz = None,
    batch: o.Batch = None,
    data: o.Data = None,
    device: o.Device = None,
    graph: o.Graph = None,
    precision: o.Precision = None,
    as_json: o.Json = False,
) -> None:
    """Latency, throughput and memory, side by side."""
    flags = o.given(locals())
    finish(shuffledet.bench(*flags.pop("models", ()), **flags), as_json, tables.show_benchmark)


@_command
def check(
    data: Annotated[str, Argument(help="A dataset's YAML, folder or COCO JSON.")],
    imgsz: Annotated[int, Option(help="The size that you mean to train at.")] = 640,
    out: o.Out = None,
    as_json: o.Json = False,
) -> None:
    """What a dataset holds, and what is wrong with it."""
    from shuffledet.cli import check as view

    report = shuffledet.check(data, imgsz=imgsz, out=out)
    finish(report, as_json, lambda _: view.show(report, terminal.out))
    if report.errors:
        raise typer.Exit(2)


for command in (study.ablate, study.compare, study.explain):
    _command(command)
