"""What Ultralytics' keys mean to each command. A key that is in neither these rules nor the vocabulary is ours."""

import re
from collections.abc import Callable
from pathlib import Path, PureWindowsPath

from shuffledet.errors import InputError
from shuffledet.files import user_path
from shuffledet.settings import vocabulary
from shuffledet.settings.schema import classes_text
from shuffledet.settings.ultralytics.translation import (
    Translation,
    output_folder,
    translate_common,
    translate_folder,
)


def train(t: Translation) -> None:
    _start(t)
    translate_common(t, "train")
    translate_folder(t, "train")
    _classes(t)
    _optimizer(t)
    _length(t)
    t.rename(vocabulary.RENAMED)
    if t.number("scale") is not None:  # ours is the model's size, which is a letter
        t.rename({"scale": "zoom"})
    if isinstance(rows := t.left.get("freeze"), list):
        if rows != list(range(len(rows))):
            raise InputError(f"freeze={rows}: only the first rows can be frozen; give their number")
        t.give("freeze", freeze=len(rows))
    if t.left.get("cache") in ("ram", "disk"):
        t.give("cache", cache=t.left["cache"] == "ram")
    if isinstance(t.left.get("compile"), str):
        t.give("compile", compile=True)
    amp = t.left.get("amp")
    t.give("amp", precision=amp if isinstance(amp, str) else "auto" if amp else "fp32")
    _done_anyway(t, "save", "plots", "verbose", "val")


def _start(t: Translation) -> None:
    """The weights that a run begins from, or the run that it continues."""
    model, resume, pretrained = (t.left.get(key) for key in ("model", "resume", "pretrained"))
    if resume is True or PureWindowsPath(str(resume)).suffix in (".pt", ".safetensors"):
        t.give("resume", "model", resume=_run_of(model if resume is True else resume))
    elif resume is False:
        t.give("resume")
    elif t.left.get("task") == "segment" and not {*t.left, *t.flags} & {"model", "weights", "cfg", "resume"}:
        t.give("task", model="yolo11n-seg")
    has_weights = str(model).lower().endswith((".pt", ".safetensors"))
    if isinstance(pretrained, str):
        t.rename({"pretrained": "weights"})
    elif pretrained == has_weights:
        t.give("pretrained")
    else:
        t.drop("pretrained", why="the model decides: yolo11n.pt is trained, and yolo11n starts from scratch")


def _run_of(checkpoint: object) -> str:
    if checkpoint is None:
        raise InputError("resume needs the run to continue, as in --resume runs/train")
    if (path := user_path(str(checkpoint))).suffix == ".pt":
        raise InputError(
            f"a run of Ultralytics' cannot be resumed; to train its weights on, give --weights {path}"
        )
    return str(path.parent if path.suffix == ".safetensors" else path)


def _classes(t: Translation) -> None:
    kept = classes_text(t.left.get("classes"))
    if t.left.get("single_cls") is True:
        t.give("single_cls", "classes", classes=f"item={kept.replace(',', '+') or '*'}")
    t.give("classes", classes=kept)


def _optimizer(t: Translation) -> None:
    """A rate that suits one optimizer ruins another, so each goes only with the one that it was chosen for."""
    theirs = str(t.left.get("optimizer", "")).lower()
    used = t.flags.get("optimizer") or (theirs if theirs in ("adamw", "muon") else None)
    if theirs in ("adamw", "muon"):
        t.give("optimizer", optimizer=theirs)
    elif theirs == "auto":
        t.give("optimizer")
    t.drop("optimizer", why="the optimizers here are muon, which is the default, and adamw")
    if used and theirs in (used, ""):
        t.rename({"lr0": "lr"})
    else:
        why = "Muon's values differ, so these need optimizer=AdamW; to set ours, give --lr or --set"
        t.drop("lr0", "momentum", "weight_decay", why=why)


def _length(t: Translation) -> None:
    """Their phases are numbers of epochs, and ours are shares of the run."""
    epochs = t.flags.get("epochs") or t.theirs.get("epochs")
    if hours := t.number("time"):
        t.give("time", "epochs", time=f"{hours * 60:.6g}m")
    for key, name in (("warmup_epochs", "warmup"), ("close_mosaic", "close_mosaic")):
        count = t.number(key)
        if count is None or (key == name and count < 1):
            continue
        if not count:
            t.give(key, **{name: 0})
        elif type(epochs) is int and epochs > 0:
            t.give(key, **{name: min(round(count / epochs, 4), 1)})
        else:
            t.drop(key, why="phases are shares of the run here, so a number of epochs needs epochs=N too")


def _done_anyway(t: Translation, *switches: str) -> None:
    for key in switches:
        if t.left.get(key) is True or key == "verbose":
            t.give(key)
        t.drop(key, why=vocabulary.ADVICE.get(key, ""))


def _inference(t: Translation, command: str) -> None:
    translate_common(t, command)
    t.rename({"model": "weights"})
    if t.left.get("half") is True:
        on_gpu = re.match(
            r"\d|cuda|mps", str(t.ours.get("device", t.theirs.get("device", t.flags.get("device"))))
        )
        if on_gpu and command != "export":
            t.give("half", precision="fp16")
        t.drop(
            "half", why="files are in fp32, or with --int8" if command == "export" else "it needs device=0"
        )


def val(t: Translation) -> None:
    _inference(t, "val")
    _classes(t)
    folder = t.theirs.get("out") or t.flags.get("out")
    if t.left.get("plots") is True and not (folder or t.left.keys() & {"project", "name"}):
        t.give("plots", out=str(output_folder(t, "val")))  # they are part of the error report
    t.give("plots")
    if t.left.get("save_json") is True:
        t.give("save_json", save_json=str(Path(folder or output_folder(t, "val")) / "predictions.json"))
    elif t.left.get("save_json") is False:
        t.give("save_json")
    translate_folder(t, "val")
    if (t.number("conf") or 1) <= 0.001:
        t.give("conf")
    elif "conf" in t.left:
        t.ours["conf"] = t.left["conf"]
        t.pass_over("conf", heading="for precision and recall only, since mAP counts every score")
    _done_anyway(t, "verbose")


def predict(t: Translation) -> None:
    _inference(t, "predict")
    translate_folder(t, "predict")
    t.rename({"vid_stride": "stride", "save": "pictures"})
    t.give("classes", classes=classes_text(t.left.get("classes")))
    _done_anyway(t, "save_txt", "stream", "retina_masks", "verbose")


def export(t: Translation) -> None:
    _inference(t, "export")
    t.give("dynamic", fixed=not t.left.get("dynamic"))


RULES: dict[str, Callable[[Translation], None]] = {
    rule.__name__: rule for rule in (train, val, predict, export)
}
