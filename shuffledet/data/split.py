"""Drawing a validation split for a dataset that has none, and keeping it with a run."""

import hashlib
import json
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import yaml

from shuffledet.data.layout import YAML_SUFFIXES
from shuffledet.data.paths import absolute, exists
from shuffledet.data.survey import Picture, group_copies, is_small
from shuffledet.files import FileError, atomic_write, read_json, read_yaml
from shuffledet.structures import Dataset, Finding, Sample

VAL_SHARE = 0.2


class SavedSplit(NamedTuple):
    file: Path
    source: Path  # the dataset that it was drawn from
    ids: dict[str, list[int | str]]


def draw_split(dataset: Dataset, pictures: dict[Path, Picture], *, required: bool) -> None:
    """Move about a fifth of the train split to val. The copies of one picture stay together."""
    samples = dataset.splits["train"]
    if len(samples) < 2:
        if required and all(finding.severity != "error" for finding in dataset.findings):
            raise FileError(dataset.source, "has no val split, and too few images to draw one")
        return
    files = [sample.file for sample in samples]
    groups: dict[int, list[Sample]] = {}
    if all(file in pictures for file in files):
        # By the set's size, not by whether there are thumbnails: `check` must draw what `train` does.
        copies = group_copies([pictures[file] for file in files], by_look=is_small(files))
        for sample, original in zip(samples, copies, strict=True):
            groups.setdefault(original, []).append(sample)
    held_out = _hold_out(list(groups.values()) if len(groups) > 1 else [[sample] for sample in samples])
    dataset.splits["train"] = [sample for sample in samples if sample.id not in held_out]
    dataset.splits["val"] = [sample for sample in samples if sample.id in held_out]
    dataset.drawn_split = True
    message = f"has no val split, so {len(held_out):,} of its {len(samples):,} images were drawn as one"
    dataset.findings.append(Finding("note", dataset.source, message))


def _hold_out(groups: list[list[Sample]]) -> set[int | str]:
    # A hash of the id shuffles alike on every machine, and adding images moves few of the others.
    groups = sorted(groups, key=lambda group: min(_hash(sample.id) for sample in group))
    labelled = [group for group in groups if _classes(group)]
    background = [group for group in groups if not _classes(group)]
    wanted = max(1, round(VAL_SHARE * sum(map(len, labelled))))
    remaining = Counter(kind for group in labelled for kind in _classes(group))
    held_out: list[Sample] = []
    for group in labelled:
        # Training keeps the last picture of every class.
        if len(held_out) < wanted and all(remaining[kind] > 1 for kind in _classes(group)):
            held_out += group
            remaining.subtract(_classes(group))
    if not held_out:
        held_out += labelled[0] if len(labelled) > 1 else background[0]
    held_out += (sample for group in background[: int(VAL_SHARE * len(background))] for sample in group)
    return {sample.id for sample in held_out}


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


def read_saved_split(file: Path) -> SavedSplit | None:
    """What `save_split` recorded; None for any other DATA."""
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
    if not exists(source := absolute(str(content["drawn_from"]), file.parent)):
        raise FileError(file, f"'drawn_from' is {source}, which was not found; correct it if the data moved")
    return SavedSplit(file, source, {name: ids[name] for name in ("train", "val")})


def apply_saved_split(dataset: Dataset, saved: SavedSplit) -> None:
    by_id = {sample.id: sample for sample in dataset.splits["train"]}
    for name, keys in saved.ids.items():
        if gone := [key for key in keys if key not in by_id]:
            message = f"{len(gone):,} {name} images, such as '{gone[0]}', are no longer in {dataset.source}"
            dataset.findings.append(Finding("error", str(saved.file), message))
        dataset.splits[name] = [by_id.pop(key) for key in keys if key in by_id]
    if by_id:
        message = f"{len(by_id):,} images were added to {dataset.source} since this split was drawn; not used"
        dataset.findings.append(Finding("warning", str(saved.file), message))
    dataset.drawn_split = True
