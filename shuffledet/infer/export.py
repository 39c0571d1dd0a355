"""`export`: a file to deploy, checked against the weights that it came from."""

import shutil
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shuffledet.data.batches.letterbox import letterbox, load_picture, round_up, to_input, usable_imgsz
from shuffledet.engines import SCORING, Engine, format_module
from shuffledet.engines.deployed import MARK, Deployed, Options
from shuffledet.engines.pytorch import TorchEngine
from shuffledet.errors import InputError, RunError, suggest
from shuffledet.files import atomic_write, user_path
from shuffledet.hardware import pick_device
from shuffledet.infer.detector import Detector
from shuffledet.infer.evaluator import Evaluator, match_classes, rename_classes, scoring_filter
from shuffledet.infer.nms import Filter
from shuffledet.infer.val import read_splits
from shuffledet.logs import log
from shuffledet.metrics.scores import score
from shuffledet.model.plugins import load_plugins
from shuffledet.structures import Dataset, Sample
from shuffledet.weights.checkpoint import Model
from shuffledet.weights.loading import EXPORTED, load_weights, locate
from shuffledet.weights.text import prompted

TOLERANCE = 2e-3  # of the largest value in each part of the output
NUDGE, MAX_SENSITIVITY = 3e-5, 0.1
CALIBRATION_IMAGES = 100


@dataclass(frozen=True)
class Export:
    file: Path
    format: str
    imgsz: int
    error: float  # the largest difference from the original, as TOLERANCE measures it, before any int8
    fixed: bool
    scores: dict[str, dict[str, float]] | None = (
        None  # "box" and "mask" → the mAP of "source" and "file", and "loss"
    )

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"file": str(self.file)}


def export(
    weights: str | Path,
    *,
    format: str = "onnx",
    out: str | Path | None = None,
    imgsz: int | None = None,
    fixed: bool = False,
    int8: bool = False,
    nms: bool = False,
    conf: float | None = None,
    iou: float | None = None,
    data: str | Path | None = None,
    prompt: str | Sequence[str] = (),
    encoder: str | None = None,
    plugin: Sequence[str | Path] = (),
) -> Export:
    """Write the file, by default beside the weights, once it has given the same outputs as they do.

    It takes any batch, height and width, unless `fixed`: then it takes one square image of `imgsz`. With `data`,
    it is scored against the weights on the validation split, and `int8` is calibrated on the training split.
    """
    if int8 and not data:
        raise InputError("--int8 needs --data, since it is calibrated on your images")
    if not nms and (conf, iou) != (None, None):
        raise InputError("--conf and --iou are for --nms; without it, the file gives every cell")
    keep = Filter(Filter.conf if conf is None else conf, Filter.iou if iou is None else iou)
    path = _destination(weights, format, out, "-int8" * int8 + "-nms" * nms)
    engine = format_module(EXPORTED[path.suffix.lower()])
    model = prompted(load_weights(weights, load_plugins(plugin)), prompt, encoder)
    model.imgsz = usable_imgsz(model.imgsz if imgsz is None else imgsz, model.network.stride)
    dataset = read_splits(weights, model.names, data, ["val", *["train"] * int8]) if data else None
    matched = match_classes(model.names, dataset.names, bool(prompt)) if dataset else {}

    with TemporaryDirectory() as folder:
        draft = Path(folder) / path.name
        error, fixed = _write_checked(engine, model, draft, fixed)
        if int8 or nms:
            batches = (
                partial(_calibration, model, dataset.splits["train"], fixed) if int8 and dataset else None
            )
            engine.write(model, draft, Options(fixed, batches, (keep.conf, keep.iou) if nms else None))
        scores = None
        if dataset:
            engines = TorchEngine(model, pick_device("auto")), engine.open_engine(draft, "auto", SCORING)
            scores = _compare(engines, dataset, matched, keep.iou if nms else None)
        path.parent.mkdir(parents=True, exist_ok=True)
        for file in Path(folder).iterdir():
            with atomic_write(path.with_name(file.name)) as temporary:
                shutil.copyfile(file, temporary)
    return Export(path, EXPORTED[path.suffix.lower()], model.imgsz, error, fixed, scores)


def _destination(weights: str | Path, format: str, out: str | Path | None, variant: str) -> Path:
    suffix = next((suffix for suffix, name in EXPORTED.items() if name == format.lower()), None)
    if suffix is None:
        raise InputError(f"--format {format} is not implemented; {suggest(format, EXPORTED.values())}")
    beside = Path(Path(str(weights)).name if str(weights).startswith("hf://") else locate(weights))
    path = user_path(out) if out else beside.with_name(beside.stem + variant + suffix)
    if path.suffix.lower() != suffix:
        raise InputError(f"--out {path}: the name must end in {suffix}")
    is_ours = path.is_file() and MARK.encode() in path.read_bytes()
    # OpenVINO's second file is not what the user named.
    for file in [path] * (not out) + [path.with_suffix(".bin")] * (suffix == ".xml"):
        if file.exists() and not is_ours:
            raise InputError(f"{file} exists and came from another tool; give --out to choose where to write")
    return path


def _write_checked(engine: ModuleType, model: Model, path: Path, fixed: bool) -> tuple[float, bool]:
    """The file's error, and whether it had to be fixed. A plug-in may take its input's size for a constant."""
    causes: list[str] = []
    for is_fixed in dict.fromkeys([fixed, True]):
        try:
            engine.write(model, path, Options(is_fixed))
            error = _check(model, partial(engine.run, path), is_fixed)
        except (InputError, OSError):
            raise
        except Exception as failure:
            causes.append(_cause(failure))
            continue
        if causes:
            log.warning(
                f"the file takes one image of {model.imgsz} × {model.imgsz} px, because this network could not be "
                f"exported for any size: {causes[0]}"
            )
        return error, is_fixed
    raise RunError(f"{path.name} was not written: {causes[-1]}")


def _calibration(model: Model, samples: Sequence[Sample], fixed: bool) -> Iterator[Tensor]:
    for sample in samples[:: -(-len(samples) // CALIBRATION_IMAGES)]:
        picture = load_picture(sample.file, model.imgsz, model.pixels)
        sides = [round_up(side, model.network.stride) for side in picture.pixels.shape[:2]]
        yield to_input(letterbox([picture], [model.imgsz] * 2 if fixed else sides))


def _compare(
    engines: Sequence[Engine], dataset: Dataset, matched: dict[int, int], iou: float | None
) -> dict[str, dict[str, float]]:
    samples = dataset.splits["val"]
    keep = replace(scoring_filter(samples), classes=list(matched))
    if iou is not None:  # as the file's NMS has it
        keep = replace(keep, iou=iou, multi_label=False)
    evaluator, maps = Evaluator(samples, engines[0].imgsz, 8, reuse=True), []
    for engine in engines:
        found = [rename_classes(one, matched) for one in evaluator.detect(Detector(engine), keep)]
        scores = score(samples, found, dataset.names)
        maps.append(
            {kind: own.map or 0.0 for kind, own in (("box", scores.box), ("mask", scores.mask)) if own}
        )
    source, file = maps
    return {
        k: {"source": source[k], "file": file.get(k, 0), "loss": source[k] - file.get(k, 0)} for k in source
    }


def _cause(failure: Exception) -> str:
    line = str(failure).strip().partition("\n")[0].partition("[Caused by")[0] or type(failure).__name__
    return textwrap.shorten(line, 400).rstrip(".")


@torch.no_grad()
def _check(model: Model, run: Callable[[Tensor], Sequence[Any]], fixed: bool) -> float:
    """Against the unfused network, and at another shape than the one traced if the file allows it."""
    coarse = torch.rand(1 if fixed else 2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
    step = 0 if fixed else model.network.stride
    shape = (model.imgsz + step, model.imgsz + 2 * step)
    images = nn.functional.interpolate(coarse, shape, mode="bicubic").clamp(0, 1)
    original = Deployed(model.network).eval()

    def parts(outputs: Sequence[Any]) -> list[np.ndarray]:
        cells, *prototypes = map(np.asarray, outputs)
        return [*np.split(cells, [4, 4 + len(model.names)], axis=1), *prototypes]

    wanted = parts(original(images))

    def differences(outputs: Sequence[Any]) -> np.ndarray:
        pairs = zip(wanted, parts(outputs), strict=True)
        return np.array([np.abs(a - b).max() / max(np.abs(a).max(), 1) for a, b in pairs if a.size])

    errors = differences(run(images))
    if not (errors <= TOLERANCE).all():
        # Barely trained weights can magnify rounding a thousandfold. No file can be closer to those than they
        # are to themselves, on an image that differs by a hundredth of a grey level.
        sensitivity = differences(original(images * (1 + NUDGE)))
        if not (errors <= sensitivity.clip(TOLERANCE, MAX_SENSITIVITY)).all():
            raise RunError(f"it differs from the original by {errors.max():.2g}")
        log.warning(
            "these weights magnify rounding, so the file follows them only roughly; are they trained?"
        )
    return float(errors.max())
