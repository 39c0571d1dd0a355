"""COCO JSON: one file for a whole split, with boxes, polygons, run lengths and crowds."""

import json
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from shuffledet.data.labels import (
    MAX_COORDINATE,
    Box,
    Entry,
    Label,
    bounds,
    class_name,
    flag,
    number,
    recorded_size,
)
from shuffledet.data.masks import from_runs
from shuffledet.data.paths import exists, split_of, subfolders, written_path
from shuffledet.files import MAX_JSON_BYTES, FileError, read_json, read_text
from shuffledet.structures import Finding, Outline, Rle


def read(file: Path, findings: list[Finding], *, pixels: bool) -> tuple[list[Entry], dict[int, str]]:
    """The file's images with their labels, and the name for each category id."""
    content = read_json(file, object_hook=_pack_polygons)
    for key in ("images", "categories", "annotations"):
        items = content.get(key) if isinstance(content, dict) else None
        if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
            raise FileError(file, f"is not a COCO dataset: it has no list of '{key}'")
    try:
        names = _names(content["categories"])
    except ValueError as error:
        raise FileError(file, str(error)) from None
    entries = _entries(file, content["images"], findings, pixels)
    annotations = content["annotations"]
    for index, annotation in enumerate(annotations):
        annotations[index] = None  # its memory serves the labels that follow
        place = annotation.get("id", f"number {index + 1}")
        try:
            image, category = _id(annotation, "image_id"), _id(annotation, "category_id")
            if image not in entries:
                raise ValueError(f"its image_id {image!r} is not the id of any of the 'images'")
            if not isinstance(category, int) or category not in names:
                raise ValueError(f"its category_id {category!r} is not the id of any of the 'categories'")
            entry = entries[image]
            outline = _outline(annotation.get("segmentation"), entry, place, findings)
            crowd = flag(annotation.get("iscrowd"), "'iscrowd'")
            area = None if annotation.get("area") is None else number(annotation["area"], "'area'")
            box = _box(annotation.get("bbox"), outline, entry, place, findings)
            entry.labels.append(Label(place, names[category], box, outline, area, crowd, crowd))
        except ValueError as error:
            findings.append(Finding("error", str(file), f"annotation {place}: {error}"))
    return list(entries.values()), names


def peek(file: Path) -> tuple[list[Entry], dict[int, str]]:
    """As `read`, but with no entries: the categories are parsed without the rest, which may be huge."""
    text = read_text(file, MAX_JSON_BYTES)
    for match in re.finditer(r'"categories"\s*:\s*(?=\[)', text):
        with suppress(ValueError, AttributeError, RecursionError):  # some other use of that word
            return [], _names(json.JSONDecoder().raw_decode(text, match.end())[0])
    return [], {}


def _names(categories: list[dict[str, Any]]) -> dict[int, str]:
    names: dict[int, str] = {}
    for category in categories:
        key, name = _id(category, "id"), class_name(category.get("name"))
        if not isinstance(key, int) or not name:
            raise ValueError(f"the category {category!r:.80} needs a whole number as its 'id', and a 'name'")
        if names.setdefault(key, name) != name:
            raise ValueError(f"category id {key} is both '{names[key]}' and '{name}'")
    # Of two with one name the last keeps it, since Roboflow's unused parent category comes first.
    last = {name: key for key, name in sorted(names.items())}
    return {key: name if last[name] == key else f"{name} (id {key})" for key, name in sorted(names.items())}


def _id(item: dict[str, Any], key: str) -> int | str:
    """An id, the same whether it was saved as 7, 7.0 or "7" (but for an image's own id, see `_entries`)."""
    value = item.get(key)
    if isinstance(value, str):
        return int(value) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", value) else value
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return int(value)
    raise ValueError(f"'{key}' is {'missing' if value is None else repr(value)[:40]}")


def _entries(
    file: Path, images: list[dict[str, Any]], findings: list[Finding], pixels: bool
) -> dict[int | str, Entry]:
    paths = [written_path(str(image.get("file_name") or "")) for image in images]
    entries: dict[int | str, Entry] = {}
    source = str(file)
    for index, (image, path) in enumerate(zip(images, _locate(file, paths, pixels), strict=True)):
        try:
            key = _id(image, "id")
            if key in entries:
                raise ValueError(f"its id {key!r} is also the id of {entries[key].image.name}")
            # Saved results must carry the id as this file spells it.
            own_id = image["id"] if isinstance(image["id"], str) else key
            entries[key] = Entry(path, own_id, source, unit="annotation")
            entries[key].size = recorded_size(image.get("width"), image.get("height"))
            if pixels and not paths[index]:
                raise ValueError("it has no 'file_name'")
        except ValueError as error:
            findings.append(Finding("error", source, f"image number {index + 1} ({path.name}): {error}"))
    return entries


def _locate(file: Path, paths: list[str], pixels: bool) -> list[Path]:
    """Where the images are: the file does not say, so try a few of them in each usual folder."""
    folders = []
    for root in (file.parent, file.parent.parent):
        for base in (root, root / "images"):
            named = [sub for sub in subfolders(base) if file.stem.endswith(sub.name)]
            alike = [sub for sub in subfolders(base) if split_of(file.stem) == (split_of(sub.name) or "")]
            folders += sorted(named, key=lambda sub: -len(sub.name)) + alike
        folders += [root, root / "images", root / "data", root / "JPEGImages"]
    folders = list(dict.fromkeys(folders))
    trial = paths[:: len(paths) // 20 + 1]
    # A file name may start with folders from its author's machine; then only its last part counts.
    hits = Counter(
        (folder, whole)
        for whole in (True, False)
        for folder in folders
        for path in trial
        if exists(folder / (path if whole else Path(path).name))
    )
    if not hits and pixels and any(paths):
        tried = ", ".join(map(str, folders))
        raise FileError(file, f"none of its images, such as {max(trial)}, was found; tried {tried}")
    folder, whole = max(hits, key=hits.__getitem__, default=(file.parent, True))
    return [folder / (path if whole else Path(path).name) for path in paths]


def _pack_polygons(item: dict[str, Any]) -> dict[str, Any]:
    """Turn polygons into arrays during parsing: as Python floats, COCO's would fill gigabytes."""
    parts = item.get("segmentation")
    if isinstance(parts, list) and parts:
        with suppress(ValueError, TypeError, OverflowError):  # what stays a list is reported later
            nested = parts if isinstance(parts[0], list) else [parts]
            item["segmentation"] = tuple(np.array(part, np.float64).reshape(-1, 2) for part in nested)
    return item


def _outline(value: Any, entry: Entry, place: int | str, findings: list[Finding]) -> Outline | None:
    if not value:
        return None
    if isinstance(value, dict):
        return _rle(value)
    if not isinstance(value, tuple):
        raise ValueError("its 'segmentation' should be RLE, or lists of numbers that make x, y pairs")
    if any(0 < len(polygon) < 3 for polygon in value):
        findings.append(entry.finding("warning", place, "a polygon part has under 3 points; left out"))
    return [polygon for polygon in value if len(polygon) >= 3] or None


def _rle(value: dict[str, Any]) -> Rle:
    sides, counts = value.get("size"), value.get("counts")
    if not (isinstance(sides, list) and len(sides) == 2 and (size := recorded_size(sides[1], sides[0]))):
        raise ValueError("its RLE needs a 'size' of [height, width]")
    if not isinstance(counts, str | list):
        raise ValueError("its RLE has no 'counts'")
    return from_runs(counts if isinstance(counts, str) else [int(number(n, "a run")) for n in counts], *size)


def _box(value: Any, outline: Outline | None, entry: Entry, place: int | str, findings: list[Finding]) -> Box:
    if isinstance(outline, list):
        points = outline[0] if len(outline) == 1 else np.concatenate(outline)
        left, top, right, bottom = bounds(points)
        if not (right <= MAX_COORDINATE >= bottom and left >= -MAX_COORDINATE <= top):
            raise ValueError(f"its polygon holds NaN, or a value past the limit of {MAX_COORDINATE:,.0f}")
        if not value:
            return left, top, right, bottom
    elif outline and not value:
        value = coco_mask.toBbox(outline).tolist()
    if not isinstance(value, list) or len(value) != 4:
        raise ValueError(f"its 'bbox' is {value!r:.60}; it should be [x, y, width, height]")
    x, y, width, height = [number(side, "a value of 'bbox'") for side in value]
    if isinstance(outline, list):
        excess = max(x - left, y - top, right - x - width, bottom - y - height)
        if excess > 2 + 0.1 * max(width, height) and min(width, height) > 0:
            message = f"its polygon passes its own 'bbox' by {excess:.0f} px; only the part inside is learnt"
            findings.append(entry.finding("warning", place, message))
    return x, y, x + width, y + height
