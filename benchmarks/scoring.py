"""Score one generated COCO results file with shuffledet and with pycocotools, and compare times and numbers.

    python benchmarks/scoring.py [--images 5000] [--detections 100]

Each tool runs in a fresh process, so its time covers the imports and reading both files.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

CLASSES = 80
WIDTH, HEIGHT = 640, 480
TOLERANCE = 1e-6

# Each prints COCO's twelve numbers as its last line.
SCORERS = {
    "shuffledet": """
from shuffledet.metrics.results import score_file
box = score_file(results, truth, max_det=100).box
stats = [box.map, box.map50, box.map75, box.map_small, box.map_medium, box.map_large,
         box.mar1, box.mar10, box.mar, box.mar_small, box.mar_medium, box.mar_large]
print(*(-1 if value is None else value for value in stats))
""",
    "pycocotools": """
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
coco = COCO(truth)
evaluator = COCOeval(coco, coco.loadRes(results), "bbox")
evaluator.evaluate()
evaluator.accumulate()
evaluator.summarize()
print(*evaluator.stats)
""",
}


def random_boxes(rng: np.random.Generator, count: int) -> np.ndarray:
    """(count, 4) x, y, width, height, of every COCO size."""
    sizes = np.exp(rng.uniform(np.log(10), np.log(300), (count, 1))) * rng.uniform(0.7, 1.4, (count, 2))
    return np.hstack([rng.random((count, 2)) * ((WIDTH, HEIGHT) - sizes - 1), sizes])


def generate(images: int, detections: int) -> tuple[dict, list[dict]]:
    """Truth like COCO's (seven objects of about three classes an image), and a middling model's results."""
    rng = np.random.default_rng(0)
    annotations: list[dict] = []
    results = []
    for image in range(1, images + 1):
        count = rng.integers(1, 14)
        boxes = random_boxes(rng, count).round(2)
        classes = rng.choice(rng.integers(1, CLASSES + 1, 4), count)
        for box, category in zip(boxes.tolist(), classes.tolist(), strict=True):
            annotations.append(
                {"id": len(annotations) + 1, "image_id": image, "category_id": category, "bbox": box}
                | {"area": box[2] * box[3], "iscrowd": int(rng.random() < 0.01)}
            )

        # Half of the detections lie near an object, and score higher the nearer; the rest are anywhere.
        source = rng.integers(0, count, detections)
        error = rng.uniform(0.02, 0.6, (detections, 1))
        shifts = rng.normal(size=(detections, 4)) * error * np.tile(boxes[source, 2:], 2)
        near = rng.random(detections) < 0.5
        guesses = np.where(near[:, None], np.abs(boxes[source] + shifts), random_boxes(rng, detections))
        labels = np.where(
            rng.random(detections) < 0.7, classes[source], rng.integers(1, CLASSES + 1, detections)
        )
        scores = rng.uniform(0.3, 1, detections) * np.where(near, np.exp(-6 * error[:, 0]), 0.2)
        results += [
            {"image_id": image, "category_id": label, "bbox": box, "score": score}
            for label, box, score in zip(
                labels.tolist(), guesses.round(3).tolist(), scores.round(5).tolist(), strict=True
            )
        ]
    truth = {
        "info": {},
        "images": [
            {"id": i, "file_name": f"{i}.jpg", "width": WIDTH, "height": HEIGHT} for i in range(1, images + 1)
        ],
        "categories": [{"id": i, "name": f"class {i}"} for i in range(1, CLASSES + 1)],
        "annotations": annotations,
    }
    return truth, results


def run(program: str, truth: Path, results: Path) -> tuple[float, np.ndarray]:
    """The seconds that a scorer took, and its twelve numbers."""
    command = [sys.executable, "-c", f"import sys; truth, results = sys.argv[1:]\n{program}", truth, results]
    start = time.perf_counter()
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return time.perf_counter() - start, np.array(output.splitlines()[-1].split(), float)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--images", type=int, default=5000)
    parser.add_argument("--detections", type=int, default=100, help="in each image")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        paths = Path(folder, "instances_val.json"), Path(folder, "results.json")
        for path, content in zip(paths, generate(options.images, options.detections), strict=True):
            path.write_text(json.dumps(content))
        runs = {name: run(program, *paths) for name, program in SCORERS.items()}

    print(f"{options.images:,} images, {options.images * options.detections:,} detections")
    for name, (seconds, stats) in runs.items():
        print(f"{name:12} {seconds:7.2f} s   mAP50-95 {stats[0]:.10f}")
    (our_seconds, ours), (their_seconds, theirs) = runs.values()
    difference = np.abs(ours - theirs).max()
    print(f"{their_seconds / our_seconds:.1f}x faster; the twelve numbers differ by at most {difference:.1e}")
    if difference > TOLERANCE:
        sys.exit("the scores disagree")


if __name__ == "__main__":
    main()
