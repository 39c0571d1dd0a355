"""What the side-by-side scripts share. The peer, Ultralytics, only ever runs in a process of its own."""

import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
import numpy as np

import shuffledet
from shuffledet.data.dataset import load_dataset

SCRATCH = Path(os.environ.get("SHUFFLEDET_SCRATCH", Path(__file__).parent / "scratch")).resolve()
THREADS = int(os.environ.get("OMP_NUM_THREADS", os.cpu_count() or 1))
SHUFFLEDET = Path(sys.executable).with_name("shuffledet")
# pip has compiled the peer's modules, but does not compile an editable install's.
compileall.compile_dir(shuffledet.__path__[0], quiet=1)

# Left alone, the peer keeps one core free, which on a small machine would flatter every ratio.
PEER_START = f"""
import json, time, torch
from ultralytics import YOLO
from ultralytics.utils import torch_utils
torch_utils.NUM_THREADS = {THREADS}
torch.set_num_threads({THREADS})
"""
PEER_TRAINING = {"pretrained": False, "plots": False, "project": str(SCRATCH / "runs"), "exist_ok": True}
PEER_TUNED = {"optimizer": "AdamW", "lr0": 0.004, "momentum": 0.9, "nbs": 16, "cache": "ram"}
PEER_TUNED |= {"warmup_epochs": 1, "warmup_bias_lr": 0, "channels_last": True}


def peer_device(device: str) -> dict[str, Any]:
    """With the peer's quickest settings there."""
    on_a_gpu = {"amp": "bf16", "cache": "ram", "workers": THREADS, "deterministic": False}
    return {"device": device} | ({} if device == "cpu" else on_a_gpu)


class Run(NamedTuple):
    seconds: float
    megabytes: float  # the process's peak
    output: str

    @property
    def answer(self) -> Any:
        """The JSON on its last line."""
        return json.loads(self.output.splitlines()[-1])


def environment() -> dict[str, str]:
    fonts = SCRATCH / "config" / "Ultralytics"
    fonts.mkdir(parents=True, exist_ok=True)
    for name in ("Arial.ttf", "Arial.Unicode.ttf"):  # or the peer tries to download them
        shutil.copyfile(Path(matplotlib.get_data_path()) / "fonts/ttf/DejaVuSans.ttf", fonts / name)
    settings = {"YOLO_OFFLINE": "1", "YOLO_AUTOINSTALL": "false", "YOLO_CONFIG_DIR": str(fonts.parent)}
    # shuffledet asks glibc to keep freed memory. These do the same for the peer.
    settings |= dict.fromkeys(("MALLOC_MMAP_THRESHOLD_", "MALLOC_TRIM_THRESHOLD_"), str(2**30))
    return os.environ | settings | {"OMP_NUM_THREADS": str(THREADS)}


def run(*command: object) -> Run:
    """Time a whole command."""
    variables = environment()
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        process = subprocess.Popen(
            list(map(str, command)), stdout=output, stderr=errors, env=variables, cwd=SCRATCH
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        output.seek(0)
        errors.seek(0)
        if status:
            sys.exit(f"{command} failed:\n{errors.read()[-3000:]}")
        return Run(seconds, usage.ru_maxrss / 1024, output.read())


def python(code: str) -> Run:
    return run(sys.executable, "-c", code)


def peer(code: str) -> Run:
    return python(PEER_START + code)


def peer_epochs(model: str, settings: dict[str, Any], count: int) -> Run:
    """Stop a run after `count` epochs. The answer is the seconds that each spent in training."""
    return peer(f"""
import os
model, times = YOLO("{model}.yaml"), []
def note(_):
    times.append(time.perf_counter())
    if len(times) == {2 * count}:
        print("\\n" + json.dumps([end - start for start, end in zip(times[::2], times[1::2])]), flush=True)
        os._exit(0)
model.add_callback("on_train_epoch_start", note)
model.add_callback("on_train_epoch_end", note)
model.train(**{settings!r})
""")


def ours(*arguments: object, **flags: object) -> Run:
    return run(
        SHUFFLEDET,
        *arguments,
        *(f"--{k}" if value is True else f"--{k}={value}" for k, value in flags.items()),
    )


def fresh_folder(name: str) -> Path:
    shutil.rmtree(SCRATCH / name, ignore_errors=True)
    return SCRATCH / name


def yolo_copy(data: Path, images: int | None = None) -> Path:
    """The dataset in the one format that the peer reads, in a folder where it may write its caches."""
    dataset, root = load_dataset(data, ["train", "val"]), fresh_folder(f"data/{data.stem}")
    for split, samples in dataset.splits.items():
        for kind in ("images", "labels"):
            (root / kind / split).mkdir(parents=True)
        for sample in samples[:images]:
            shutil.copyfile(sample.file, root / "images" / split / sample.file.name)
            lines = []
            for index in np.flatnonzero(~sample.ignored):
                first, last = sample.boxes[index].reshape(2, 2)
                outline = sample.outlines[index] if sample.outlines else None
                points = (
                    np.concatenate(outline)
                    if isinstance(outline, list)
                    else np.array([(first + last) / 2, last - first])
                )
                numbers = (points / (sample.width, sample.height)).clip(0, 1).ravel()
                lines.append(" ".join(map(str, [sample.classes[index], *numbers])))
            (root / "labels" / split / f"{sample.file.stem}.txt").write_text("\n".join(lines))
    description = {"path": str(root), "train": "images/train", "val": "images/val", "names": dataset.names}
    (root / "data.yaml").write_text(json.dumps(description))
    return root / "data.yaml"


def score_peer(results: Path, data: Path) -> dict[str, Any]:
    """COCO's scores for what the peer's `save_json` wrote, whose classes count from 1."""
    entries = [entry | {"category_id": entry["category_id"] - 1} for entry in json.loads(results.read_text())]
    renumbered = results.with_name("renumbered.json")
    renumbered.write_text(json.dumps(entries))
    return ours("val", "--predictions", renumbered, "--data", data, "--json").answer


def headline(scores: dict[str, Any]) -> float:
    return scores.get("mask", scores["box"])["map"]
