"""Time and memory on a generated dataset of COCO's size: 118,000 small images, 860,000 polygons.

python benchmarks/large_dataset.py                  # loading, as YOLO text and as COCO JSON
python benchmarks/large_dataset.py --train          # `shuffledet train`, up to its first step
python benchmarks/large_dataset.py --share 0.1      # a tenth of the size
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

IMAGES = {"train": 118_000, "val": 5_000}
OBJECTS_PER_IMAGE = 860_000 / 118_000
CLASSES, POINTS = 80, 24  # a COCO polygon has about 24 points
WIDTH, HEIGHT = 128, 96
DISTINCT = 500  # pictures in each split; the other images are hard links to them

LOAD = """
import sys
from shuffledet.data.dataset import load_dataset
load_dataset(sys.argv[1], ["train", "val"], masks=True)
"""
# The real command, ended as soon as it has taken a step.
TRAIN = """
import os, sys
from shuffledet.cli import main
from shuffledet.training.loop import Loop
take_step = Loop.take_step
Loop.take_step = lambda *arguments: (take_step(*arguments), os._exit(0))
sys.argv[1:] = ["train", "--data", sys.argv[1], "--out", sys.argv[2], "--model=yolo11n-seg", "--imgsz=128"]
main()
sys.exit("training ended without a step")
"""


def generate(root: Path, share: float) -> None:
    random = np.random.default_rng(0)
    names = [f"class {index}" for index in range(CLASSES)]
    for split, full_count in IMAGES.items():
        images, labels = root / "images" / split, root / "labels" / split
        images.mkdir(parents=True)
        labels.mkdir(parents=True)
        records, annotations = [], []
        for index in range(round(full_count * share)):
            file = images / f"{index:06}.jpg"
            if index < DISTINCT:
                Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8)).resize((WIDTH, HEIGHT)).save(
                    file
                )
            else:
                file.hardlink_to(images / f"{index % DISTINCT:06}.jpg")
            records.append({"id": index, "file_name": file.name, "width": WIDTH, "height": HEIGHT})
            rows = []
            for polygon in polygons(random, random.poisson(OBJECTS_PER_IMAGE)):
                kind = int(random.integers(CLASSES))
                fractions = (polygon / (WIDTH, HEIGHT)).ravel().tolist()
                rows.append(f"{kind}" + " %.6f" * len(fractions) % tuple(fractions) + "\n")
                annotations.append(json.dumps(annotation(len(annotations) + 1, index, kind, polygon)))
            (labels / f"{index:06}.txt").write_text("".join(rows))
        categories = [{"id": index + 1, "name": name} for index, name in enumerate(names)]
        with (root / f"instances_{split}.json").open("w") as stream:
            stream.write(f'{{"images": {json.dumps(records)}, "annotations": [')
            stream.write(", ".join(annotations))
            stream.write(f'], "categories": {json.dumps(categories)}}}')
    (root / "coco.yaml").write_text("train: instances_train.json\nval: instances_val.json\n")
    (root / "yolo.yaml").write_text(f"train: images/train\nval: images/val\nnames: {json.dumps(names)}\n")


def polygons(random: np.random.Generator, count: int) -> np.ndarray:
    """(count, POINTS, 2) ragged discs inside the image."""
    angles = np.linspace(0, 2 * np.pi, POINTS, endpoint=False)
    radii = random.uniform(6, 20, (count, 1, 1)) * random.uniform(0.8, 1, (count, POINTS, 1))
    centres = random.uniform(20, (WIDTH - 20, HEIGHT - 20), (count, 1, 2))
    return (centres + radii * np.stack([np.cos(angles), np.sin(angles)], axis=1)).round(2)


def annotation(key: int, image: int, kind: int, polygon: np.ndarray) -> dict:
    corner, sides = polygon.min(axis=0), np.ptp(polygon, axis=0).round(2)
    return {
        "id": key,
        "image_id": image,
        "category_id": kind + 1,
        "segmentation": [polygon.ravel().tolist()],
        "bbox": [*corner.tolist(), *sides.tolist()],
        "area": round(0.7 * sides[0] * sides[1], 2),
        "iscrowd": 0,
    }


def measure(script: str, *arguments: str | Path) -> str:
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-c", script, *arguments])
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("the measured command failed")
    gigabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    processor = usage.ru_utime + usage.ru_stime
    return f"{time.perf_counter() - start:.1f} s ({processor:.1f} s of processor time), {gigabytes:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--share", type=float, default=1.0, help="of COCO's size")
    parser.add_argument("--train", action="store_true", help="time training's first step instead of loading")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parent / "scratch", help="for the data")
    parser.add_argument("--generate", action="store_true", help="only write the dataset")
    options = parser.parse_args()
    root = options.folder / f"large-{options.share:g}"
    if options.generate:
        return generate(root, options.share)
    if not (root / "yolo.yaml").exists():
        # In a process of its own, since a child's peak memory starts from its parent's.
        subprocess.run([sys.executable, *sys.argv, "--generate"], check=True)
    for name in ("yolo", "coco"):
        with tempfile.TemporaryDirectory() as runs:
            result = measure(TRAIN if options.train else LOAD, root / f"{name}.yaml", Path(runs) / "run")
        print(f"{name}: {result}", flush=True)


if __name__ == "__main__":
    main()
