"""LabelMe: a JSON file for each image, with named rectangles, polygons and circles in pixels."""

import math
from typing import Any

import numpy as np

from shuffledet.data.labels import (
    MAX_COORDINATE,
    Entry,
    Label,
    bounds,
    class_name,
    flag,
    number,
    recorded_size,
)
from shuffledet.errors import suggest
from shuffledet.files import read_json
from shuffledet.structures import Finding

# The points that each kind of shape needs in order to enclose something. A mask's two points are its box.
FEWEST_POINTS = {"rectangle": 2, "mask": 2, "circle": 2, "polygon": 3, "oriented_rectangle": 4, "rotation": 4}
OPEN_SHAPES = ("point", "points", "line", "linestrip")
CIRCLE_ANGLES = np.linspace(0, 2 * np.pi, 64, endpoint=False)


def read(entry: Entry, findings: list[Finding]) -> None:
    content = read_json(str(entry.file))
    if not isinstance(content, dict) or not isinstance(content.get("shapes"), list):
        raise ValueError("is not a LabelMe file: it has no list of 'shapes'")
    entry.unit = "shape"
    entry.size = recorded_size(content.get("imageWidth"), content.get("imageHeight"))
    groups: dict[tuple[int | str, str], Label] = {}
    for place, shape in enumerate(content["shapes"], start=1):
        try:
            label = _label(place, shape)
        except ValueError as error:
            findings.append(entry.finding("error", place, str(error)))
            continue
        if label is None:
            kind = f"{shape.get('shape_type') or 'polygon'} of {len(shape['points'])} points"
            findings.append(entry.finding("warning", place, f"a {kind} is not an object's outline; left out"))
            continue
        if shape.get("mask"):
            findings.append(entry.finding("warning", place, "its painted mask is not read; its box is used"))
        # Outlines with one name and one group are the parts of one object.
        if isinstance(label.outline, list) and shape.get("group_id") is not None:
            whole = groups.setdefault((label.name, str(shape["group_id"])), label)
            if whole is not label and isinstance(whole.outline, list):
                whole.outline += label.outline
                whole.box = bounds(np.concatenate(whole.outline))
                continue
        entry.labels.append(label)


def _label(place: int, shape: Any) -> Label | None:
    """None for a shape that encloses nothing, such as a point or a line."""
    if not isinstance(shape, dict) or not (name := class_name(shape.get("label"))):
        raise ValueError("it has no 'label'")
    kind, pairs = str(shape.get("shape_type") or "polygon").strip().lower(), shape.get("points")
    if kind not in FEWEST_POINTS and kind not in OPEN_SHAPES:
        raise ValueError(f"its 'shape_type' is {kind!r:.40}; {suggest(kind, FEWEST_POINTS)}")
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise ValueError("its 'points' should be a list of [x, y] pairs")
    points = np.array([[number(value, "a coordinate") for value in pair] for pair in pairs])
    if len(points) < FEWEST_POINTS.get(kind, math.inf):
        return None
    if np.abs(points).max() > MAX_COORDINATE:
        raise ValueError(f"a coordinate is past the limit of {MAX_COORDINATE:,.0f}")
    ignored = flag(shape.get("difficult"), "'difficult'")
    if kind in ("rectangle", "mask"):
        corners = tuple(points.ravel().tolist()) if len(points) == 2 else bounds(points)
        return Label(place, name, corners, ignored=ignored)
    if kind == "circle":  # its centre, and a point on the rim
        directions = np.stack([np.cos(CIRCLE_ANGLES), np.sin(CIRCLE_ANGLES)], axis=1)
        points = points[0] + math.dist(points[0], points[1]) * directions
    return Label(place, name, bounds(points), [points], ignored=ignored)
