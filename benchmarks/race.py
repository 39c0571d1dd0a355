"""How soon shuffledet reaches the score of a whole run of the peer, from scratch or from the same start.

    python benchmarks/race.py DATA --epochs 6 10 [--long 40] [--model yolo11n | --weights FILE.pt]
        [--backbone resnet18] [--peer-scores DEFAULT TUNED]

Times are of whole commands. Our score is the mean over seeds at each of --epochs, up to the first that passes both of
the peer's; --long is one more run, of one seed. The peer's results are kept in the scratch folder for as long as the
machine and the versions stay the same.

The peer's whole runs take hours. If their scores are known, --peer-scores stops each after two epochs, one with
mosaic and one without, and projects a low time: its start-up, every epoch as quick as the quicker, and no validation.
--published-scores does the same with the scores in docs/performance.md.
"""

import argparse
import hashlib
import json
import platform
import shutil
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
    peer_device,
    peer_epochs,
    score_peer,
    yolo_copy,
)
from peer_backbone import NAMES, write_start

RECIPES = {"default": {"epochs": 100}, "tuned": PEER_TUNED | {"epochs": 50}}
PAGE = Path(__file__).parents[1] / "docs/performance.md"


def published_scores(dataset: str) -> list[float]:
    """The peer's score with each of RECIPES, from the page's table of races."""
    section = PAGE.read_text(encoding="utf-8").split("## Time to equal accuracy")[1].split("\n## ")[0]
    rows = [line.split("|") for line in section.splitlines() if line.startswith(("| run ", "| the peer"))]
    for title, *cells in zip(*rows, strict=True):
        if f"`{dataset}`" in title:
            return [float(cell.split(",")[0]) for cell in cells]
    raise SystemExit(f"{PAGE} has no scores for {dataset}; give --peer-scores")


def start_of(options: argparse.Namespace) -> str:
    return str(options.start or f"{options.model}.yaml")


def recipe_of(options: argparse.Namespace, recipe: str) -> dict:
    return RECIPES[recipe] | ({"pretrained": True, "epochs": options.peer_epochs} if options.start else {})


def peer_result(options: argparse.Namespace, recipe: str, known_score: float | None) -> dict:
    processor = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("flags")]
    machine = (platform.node(), processor, THREADS, version("torch"), version("ultralytics"))
    task = (
        options.data,
        start_of(options),
        options.imgsz,
        options.device,
        recipe_of(options, recipe),
        known_score,
    )
    kept = SCRATCH / f"peer-{hashlib.sha256(repr((machine, task)).encode()).hexdigest()[:16]}.json"
    if kept.exists():
        return json.loads(kept.read_text())

    copy, folder = yolo_copy(options.data), fresh_folder("runs/peer")
    shared = PEER_TRAINING | {
        "data": str(copy),
        "imgsz": options.imgsz,
        "name": "peer",
        **peer_device(options.device),
    }
    settings = shared | recipe_of(options, recipe)
    if known_score is None:
        seconds = peer(f"YOLO({start_of(options)!r}).train(**{settings!r})").seconds
        name = "-".join(
            [options.data.stem, options.model]
            + ["finetuned"] * bool(options.start)
            + [recipe] * (recipe != "default")
        )
        weights = shutil.copyfile(folder / "weights/best.pt", SCRATCH / f"{name}.pt")
        peer(f"YOLO({str(weights)!r}).val(save_json=True, **{shared!r})")
        result = {"score": headline(score_peer(folder / "predictions.json", copy)), "seconds": seconds}
    else:
        start = peer_epochs(
            options.model, settings | {"val": False, "close_mosaic": settings["epochs"] - 1}, 2
        )
        seconds = start.seconds - sum(start.answer) + settings["epochs"] * min(start.answer)
        result = {"score": known_score, "seconds": seconds}
    result |= {"projected": known_score is not None}
    kept.write_text(json.dumps(result))
    return result


def our_result(options: argparse.Namespace, epochs: int, seeds: int) -> dict:
    keys = "weights" if options.weights else "model", "backbone", "data", "imgsz", "device"
    flags = {key: getattr(options, key) for key in keys if getattr(options, key)}
    runs = [
        ours(
            "train",
            "--json",
            *(f"--set={pair}" for pair in options.set),
            **flags,
            epochs=epochs,
            seed=seed,
            out=fresh_folder(f"runs/{options.data.stem}-{epochs}-{seed}"),
        )
        for seed in range(seeds)
    ]
    scores, seconds = [headline(run.answer) for run in runs], mean(run.seconds for run in runs)
    each = ", ".join(f"{score:.4f}" for score in scores)
    print(f"shuffledet, {epochs} epochs: {mean(scores):.4f} ({each}) in {seconds:.0f} s", flush=True)
    return {"epochs": epochs, "score": mean(scores), "scores": scores, "seconds": seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).resolve())
    parser.add_argument("--epochs", type=int, nargs="*", default=[])
    parser.add_argument("--long", type=int, metavar="EPOCHS")
    parser.add_argument("--model", default="yolo11n")
    start = parser.add_mutually_exclusive_group()
    start.add_argument("--weights", type=lambda path: Path(path).resolve())
    start.add_argument("--backbone", choices=NAMES)
    parser.add_argument("--peer-epochs", type=int, default=50, help="with --weights or --backbone")
    parser.add_argument("--imgsz", type=int, default=320)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--set", action="append", default=[], help="a setting for shuffledet")
    parser.add_argument("--peer-scores", type=float, nargs=2, default=[None, None])
    parser.add_argument("--published-scores", action="store_true")
    options = parser.parse_args()
    if (options.weights or options.backbone) and (options.published_scores or any(options.peer_scores)):
        parser.error("the known scores are from scratch, so they cannot go with --weights or --backbone")
    options.start = write_start(options.model, options.backbone) if options.backbone else options.weights
    if options.weights:
        options.model = options.weights.stem
    known = published_scores(options.data.stem) if options.published_scores else options.peer_scores

    peers = {}
    for recipe, score in zip(RECIPES, known, strict=True):
        peers[recipe] = result = peer_result(options, recipe, score)
        print(
            f"peer, {recipe}: {result['score']:.4f} in {'a projected ' * result['projected']}{result['seconds']:.0f} s",
            flush=True,
        )

    points = []
    for epochs in sorted(options.epochs):
        points.append(our_result(options, epochs, options.seeds))
        if all(points[-1]["score"] >= result["score"] for result in peers.values()):
            break
    for recipe, result in peers.items():
        soonest = next((point["seconds"] for point in points if point["score"] >= result["score"]), None)
        verdict = (
            f"{result['seconds'] / soonest:.1f}× sooner than its whole run" if soonest else "not reached"
        )
        print(f"the {recipe} peer's score: {verdict}", flush=True)
    if options.long:
        points.append(our_result(options, options.long, 1))
        gain, share = (
            points[-1]["score"] - peers["default"]["score"],
            points[-1]["seconds"] / peers["default"]["seconds"],
        )
        print(f"{gain:+.4f} on the default peer, in {share:.2f} of its time")
    title = f"{options.data.stem}, {options.model}"
    race = {"title": title, "peers": peers, "ours": points}
    (SCRATCH / f"{'finetuning' if options.start else 'race'}-{options.data.stem}.json").write_text(
        json.dumps(race, indent=1)
    )


if __name__ == "__main__":
    main()
