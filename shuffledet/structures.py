"""Plain records that pass between the layers. Boxes are x1, y1, x2, y2 in the upright image's pixels."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict

import numpy as np


class Rle(TypedDict):
    """A mask in COCO's compressed run-length form."""

    size: list[int]  # height, width
    counts: str


# One object's mask: the (points, 2) polygons of its parts, or its run lengths.
Outline = list[np.ndarray] | Rle
# Each class that is learnt → the dataset's own classes that it stands for.
Groups = dict[str, list[str]]


@dataclass(slots=True)
class Sample:
    """One image and its N labelled objects."""

    file: Path
    id: int | str
    width: int
    height: int
    boxes: np.ndarray  # (N, 4) float64
    classes: np.ndarray  # (N,) indices into the dataset's names
    areas: np.ndarray  # (N,) what COCO's small, medium and large go by
    ignored: np.ndarray  # (N,) crowds and "difficult" objects: neither trained on nor scored
    crowd: np.ndarray  # (N,) the ignored objects that may absorb any number of detections
    outlines: list[Outline | None] | None = None  # None where there is only a box
    region_rows: int = 0  # this many last rows are no objects, but ignored regions, repeated for each class


@dataclass(frozen=True, slots=True)
class Finding:
    """Something that a user should know about their dataset."""

    severity: Literal["error", "warning", "note"]
    file: str
    message: str
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.file}{'' if self.line is None else f', line {self.line}'}: {self.message}"


@dataclass(slots=True)
class Dataset:
    source: str  # an absolute path, or "shapes"
    names: list[str]
    category_ids: list[int]  # what each class is called in a COCO results file
    splits: dict[str, list[Sample]]
    findings: list[Finding] = field(default_factory=list)
    drawn_split: bool = False  # the files had no validation split, so one was drawn
    groups: Groups | None = None  # if classes were left out or merged
    whole: "Dataset | None" = None  # as it was before that


@dataclass(slots=True)
class Detections:
    """What a model found in one image, the most confident first."""

    boxes: np.ndarray  # (N, 4)
    scores: np.ndarray  # (N,)
    classes: np.ndarray  # (N,)
    masks: list[Rle] | None = None


@dataclass(frozen=True)
class Layer:
    row: int
    sources: list[int]
    block: str
    repeats: int
    shape: list[int]  # channels, height, width; for the head, values per cell and cells
    parameters: int
    gflops: float
    attention: bool
    added: bool  # put after its row by --attention
    call: str | None = None  # that built a plug-in's row


@dataclass(frozen=True)
class Summary:
    model: str
    imgsz: int
    classes: int
    backbone_rows: int
    parameters: int
    trainable: int
    gflops: float
    attention_parameters: int
    attention_gflops: float
    layers: list[Layer]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)
