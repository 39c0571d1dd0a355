"""Seconds per training epoch and peak memory, for both tools.

    python benchmarks/training.py DATA [--model yolo11n] [--imgsz 320] [--epochs 3]

Both train at full size with mosaic, from cached images, and neither validates. The first epoch is left out. The
peer has its tuned settings and its channels-last option.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
from common import PEER_TRAINING, PEER_TUNED, fresh_folder, ours, peer, yolo_copy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--model", default="yolo11n")
    parser.add_argument("--imgsz", type=int, default=320)
    parser.add_argument("--epochs", type=int, default=3, help="how many are timed")
    parser.add_argument("--batch", type=int, help="default: each tool's own")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--set", action="append", default=[], help="a setting for shuffledet")
    options = parser.parse_args()
    shared = {"imgsz": options.imgsz, "device": options.device} | (
        {"batch": options.batch} if options.batch else {}
    )

    settings = PEER_TRAINING | PEER_TUNED | shared | {"data": str(yolo_copy(options.data)), "epochs": 100}
    settings |= {"val": False, "close_mosaic": 0, "channels_last": True}
    theirs = peer(f"""
import os
model, times = YOLO("{options.model}.yaml"), []
def note(_):
    times.append(time.perf_counter())
    if len(times) > {options.epochs}:
        print("\\n" + json.dumps(times), flush=True)
        os._exit(0)
model.add_callback("on_train_epoch_end", note)
model.train(**{settings!r})
""")
    best = float(np.median(np.diff(theirs.answer)))
    print(f"peer: {best:.2f} s an epoch, {theirs.megabytes:,.0f} MB", flush=True)

    folder = fresh_folder("runs/epochs")
    flags = [word for key, value in shared.items() for word in (f"--{key}", value)]
    flags += ["--set", "start_size=1", "--set", "close_mosaic=0", "--set", "val_every=1000"]
    flags += [word for pair in options.set for word in ("--set", pair)]
    result = ours(
        "train",
        "--model",
        options.model,
        "--data",
        options.data,
        "--epochs",
        options.epochs + 2,
        "--out",
        folder,
        *flags,
    )
    with (folder / "metrics.csv").open() as file:  # the last epoch validates, so it is left out too
        seconds = float(np.median(np.diff([float(row["seconds"]) for row in csv.DictReader(file)][:-1])))
    print(f"shuffledet: {seconds:.2f} s an epoch, {result.megabytes:,.0f} MB")
    print(f"{seconds / best:.2f} of the peer's time: {best / seconds:.2f}× its images per second")


if __name__ == "__main__":
    main()
