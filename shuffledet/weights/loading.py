"""Turns whatever a user gives as MODEL or WEIGHTS into a model."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from shuffledet.errors import InputError
from shuffledet.files import user_path
from shuffledet.logs import log
from shuffledet.model.graft import graft
from shuffledet.model.network import Network
from shuffledet.model.own import with_head
from shuffledet.model.registry import BLOCKS, Blocks
from shuffledet.model.spec import BUILTIN_MODELS, MAX_CLASSES, ModelSpec, read_spec
from shuffledet.settings.paths import code_of
from shuffledet.structures import Groups
from shuffledet.weights.checkpoint import Model, read_checkpoint, read_groups
from shuffledet.weights.importer import import_checkpoint
from shuffledet.weights.pretrained import backbone_name
from shuffledet.weights.transfer import Transfer

EXPORTED = {
    ".onnx": "onnx",
    ".xml": "openvino",
}  # a file's suffix → its format, which is a module of `engines`


def exported_format(file: str | Path) -> str | None:
    return EXPORTED.get(Path(file).suffix.lower())


def is_weights(model: str | Path) -> bool:
    name, path = str(model), user_path(model)
    if code_of(name):
        return False
    is_run = name not in BUILTIN_MODELS and (path / "best.safetensors").is_file()
    is_file = _is_pickle(path) or path.suffix.lower() in (".safetensors", *EXPORTED)
    return is_run or is_file or name.startswith("hf://")


def locate(weights: str | Path) -> Path:
    """The file on this machine, fetched first if it is named as hf://OWNER/REPO/FILE."""
    if str(weights).startswith("hf://"):
        return _fetch(str(weights))
    path = user_path(weights)
    if path.is_dir() and (path / "best.safetensors").is_file():
        return path / "best.safetensors"
    if (last := path / "last.safetensors").is_file():
        raise InputError(f"{weights}: this run has no best weights yet; resume it, or name {last}")
    if not path.is_file():
        raise InputError(f"{weights}: no such weights file{_where_to_get(path)}")
    return path


def _where_to_get(path: Path) -> str:
    """Ultralytics downloads its official weights unasked, so its users expect the bare name to do."""
    name = PureWindowsPath(path).name.lower()  # either slash, as the path may come from another machine
    official = re.fullmatch(r"yolo(11|v8)[nsmlx](-seg)?\.pt", name)
    if not official:
        return " (nothing is downloaded unless it is named as hf://...)"
    source = f"give hf://Ultralytics/YOLO{official[1]}/{name} in its place"
    if official.groups() == ("v8", "-seg"):  # these are not known to be on the hub
        source = "fetch it from https://github.com/ultralytics/assets/releases"
    return (
        f", and nothing is downloaded unless you name it. For Ultralytics' own (AGPL-3.0), {source}. "
        f"To train from scratch, give --model {name.removesuffix('.pt')}"
    )


def _fetch(address: str) -> Path:
    parts = address.removeprefix("hf://").split("/", 2)
    if len(parts) < 3 or not all(parts):
        raise InputError(f"{address}: expected hf://OWNER/REPO/FILE")
    from huggingface_hub import hf_hub_download

    log.info(f"fetching {address}")
    try:
        return Path(hf_hub_download("/".join(parts[:2]), parts[2]))
    except Exception as error:  # the hub's client has many kinds, from several libraries
        raise InputError(f"{address}: could not be fetched: {str(error).strip().splitlines()[0]}") from error


def load_weights(weights: str | Path, blocks: Blocks = BLOCKS) -> Model:
    path = locate(weights)
    if exported_format(path):
        raise InputError(f"{weights}: an exported file serves val, predict and bench; give its own weights")
    return import_checkpoint(path, blocks) if _is_pickle(path) else read_checkpoint(path, blocks)[0]


def _is_pickle(file: str | Path) -> bool:
    return Path(file).suffix.lower() in (".pt", ".pth")


def trained_groups(weights: str | Path, names: Sequence[str]) -> Groups:
    """What these weights' classes stand for, if --classes chose them. An exported file goes by its run's weights."""
    if _is_pickle(weights):
        return {}
    path = locate(weights)
    groups = read_groups(path.with_name("best.safetensors") if exported_format(path) else path) or {}
    return groups if list(groups) == list(names) else {}


def vary(
    spec: ModelSpec, nc: int | None, attention: str | None, backbone: str | None, blocks: Blocks
) -> ModelSpec:
    if nc is not None and not 1 <= nc <= MAX_CLASSES:
        raise InputError(f"--nc must be from 1 to {MAX_CLASSES:,}, not {nc}")
    if backbone and code_of(spec.rows[0].block):
        raise InputError(f"--backbone cannot change {spec.name}, which your own code builds")
    spec = graft(spec, backbone_name(backbone), blocks) if backbone else spec
    spec = replace(spec, classes=nc or spec.classes, attention=attention or spec.attention)
    return with_head(spec, blocks) if len(spec.rows) == 1 else spec


def check_scale(source: Model, scale: str | None) -> None:
    if scale and scale != source.network.spec.scale:
        raise InputError(
            f"--scale {scale} was given, but the weights fix the scale: {source.network.spec.scale}"
        )


def open_model(
    model: str | Path,
    scale: str | None = None,
    nc: int | None = None,
    attention: str | None = None,
    backbone: str | None = None,
    blocks: Blocks = BLOCKS,
) -> Model:
    """A built-in name, a model file or weights, with the flags that change a network applied."""
    source = load_weights(model, blocks) if is_weights(model) else None
    if source:
        check_scale(source, scale)
    spec = vary(source.network.spec if source else read_spec(model, scale), nc, attention, backbone, blocks)
    if source and spec == source.network.spec:
        return source
    target = Model(Network(spec, blocks=blocks), [str(index) for index in range(spec.classes)])
    if source:
        target.names = source.names if spec.classes == len(source.names) else target.names
        target.imgsz, target.pixels = source.imgsz, source.pixels
        log.info(f"{model}: {Transfer(source, target)}")
    return target
