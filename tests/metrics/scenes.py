"""Small random scenes that are full of ties, and pycocotools' scores for them."""

import contextlib
import io
from pathlib import Path

import numpy as np
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from shuffledet.structures import Detections, Sample

WIDTH, HEIGHT = 200, 180
NAMES = ["cat", "dog", "bird", "absent"]
COCO_STATS = [
    *("map", "map50", "map75", "map_small", "map_medium", "map_large"),
    *("mar1", "mar10", "mar", "mar_small", "mar_medium", "mar_large"),
]


def sample(boxes, classes=None, *, id=1, ignored=None, crowd=None, outlines=None):
    boxes = np.array(boxes, float).reshape(-1, 4)
    classes = np.zeros(len(boxes), int) if classes is None else np.array(classes, int)
    crowd = np.zeros(len(boxes), bool) if crowd is None else np.array(crowd, bool)
    ignored = crowd if ignored is None else np.array(ignored, bool)
    areas = np.prod(boxes[:, 2:] - boxes[:, :2], axis=1)
    return Sample(Path(f"{id}.jpg"), id, WIDTH, HEIGHT, boxes, classes, areas, ignored, crowd, outlines)


def found(boxes, scores=None, classes=None, masks=None):
    boxes = np.array(boxes, float).reshape(-1, 4)
    scores = np.linspace(0.9, 0.5, len(boxes)) if scores is None else np.array(scores, float)
    classes = np.zeros(len(boxes), int) if classes is None else np.array(classes, int)
    return Detections(boxes, scores, classes, masks)


def wedge(box):
    """A polygon that fills most of a box."""
    x1, y1, x2, y2 = box
    return np.array([[x1, y1], [x2, y1], [x2, (y1 + y2) / 2], [x1, y2]], float)


def wedge_mask(box):
    rle = coco_mask.frPyObjects([wedge(box).ravel().tolist()], HEIGHT, WIDTH)[0]
    return {"size": rle["size"], "counts": rle["counts"].decode()}


def random_scene(seed, *, masks=False, tied_scores=True):
    """Boxes lie on a coarse grid, so IoUs tie, and they and the areas fall right on COCO's limits."""
    rng = np.random.default_rng(seed)

    def boxes(count):
        corners = rng.integers(1, 5, (count, 2)) * 8
        return np.hstack([corners, corners + rng.choice([16, 24, 32, 40, 96, 104], (count, 1))]).astype(float)

    samples, detections = [], []
    for id in rng.permutation(30)[: rng.integers(2, 8)].tolist():
        count = rng.choice([0, 1, 5, 14]) if samples else 6
        truth, classes = boxes(count), rng.integers(0, 3, count)
        outlines = [[wedge(box)] for box in truth] if masks else None
        samples.append(sample(truth, classes, id=id, crowd=rng.random(count) < 0.15, outlines=outlines))

        copied = rng.integers(0, max(count, 1), rng.choice([0, count, 3 * count]) if detections else 9)
        extra = rng.choice([0, 8])
        moved = truth[copied] + rng.choice([0, 0, 0, -4, 4], (len(copied), 4))
        guesses = np.vstack([moved, boxes(extra)])
        scores = rng.integers(1, 8, len(guesses)) / 8 if tied_scores else rng.random(len(guesses))
        labels = np.concatenate([classes[copied], rng.integers(0, 4, extra)])
        detections.append(found(guesses, scores, labels, list(map(wedge_mask, guesses)) if masks else None))
    return samples, detections


def xywh(box):
    return [*box[:2].tolist(), *(box[2:] - box[:2]).tolist()]


def coco_truth(samples):
    annotations = [
        {
            "image_id": image.id,
            "category_id": int(image.classes[row]),
            "bbox": xywh(box),
            "area": float(image.areas[row]),
            "iscrowd": int(image.crowd[row]),
            "segmentation": [wedge(box).ravel().tolist()],
        }
        for image in samples
        for row, box in enumerate(image.boxes)
    ]
    return {
        "images": [
            {"id": image.id, "file_name": image.file.name, "width": WIDTH, "height": HEIGHT}
            for image in samples
        ],
        "categories": [{"id": index, "name": name} for index, name in enumerate(NAMES)],
        "annotations": [{**entry, "id": number} for number, entry in enumerate(annotations, 1)],
    }


def reference(samples, detections, kind="bbox", max_det=100):
    """pycocotools' finished COCOeval."""
    results = [
        {"image_id": image.id, "category_id": int(guesses.classes[row]), "score": float(guesses.scores[row])}
        | ({"bbox": xywh(box)} if kind == "bbox" else {"segmentation": dict(guesses.masks[row])})
        for image, guesses in zip(samples, detections, strict=True)
        for row, box in enumerate(guesses.boxes)
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO()
        truth.dataset = coco_truth(samples)
        truth.createIndex()
        evaluator = COCOeval(truth, truth.loadRes(results), kind)
        evaluator.params.maxDets = [1, 10, 100] if max_det == 100 else [max_det]
        evaluator.evaluate()
        evaluator.accumulate()
        if max_det == 100:
            evaluator.summarize()
    return evaluator
