"""How soon shuffledet reaches the score of a whole run of the peer, from scratch.

    python benchmarks/race.py DATA --epochs 8 12 [--model yolo11n] [--peer default tuned] [--plot FILE.png]

Times are of whole commands. Our score is the mean over seeds of runs of each length given. A peer's result is kept
in the scratch folder for as long as the machine and the versions stay the same.
"""

import argparse
import csv
import hashlib
import json
import platform
from importlib.metadata import version
from pathlib import Path
from statistics import mean

from common import (
    PEER_TRAINING,
    PEER_TUNED,
    SCRATCH,
    THREADS,
    fresh_folder,
    headline,
    ours,
    peer,
    score_peer,
    yolo_copy,
)
from matplotlib.figure import Figure

RECIPES = {"default": {"epochs": 100}, "tuned": PEER_TUNED | {"epochs": 50, "channels_last": True}}


def peer_result(data: Path, model: str, imgsz: int, device: str, recipe: str) -> dict:
    processor = [
        line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith(("model", "flags"))
    ]
    identity = (data, model, imgsz, device, RECIPES[recipe], platform.node(), processor, THREADS)
    key = hashlib.sha256(repr((identity, version("torch"), version("ultralytics"))).encode()).hexdigest()[:16]
    kept = SCRATCH / f"peer-{key}.json"
    if not kept.exists():
        copy, folder = yolo_copy(data), fresh_folder("runs/peer")
        settings = PEER_TRAINING | {"data": str(copy), "imgsz": imgsz, "device": device, "name": folder.name}
        seconds = peer(f"YOLO('{model}.yaml').train(**{settings | RECIPES[recipe]!r})").seconds
        with (folder / "results.csv").open() as file:
            rows = list(csv.DictReader(file))
        column = [name for name in rows[0] if "mAP50-95" in name][-1]
        curve = [(float(row["time"]), float(row[column])) for row in rows]
        peer(f"YOLO({str(folder / 'weights/best.pt')!r}).val(save_json=True, **{settings!r})")
        score = headline(score_peer(folder / "predictions.json", copy))
        kept.write_text(json.dumps({"seconds": seconds, "score": score, "curve": curve}))
    return json.loads(kept.read_text())


def plot(peers: dict[str, dict], points: list[tuple[int, float, float]], title: str, path: Path) -> None:
    figure = Figure(figsize=(7, 3.8), layout="constrained")
    axes = figure.subplots()
    for (recipe, result), colour in zip(peers.items(), ("#777777", "#d08a2e"), strict=False):
        axes.plot(
            *zip(*result["curve"], strict=True),
            color=colour,
            alpha=0.6,
            label=f"Ultralytics, {recipe}: its log",
        )
        axes.plot(
            result["seconds"], result["score"], "s", color=colour, label=f"Ultralytics, {recipe}: whole run"
        )
        axes.axhline(result["score"], color=colour, linestyle=":", linewidth=1)
    axes.plot(
        [p[1] for p in points], [p[2] for p in points], "o-", color="#1565c0", label="shuffledet: whole runs"
    )
    for epochs, seconds, score in points:
        axes.annotate(
            f"{epochs} epochs", (seconds, score), xytext=(6, 6), textcoords="offset points", fontsize=8
        )
    axes.set(xlabel="seconds", ylabel="mAP50-95", title=title, xlim=0, ylim=(0, 1.12 * axes.get_ylim()[1]))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--epochs", type=int, nargs="*", default=[])
    parser.add_argument("--model", default="yolo11n")
    parser.add_argument("--imgsz", type=int, default=320)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--peer", nargs="*", choices=RECIPES, default=list(RECIPES))
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()

    peers = {
        name: peer_result(options.data, options.model, options.imgsz, options.device, name)
        for name in options.peer
    }
    for name, result in peers.items():
        print(f"peer, {name}: {result['score']:.4f} in {result['seconds']:.0f} s", flush=True)
    points = []
    for epochs in sorted(options.epochs):
        flags = [
            "--model",
            options.model,
            "--data",
            options.data,
            "--imgsz",
            options.imgsz,
            "--device",
            options.device,
        ]
        runs = [
            ours(
                "train",
                *flags,
                "--epochs",
                epochs,
                "--seed",
                seed,
                "--out",
                fresh_folder("runs/race"),
                "--json",
            )
            for seed in range(options.seeds)
        ]
        scores, seconds = [headline(run.answer) for run in runs], mean(run.seconds for run in runs)
        points.append((epochs, seconds, mean(scores)))
        each = ", ".join(f"{score:.4f}" for score in scores)
        print(f"shuffledet, {epochs} epochs: {mean(scores):.4f} ({each}) in {seconds:.0f} s", flush=True)
    for name, result in peers.items():
        soonest = next((seconds for _, seconds, score in points if score >= result["score"]), None)
        print(
            f"the {name} peer's score: "
            + (f"{result['seconds'] / soonest:.1f}× sooner" if soonest else "not reached")
        )
    if options.plot:
        plot(
            peers,
            points,
            f"{options.model} on {options.data.stem}, from scratch at {options.imgsz} px",
            options.plot,
        )


if __name__ == "__main__":
    main()
