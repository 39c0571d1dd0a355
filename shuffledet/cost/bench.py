"""`bench`: latency, throughput and memory, for several models side by side."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shuffledet.arguments import listed
from shuffledet.cost.clock import Clock, peak_memory
from shuffledet.cost.workloads import Workload, inference, layer_clocks, settle_norms, training
from shuffledet.engines.pytorch import TorchEngine
from shuffledet.errors import InputError, suggest
from shuffledet.fast.allocator import keep_freed_memory
from shuffledet.hardware import current, describe, memory_advice, pick_device, pick_precision
from shuffledet.infer.detector import Detector, load
from shuffledet.model.plugins import load_plugins
from shuffledet.settings.config import gather_settings
from shuffledet.settings.paths import with_code
from shuffledet.weights.loading import exported_format, is_weights, open_model

MODES = ("infer", "train", "data")
SECONDS_PER_MODEL = 2.0
CALLS_TO_RECORD = 12  # before a graph is in use
MIN_RUNS, MAX_RUNS = 10, 1000


@dataclass(frozen=True)
class Timing:
    """Times are in milliseconds, for a whole batch. The stages' are medians."""

    model: str
    imgsz: int
    batch: int
    precision: str
    runs: int
    median_ms: float
    p95_ms: float
    preprocess_ms: float
    network_ms: float
    postprocess_ms: float
    images_per_second: float
    extra_ms: float  # over the first model: the median of the differences, round by round
    peak_memory_mb: float
    layers: list[dict[str, Any]] | None


@dataclass(frozen=True)
class Benchmark:
    device: str
    hardware: str
    torch: str
    mode: str
    results: list[Timing]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def bench(
    *models: str | Path | Sequence[str | Path],
    mode: str = "infer",
    attention: str | Sequence[str] | None = None,
    backbone: str | None = None,
    scale: str | None = None,
    nc: int | None = None,
    imgsz: int | None = None,
    batch: int | None = None,
    precision: str | None = None,
    device: str = "auto",
    layers: bool = False,
    graph: bool = False,
    runs: int | None = None,
    warmup: int = 3,
    data: str | Path | None = None,
    plugin: Sequence[str | Path] = (),
) -> Benchmark:
    """Time each model with each `attention`. With no model, it is yolo11n without and with ShuffleAttention."""
    if mode not in MODES:
        raise InputError(f"unknown mode '{mode}'; {suggest(mode, MODES)}")
    if min(1 if batch is None else batch, 1 if runs is None else runs) < 1 or warmup < 0:
        raise InputError("--batch and --runs must be 1 or more, and --warmup 0 or more")
    if data and mode == "infer":
        raise InputError("--data is for --mode train and --mode data")
    blocks = load_plugins(with_code(plugin, listed(models)))
    names, variants = list(map(str, listed(models))), listed(attention)
    if not names:
        names, variants = ["yolo11n"], list(dict.fromkeys(["none", *(variants or ["shuffle"])]))
    if any(map(exported_format, names)):  # so that all run alike
        precision, device = precision or "fp32", "cpu" if device == "auto" else device
    chosen = pick_device(device)

    def workload(name: str, variant: str | None) -> Workload:
        title = "+".join(part for part in (name, backbone, variant) if part and part != "none")
        if mode != "infer":
            flags = {"model": name, "attention": variant, "scale": scale, "nc": nc, "imgsz": imgsz}
            flags |= {"batch": batch, "data": str(data or "shapes"), "device": device, "precision": precision}
            settings = gather_settings(None, flags | {"backbone": backbone, "graph": graph})
            return training(title, settings, blocks, data_only=mode == "data")
        number_format = pick_precision(precision, chosen)
        if exported_format(name) and not (variant or backbone or scale or nc):
            detector = load(name, device=str(chosen), precision=precision, graph=graph)
            return inference(title, detector, imgsz, batch or 1, "fp32")
        model = open_model(name, scale, nc, variant, backbone, blocks)
        if not is_weights(name):
            settle_norms(model.network)
        detector = Detector(TorchEngine(model, chosen, number_format, graph))
        return inference(title, detector, imgsz, batch or 1, number_format)

    with memory_advice(batch or (1 if mode == "infer" else 8)):
        workloads = [workload(name, variant) for name in names for variant in variants or [None]]
        results = measure(workloads, chosen, runs, warmup + CALLS_TO_RECORD * graph, layers)
    return Benchmark(str(chosen), describe(chosen), torch.__version__, mode, results)


@keep_freed_memory()
def measure(
    workloads: Sequence[Workload],
    device: torch.device,
    runs: int | None = None,
    warmup: int = 3,
    layers: bool = False,
) -> list[Timing]:
    for workload in workloads:
        _repeat(workload, Clock(device), warmup)

    # Models take turns, so that a machine that warms up or slows down does so for all of them.
    clocks = [Clock(device) for _ in workloads]
    turns = list(zip(workloads, clocks, strict=True))
    deadline = time.monotonic() + SECONDS_PER_MODEL * len(workloads)
    for done in range(runs or MAX_RUNS):
        if not runs and done >= MIN_RUNS and time.monotonic() > deadline:
            break
        for workload, clock in turns[::-1] if done % 2 else turns:
            _repeat(workload, clock, 1)

    results = []
    for workload, clock in turns:
        calls = np.array(clock.times["call"])
        timing = Timing(
            model=workload.name,
            imgsz=workload.imgsz,
            batch=workload.batch,
            precision=workload.precision,
            runs=len(calls),
            median_ms=clock.median("call"),
            p95_ms=float(np.percentile(calls, 95)),
            preprocess_ms=clock.median("preprocess"),
            network_ms=clock.median("network"),
            postprocess_ms=clock.median("postprocess"),
            images_per_second=1000 * workload.batch / clock.median("call"),
            extra_ms=float(np.median(calls - clocks[0].times["call"])),
            peak_memory_mb=peak_memory(device, partial(_repeat, workload, Clock(device), 1)),
            layers=_layer_times(workload, device, min(len(calls), 30)) if layers else None,
        )
        results.append(timing)
    return results


def _layer_times(workload: Workload, device: torch.device, runs: int) -> list[dict[str, Any]]:
    """Measured apart from the totals, since the clocks themselves take time."""
    if workload.network is None:
        raise InputError(f"{workload.name}: --layers needs weights or a model file, not ONNX")
    clock, spec = Clock(device), workload.network.spec
    with layer_clocks(workload.network, clock) as blocks:
        _repeat(workload, clock, runs)
    rows = [{"row": name, "block": block, "ms": clock.median(name)} for name, block in blocks.items()]
    rest = clock.median("network") - sum(map(clock.median, blocks))
    block = spec.rows[-1].block + (", loss, backward and update" if workload.network.training else "")
    return [*rows, {"row": str(len(spec.rows) - 1), "block": block, "ms": max(rest, 0)}]


def _repeat(workload: Workload, clock: Clock, times: int) -> None:
    for _ in range(times):
        with current(clock.device), clock.call():
            workload.run(clock)
