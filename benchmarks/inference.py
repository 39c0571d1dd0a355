"""`predict`, `val`, `export` and `summary`, for both tools, with the same weights.

    python benchmarks/inference.py WEIGHTS.pt DATA [--skip val,export,summary]

`predict` goes from a JPEG's path to detections, at batch 1 and 640 px, in a warm process. The others are whole
commands.
"""

import argparse
import shutil
from pathlib import Path

from common import SCRATCH, fresh_folder, headline, ours, peer, python, score_peer, yolo_copy

TIME_PREDICT = """
import json, statistics, time
times = []
for file in files[:3] + files:
    started = time.perf_counter()
    predict(file)
    times.append(time.perf_counter() - started)
print(json.dumps(statistics.median(times[3:])))
"""


def report(name: str, theirs: float, own: float, note: str = "") -> None:
    print(
        f"{name:8} peer {theirs:8.3f} s   shuffledet {own:8.3f} s   {theirs / own:5.2f}×   {note}", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("weights", type=Path)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--imgsz", type=int, default=320, help="for val")
    parser.add_argument("--skip", default="")
    options = parser.parse_args()
    copy = yolo_copy(options.data)
    weights = str(shutil.copyfile(options.weights, SCRATCH / "weights.pt"))  # both tools export beside it

    files = f"files = {sorted(map(str, (copy.parent / 'images/val').iterdir()))[:40]!r}\n"
    theirs = min(
        peer(
            f"{files}model = YOLO({weights!r})\n"
            f"predict = lambda file: model.predict(file, imgsz=640, verbose=False, channels_last={channels_last})"
            + TIME_PREDICT
        ).answer
        for channels_last in (False, True)
    )
    own = python(
        f"{files}import shuffledet\nmodel = shuffledet.load({weights!r})\n"
        "predict = lambda file: model.predict(file, imgsz=640)" + TIME_PREDICT
    )
    report("predict", theirs, own.answer)

    if "val" not in options.skip:
        folder = fresh_folder("runs/val")
        settings = {
            "data": str(copy),
            "imgsz": options.imgsz,
            "plots": False,
            "project": str(folder.parent),
            "name": "val",
        }
        own = ours("val", weights, "--data", copy, "--imgsz", options.imgsz, "--json")
        report(
            "val", peer(f"YOLO({weights!r}).val(**{settings!r})").seconds, own.seconds, "the peer's own mAP"
        )
        if "coco" not in options.skip:
            saved = peer(f"YOLO({weights!r}).val(save_json=True, exist_ok=True, **{settings!r})")
            scores = headline(score_peer(folder / "predictions.json", copy)), headline(own.answer)
            report("val", saved.seconds, own.seconds, "COCO results: mAP {:.4f} and {:.4f}".format(*scores))
    if "export" not in options.skip:
        theirs = peer(f"YOLO({weights!r}).export(format='onnx', simplify=False)").seconds
        report("export", theirs, ours("export", weights, "--out", SCRATCH / "ours.onnx").seconds)
    if "summary" not in options.skip:
        report("summary", peer("YOLO('yolo11x.yaml').info()").seconds, ours("summary", "yolo11x").seconds)
        print(f"--help   {min(ours('--help').seconds for _ in range(5)):.3f} s")


if __name__ == "__main__":
    main()
