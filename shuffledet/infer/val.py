"""`val`: COCO's metrics for weights, or for any tool's results file."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from shuffledet.data.dataset import load_dataset
from shuffledet.data.locating.paths import absolute
from shuffledet.data.selection import choose_groups, recall_groups, regroup
from shuffledet.data.splits.saved import read_saved_split, saved_with
from shuffledet.errors import InputError
from shuffledet.files import user_path
from shuffledet.logs import log, report_findings
from shuffledet.metrics.results import read_and_score, write_results
from shuffledet.metrics.scores import Evaluation, score
from shuffledet.settings.schema import classes_text
from shuffledet.structures import Dataset, Detections, Sample


def val(
    weights: str | Path | None = None,
    data: str | Path | None = None,
    *,
    predictions: str | Path | None = None,
    split: str = "val",
    classes: object = None,
    imgsz: int | None = None,
    batch: int = 8,
    max_det: int | None = None,
    conf: float | None = None,
    tile: int | None = None,
    save_json: str | Path | None = None,
    out: str | Path | None = None,
    device: str = "auto",
    precision: str | None = None,
    prompt: str | Sequence[str] = (),
    encoder: str | None = None,
    plugin: Sequence[str | Path] = (),
    on_image: Callable[[int, int], None] | None = None,
) -> Evaluation:
    """Score `weights`, or the COCO results file `predictions`, on a split of `data`.

    Precision and recall are taken at `conf`, if it is given. `out` is a folder for the error report.
    `classes` keeps or merges the dataset's, as for `train`; by default, as the weights were trained.
    """
    if data is None or (weights is None) == (predictions is None):
        raise InputError("val needs --data, and either WEIGHTS or --predictions FILE")
    if batch < 1:
        raise InputError(f"--batch must be 1 or more, not {batch}")
    if conf is not None and not 0 <= conf <= 1:
        raise InputError(f"--conf must be from 0 to 1, not {conf}")
    report = _reporter(out, str(weights or predictions))
    if weights is None:
        if imgsz or tile or save_json or prompt or encoder or classes is not None:
            raise InputError(
                "--imgsz, --tile, --classes, --prompt, --encoder and --save-json need WEIGHTS; "
                "a results file is scored as it is"
            )
        return report(*read_and_score(user_path(str(predictions)), data, split, max_det, conf))

    target = user_path(save_json) if save_json else None
    if target and target.exists() and not _holds_results(target):
        raise InputError(
            f"--save-json {target}: it exists and is not a results file, so it is not overwritten"
        )

    # Imported here, so that scoring a file does not wait for torch.
    from shuffledet.engines import SCORING
    from shuffledet.infer.detector import load
    from shuffledet.infer.evaluator import Evaluator, match_classes, rename_classes, scoring_filter

    detector = load(
        weights, device=device, precision=precision or SCORING, prompt=prompt, encoder=encoder, plugin=plugin
    )
    dataset = read_splits(weights, detector.names, data, [split], classes)
    samples, matched = dataset.splits[split], match_classes(detector.names, dataset.names, bool(prompt))
    if not tile:
        detector.mention_tiles(np.median([max(sample.width, sample.height) for sample in samples]), imgsz)
    keep = replace(scoring_filter(samples, max_det), classes=list(matched), iou=detector.pick_iou(None))
    detections = Evaluator(samples, detector.pick_imgsz(imgsz), batch, tile=tile).detect(
        detector, keep, on_image
    )
    detections = [rename_classes(found, matched) for found in detections]
    if target:
        write_results(target, samples, detections, dataset.category_ids)
    return report(samples, detections, score(samples, detections, dataset.names, max_det=max_det, conf=conf))


def _reporter(
    out: str | Path | None, title: str
) -> Callable[[list[Sample], list[Detections], Evaluation], Evaluation]:
    if not out:
        return lambda _, __, evaluation: evaluation
    from shuffledet.report.errors import ErrorReport, check_free

    check_free(folder := user_path(out))

    def report(samples: list[Sample], detections: list[Detections], evaluation: Evaluation) -> Evaluation:
        ErrorReport(samples, detections, evaluation).write(folder, "/".join(Path(title).parts[-2:]))
        log.info(f"the error report is {folder / 'report.html'}")
        return evaluation

    return report


def read_splits(
    weights: str | Path, names: Sequence[str], data: str | Path, splits: list[str], classes: object = None
) -> Dataset:
    """The dataset as the run of these weights, whose classes are `names`, saw it."""
    from shuffledet.weights.loading import trained_groups

    drawn = saved_with(weights)
    dataset = load_dataset(data, splits, drawn=drawn)
    report_findings(dataset.findings)
    if dataset.drawn_split and not drawn and splits != ["train"] and not read_saved_split(absolute(data)):
        log.warning(
            f"{weights} has no split.yaml beside it, so if it was trained on {data}, "
            "these may be some of its training images"
        )
    if classes is not None:
        return regroup(dataset, choose_groups(classes_text(classes), dataset.names))
    return regroup(dataset, recall_groups(trained_groups(weights, names), dataset.names))


def _holds_results(path: Path) -> bool:
    """A results file is a JSON list, and labels are a JSON object."""
    with path.open("rb") as file:
        return path.suffix.lower() == ".json" and file.read(64).lstrip()[:1] in (b"[", b"")
