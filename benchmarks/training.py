"""Training images per second and peak memory, for both tools.

    python benchmarks/training.py DATA [--model yolo11n] [--imgsz 320 640] [--images 32]

Both train at full size with mosaic, from cached images, and neither validates. The first epoch is left out. The
peer has its tuned settings, and saves no checkpoints. The tools take turns, and each figure is the median of --rounds.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
from common import PEER_TRAINING, PEER_TUNED, fresh_folder, ours, peer_device, peer_epochs, yolo_copy

PEER_BATCH = 16


def peer_epoch(options: argparse.Namespace, shared: dict) -> tuple[float, float]:
    """Its seconds, and the peak megabytes."""
    settings = PEER_TRAINING | PEER_TUNED | shared | peer_device(options.device)
    settings |= {"epochs": 100, "val": False, "save": False}
    run = peer_epochs(options.model, settings, options.epochs + 1)
    return np.median(run.answer[1:]), run.megabytes


def our_epoch(options: argparse.Namespace, shared: dict) -> tuple[float, float]:
    folder = fresh_folder("runs/epochs")
    pairs = ["start_size=1", "close_mosaic=0", "val_every=1000", *options.set]
    flags = shared | {"model": options.model, "epochs": options.epochs + 2, "out": folder}
    run = ours("train", *(f"--set={pair}" for pair in pairs), **flags)
    with (folder / "metrics.csv").open() as file:  # the last epoch validates, so it is left out too
        return np.median(np.diff([float(row["seconds"]) for row in csv.DictReader(file)][:-1])), run.megabytes


def compare(options: argparse.Namespace, data: Path, imgsz: int) -> None:
    shared = {"data": str(data), "imgsz": imgsz, "device": options.device}
    shared |= {"batch": options.batch} if options.batch else {}
    entrants = {"peer": (peer_epoch, shared), "shuffledet": (our_epoch, shared)}
    if not options.batch:
        entrants["at the peer's batch"] = (our_epoch, shared | {"batch": PEER_BATCH})
    rounds = [[clock(options, flags) for clock, flags in entrants.values()] for _ in range(options.rounds)]
    results = np.median(rounds, axis=0)
    images = len(list((data.parent / "images/train").iterdir()))
    print(f"{options.model} at {imgsz} px")
    for name, (seconds, megabytes) in zip(entrants, results, strict=True):
        print(
            f"{name:>20} {images / seconds:6.2f} images/s {megabytes:6,.0f} MB {results[0, 0] / seconds:5.2f}×",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--model", default="yolo11n")
    parser.add_argument("--imgsz", type=int, nargs="+", default=[320])
    parser.add_argument("--epochs", type=int, default=1, help="how many are timed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--images", type=int, help="use only this many of each split")
    parser.add_argument("--batch", type=int, help="default: each tool's own")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--set", action="append", default=[], help="a setting for shuffledet")
    options = parser.parse_args()
    data = yolo_copy(options.data, options.images)
    for imgsz in options.imgsz:
        compare(options, data, imgsz)


if __name__ == "__main__":
    main()
