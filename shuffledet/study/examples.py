"""The validation images on which a variant gained or lost the most."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from PIL import Image

from shuffledet.data.dataset import load_dataset
from shuffledet.data.selection import with_classes
from shuffledet.data.splits.saved import saved_with
from shuffledet.engines.pytorch import TorchEngine
from shuffledet.errors import InputError
from shuffledet.infer.detector import Detector
from shuffledet.infer.nms import Filter
from shuffledet.metrics.curves import best_confidence, image_quality
from shuffledet.report.drawing import draw, read_tile
from shuffledet.structures import Dataset, Sample
from shuffledet.study.gather import Group

SHOWN = 2  # images gained, and as many lost
SIDE = 400


@dataclass(frozen=True)
class Example:
    file: str
    before: float  # the image's F1, as a mean over the baseline's runs
    after: float
    pictures: list[Image.Image]  # the labels, the baseline's detections and the variant's


def validation_data(data: str, group: Group) -> Dataset:
    """With the one split that the runs were scored on."""
    run = group.runs[0]
    dataset = load_dataset(data, [run.scorer.split], drawn=saved_with(run.folder.path))
    if [str(sample.id) for sample in dataset.splits[run.scorer.split]] != run.matches.image_ids.tolist():
        raise InputError(f"{data}: these are not the validation images that the runs were scored on")
    return with_classes(dataset, run.settings.get("classes"))


def find_examples(groups: Sequence[Group], dataset: Dataset, device: torch.device) -> list[list[Example]]:
    """For each variant, from its largest gain down to its largest loss."""
    baseline, *variants = (_ArmByImage(group, device) for group in groups)
    found = []
    for variant in variants:
        gain = variant.quality - baseline.quality
        order = np.argsort(-gain, kind="stable")
        chosen = [*order[gain[order] > 0][:SHOWN], *order[gain[order] < 0][-SHOWN:]]
        examples = []
        for index in chosen:
            sample = dataset.splits[variant.runs[0].scorer.split][index]
            image = read_tile(sample.file, SIDE)
            pictures = [draw(image, sample.boxes * image.width / sample.width, sample.classes, dataset.names)]
            pictures += [arm.show(index, sample, image) for arm in (baseline, variant)]
            before, after = baseline.quality[index], variant.quality[index]
            examples.append(Example(sample.file.name, before, after, pictures))
        found.append(examples)
    return found


class _ArmByImage:
    """An arm's quality on each image, and the detections of whichever run is most typical there."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self.runs = group.runs
        qualities = np.array([image_quality(run.matches) for run in group.runs])
        self.quality = qualities.mean(axis=0)
        self.typical = np.abs(qualities - self.quality).argmin(axis=0)
        self.detector = cache(lambda run: Detector(TorchEngine(run.model(), device)))

    def show(self, index: int, sample: Sample, image: Image.Image) -> Image.Image:
        run = self.runs[self.typical[index]]
        # A detection that scores exactly the threshold counts in the F1, so it must be drawn.
        confidence = 0.999 * (best_confidence(run.matches) or Filter.conf)
        found = self.detector(run).predict(sample.file, conf=confidence)
        masks = [one.segmentation for one in found.detections]
        boxes = found.boxes * image.width / sample.width
        return draw(image, boxes, found.classes, self.detector(run).names, masks=masks)
