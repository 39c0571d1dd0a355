"""Small datasets, written in each format. A scene is a list of (class name, (x1, y1, x2, y2)) in pixels."""

import json
import zlib
from xml.sax.saxutils import escape

import numpy as np
import pytest
from PIL import Image

from shuffledet.data.dataset import load_dataset
from shuffledet.errors import InputError

WIDTH, HEIGHT = 80, 40
NAMES = ["cat", "dog"]
SCENES = {
    "train": {"a": [("cat", (8, 4, 40, 20)), ("dog", (30, 10, 70, 30))], "b": [("dog", (0, 0, 80, 40))]},
    "val": {"c": [("cat", (20, 10, 60, 30))]},
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict | list):
        content = json.dumps(content, indent=1)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def picture(path, size=(WIDTH, HEIGHT), **options):
    """A smooth picture that is unlike that of any other name."""
    random = np.random.default_rng(zlib.crc32("/".join(path.parts[-3:]).encode()))
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(random.integers(0, 256, (4, 5, 3), np.uint8)).resize(size).save(path, **options)
    return path


def corners(box):
    x1, y1, x2, y2 = box
    return [[x1, y1], [x2, y1], [x2, y2], [x1, y2]]


def yolo_text(scene, names=NAMES, polygons=False):
    rows = []
    for name, (x1, y1, x2, y2) in scene:
        pairs = (
            corners((x1, y1, x2, y2)) if polygons else [[(x1 + x2) / 2, (y1 + y2) / 2], [x2 - x1, y2 - y1]]
        )
        rows.append(f"{names.index(name)} {' '.join(f'{x / WIDTH} {y / HEIGHT}' for x, y in pairs)}\n")
    return "".join(rows)


def voc_text(scene, size=(WIDTH, HEIGHT), extra=""):
    objects = "".join(
        f"<object><name>{escape(name)}</name>{extra}<bndbox><xmin>{x1}</xmin><ymin>{y1}</ymin>"
        f"<xmax>{x2}</xmax><ymax>{y2}</ymax></bndbox></object>\n"
        for name, (x1, y1, x2, y2) in scene
    )
    header = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>\n{header}\n{objects}</annotation>"


def labelme_json(scene, polygons=False):
    shapes = [
        {"label": name, "shape_type": "polygon", "points": corners(box)}
        if polygons
        else {"label": name, "shape_type": "rectangle", "points": [box[:2], box[2:]]}
        for name, box in scene
    ]
    return {"shapes": shapes, "imageWidth": WIDTH, "imageHeight": HEIGHT}


def coco_json(scenes, names=NAMES, polygons=False):
    images, annotations = [], []
    for key, (stem, scene) in enumerate(scenes.items()):
        images.append({"id": key, "file_name": f"{stem}.jpg", "width": WIDTH, "height": HEIGHT})
        for name, (x1, y1, x2, y2) in scene:
            annotation = {"id": len(annotations), "image_id": key, "category_id": names.index(name) + 1}
            outline = [np.ravel(corners((x1, y1, x2, y2))).tolist()] if polygons else []
            annotations.append(annotation | {"bbox": [x1, y1, x2 - x1, y2 - y1], "segmentation": outline})
    categories = [{"id": index + 1, "name": name} for index, name in enumerate(names)]
    return {"images": images, "annotations": annotations, "categories": categories}


def yolo(root, splits=SCENES, names=NAMES, polygons=False):
    for split, scenes in splits.items():
        for stem, scene in scenes.items():
            picture(root / split / "images" / f"{stem}.jpg")
            write(root / split / "labels" / f"{stem}.txt", yolo_text(scene, names, polygons))
    places = "".join(f"{split}: {split}/images\n" for split in splits)
    return write(root / "data.yaml", f"{places}names: {json.dumps(names)}\n")


def voc(root, splits=SCENES):
    for split, scenes in splits.items():
        write(root / "ImageSets" / "Main" / f"{split}.txt", "\n".join(scenes))
        for stem, scene in scenes.items():
            picture(root / "JPEGImages" / f"{stem}.jpg")
            write(root / "Annotations" / f"{stem}.xml", voc_text(scene))
    return root


def labelme(root, splits=SCENES, polygons=False):
    for split, scenes in splits.items():
        for stem, scene in scenes.items():
            picture(root / split / f"{stem}.jpg")
            write(root / split / f"{stem}.json", labelme_json(scene, polygons))
    return root


def coco(root, splits=SCENES, names=NAMES, polygons=False):
    for split, scenes in splits.items():
        write(root / "annotations" / f"instances_{split}2017.json", coco_json(scenes, names, polygons))
        for stem in scenes:
            picture(root / f"{split}2017" / f"{stem}.jpg")
    return root


def roboflow_coco(root, splits=SCENES, names=NAMES, polygons=False):
    for split, scenes in splits.items():
        folder = root / split.replace("val", "valid")
        write(folder / "_annotations.coco.json", coco_json(scenes, names, polygons))
        for stem in scenes:
            picture(folder / f"{stem}.jpg")
    return root


def scene_of(sample, names):
    pairs = zip(sample.classes, sample.boxes.round(6).tolist(), strict=True)
    return [(names[kind], tuple(box)) for kind, box in pairs]


def scenes_of(dataset):
    """A dataset in the form that the writers take."""
    return {
        split: {sample.file.stem: scene_of(sample, dataset.names) for sample in samples}
        for split, samples in dataset.splits.items()
    }


def said(dataset):
    return "\n".join(map(str, dataset.findings))


def refusal(data, *arguments, **options):
    with pytest.raises(InputError) as caught:
        load_dataset(data, *arguments, **options)
    return str(caught.value)
