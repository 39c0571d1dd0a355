"""`predict`, `val`, `export` and `summary`, for both tools, with the same weights.

    python benchmarks/inference.py WEIGHTS.pt DATA [--skip val,export,summary]

`predict` goes from a JPEG's path to detections, at batch 1 and 640 px, in a warm process. The others are whole
commands. The tools take turns, and each figure is the median of --rounds. The peer has the quicker of its two layouts.
"""

import argparse
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

from common import SCRATCH, Run, fresh_folder, headline, ours, peer, python, score_peer, yolo_copy

TIME_PREDICT = """
import json, statistics, time
times = []
for file in files[:3] + files:
    started = time.perf_counter()
    predict(file)
    times.append(time.perf_counter() - started)
print(json.dumps(statistics.median(times[3:])))
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("weights", type=Path)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--imgsz", type=int, default=320, help="for val")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--skip", default="")
    options = parser.parse_args()
    copy = yolo_copy(options.data)
    weights = str(shutil.copyfile(options.weights, SCRATCH / "weights.pt"))  # both tools export beside it

    def compare(name: str, own: Callable[[], float], *peers: Callable[[], float]) -> None:
        rounds = [[clock() for clock in (own, *peers)] for _ in range(options.rounds)]
        seconds, *others = map(median, zip(*rounds, strict=True))
        print(
            f"{name:14} peer {min(others):7.4f} s   shuffledet {seconds:7.4f} s   {min(others) / seconds:5.2f}×",
            flush=True,
        )

    def our_val(**flags: object) -> Run:
        return ours("val", weights, "--json", **{"data": copy, "imgsz": options.imgsz} | flags)

    files = f"files = {sorted(map(str, (copy.parent / 'images/val').iterdir()))[:40]!r}\n"

    def our_predict(precision: str | None = None) -> float:
        start = f"{files}import shuffledet\nmodel = shuffledet.load({weights!r}, precision={precision!r})\n"
        return python(f"{start}predict = lambda file: model.predict(file, imgsz=640){TIME_PREDICT}").answer

    def peer_predict(channels_last: bool) -> float:
        call = f"model.predict(file, imgsz=640, verbose=False, channels_last={channels_last})"
        return peer(f"{files}model = YOLO({weights!r})\npredict = lambda file: {call}{TIME_PREDICT}").answer

    compare("predict", our_predict, partial(peer_predict, False), partial(peer_predict, True))
    print(f"{'in fp32':>14} {median(our_predict('fp32') for _ in range(options.rounds)):36.4f} s")
    for imgsz in (options.imgsz, 640):
        exact, rough = (
            headline(our_val(imgsz=imgsz, precision=name, batch=1).answer) for name in ("fp32", "auto")
        )
        print(f"mAP at {imgsz} px: {exact:.4f} in fp32, and {rough:.4f} in predict's precision")

    if "val" not in options.skip:
        folder = fresh_folder("runs/val")
        settings = {"data": str(copy), "imgsz": options.imgsz, "plots": False, "project": str(folder.parent)}

        def peer_val(**more: object) -> float:
            return peer(f"YOLO({weights!r}).val(name='val', exist_ok=True, **{settings | more!r})").seconds

        compare("val", lambda: our_val().seconds, peer_val, partial(peer_val, channels_last=True))
        if "coco" not in options.skip:
            saving = (partial(peer_val, save_json=True, channels_last=layout) for layout in (False, True))
            compare("val, as COCO", lambda: our_val(**{"save-json": folder / "ours.json"}).seconds, *saving)
            print(f"the peer's mAP: {headline(score_peer(folder / 'predictions.json', copy)):.4f}")
    if "export" not in options.skip:
        compare(
            "export",
            lambda: ours("export", weights, "--out", SCRATCH / "ours.onnx").seconds,
            lambda: peer(f"YOLO({weights!r}).export(format='onnx', simplify=False)").seconds,
        )
    if "summary" not in options.skip:
        compare(
            "summary",
            lambda: ours("summary", "yolo11x").seconds,
            lambda: peer("YOLO('yolo11x.yaml').info()").seconds,
        )
        print(f"--help   {median(ours('--help').seconds for _ in range(5)):.3f} s")


if __name__ == "__main__":
    main()
