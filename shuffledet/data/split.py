"""Drawing a validation split for a dataset that has none, and keeping it with a run."""

import hashlib
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import yaml

from shuffledet.data.layout import YAML_SUFFIXES
from shuffledet.data.paths import absolute, exists
from shuffledet.files import FileError, atomic_write, read_json, read_yaml
from shuffledet.structures import Dataset, Sample

VAL_SHARE = 0.2


def draw_split(samples: Sequence[Sample], groups: Sequence[int]) -> dict[str, list[Sample]]:
    """Hold out about a fifth of the samples. Those in one group, the copies of a picture, stay together."""
    members: dict[int, list[Sample]] = {}
    for sample, group in zip(samples, groups, strict=True):
        members.setdefault(group, []).append(sample)
    # A hash of the id shuffles alike on every machine, and adding images moves few of the others.
    shuffled = sorted(members.values(), key=lambda group: min(_hash(sample.id) for sample in group))
    shuffled.sort(key=lambda group: not _classes(group))  # the stable sort lets objects be held out first
    wanted = max(1, round(VAL_SHARE * len(samples)))
    empty = [group for group in shuffled if not _classes(group)]
    held_out = {id(sample) for group in empty[: int(VAL_SHARE * len(empty))] for sample in group}
    remaining = Counter(kind for group in shuffled for kind in _classes(group))
    for group in shuffled:
        # Training keeps the last picture of every class.
        if len(held_out) < wanted and all(remaining[kind] > 1 for kind in _classes(group)):
            held_out.update(map(id, group))
            remaining.subtract(_classes(group))
    if not 0 < len(held_out) < len(samples):
        held_out = set(map(id, shuffled[0]))
    return {
        "train": [sample for sample in samples if id(sample) not in held_out],
        "val": [sample for sample in samples if id(sample) in held_out],
    }


def _hash(key: int | str) -> bytes:
    return hashlib.sha256(ascii(key).encode()).digest()


def _classes(group: list[Sample]) -> set[int]:
    return {kind for sample in group for kind in sample.classes.tolist()}


def save_split(dataset: Dataset, folder: str | Path) -> Path:
    """Write a drawn split into a folder. The returned split.yaml is DATA for exactly these images."""
    ids = {name: [sample.id for sample in dataset.splits[name]] for name in ("train", "val")}
    file = Path(folder) / "split.yaml"
    # The ids go in JSON, since a large set would pass the limits on YAML.
    with atomic_write(file.with_name("split-ids.json")) as temporary:
        temporary.write_text(json.dumps(ids, indent=1), encoding="utf-8")
    with atomic_write(file) as temporary:
        description = {"drawn_from": dataset.source, "ids": "split-ids.json"}
        temporary.write_text(yaml.safe_dump(description), encoding="utf-8")
    return file


def read_saved_split(file: Path) -> tuple[Path, dict[str, list[int | str]]] | None:
    """The dataset and the image ids that `save_split` recorded; None for any other DATA."""
    if file.suffix.lower() not in YAML_SUFFIXES or not exists(file):
        return None
    content = read_yaml(file, as_text=True)
    if "drawn_from" not in content:
        return None
    listing = file.parent / str(content.get("ids"))
    ids = read_json(listing)
    for name in ("train", "val"):
        keys = ids.get(name) if isinstance(ids, dict) else None
        if not isinstance(keys, list) or not all(isinstance(key, int | str) for key in keys):
            raise FileError(listing, f"should hold a list of image ids for '{name}'")
    if not exists(source := absolute(file.parent / str(content["drawn_from"]))):
        raise FileError(file, f"'drawn_from' is {source}, which was not found; correct it if the data moved")
    return source, {name: ids[name] for name in ("train", "val")}
