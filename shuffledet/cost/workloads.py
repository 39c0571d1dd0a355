"""What `bench` times: the code that `predict` and `train` run, called as they call it."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from shuffledet.cost.clock import Clock
from shuffledet.data.batches.letterbox import load_picture
from shuffledet.infer.detector import Detector
from shuffledet.infer.nms import Filter
from shuffledet.model.network import Network
from shuffledet.model.registry import Blocks
from shuffledet.settings.schema import Settings
from shuffledet.training.loop import Loop, RunState
from shuffledet.training.prepare import prepare

CANDIDATES = 100  # cells per image that pass the confidence threshold
DETECTIONS = 10


class Workload(NamedTuple):
    name: str
    imgsz: int
    batch: int
    precision: str
    network: Network | None  # for per-layer times
    run: Callable[[Clock], object]  # one call, with its stages clocked


def inference(name: str, detector: Detector, imgsz: int | None, batch: int, precision: str) -> Workload:
    size = detector.pick_imgsz(imgsz)
    images = np.random.default_rng(0).integers(256, size=(batch, size, size, 3), dtype=np.uint8)
    # The work after the network depends on what it finds. So that untrained and trained models are given the
    # same, the threshold is set for a fixed number of cells to pass.
    first = detector.engine.propose(detector.preprocess([load_picture(image, size) for image in images]), -1)
    scores = first.scores.amax(dim=1).sort(descending=True).values
    keep = Filter(conf=float(scores[: CANDIDATES * batch][-1]) * (1 - 1e-6), max_det=DETECTIONS)

    def run(clock: Clock) -> object:
        with clock.stage("preprocess"):
            pictures = [load_picture(image, size) for image in images]
            canvas = detector.preprocess(pictures)
        with clock.stage("network"):
            proposals = detector.engine.propose(canvas, keep.conf)
        with clock.stage("postprocess"):
            return list(detector.postprocess(proposals, pictures, keep))

    return Workload(name, size, batch, precision, getattr(detector.engine, "network", None), run)


@torch.no_grad()
def settle_norms(network: Network) -> None:
    """With its made-up norm statistics, an untrained network's signal dies, and all its cells score alike."""
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    side = 8 * network.stride
    network.train()(torch.rand(2, 3, side, side, generator=torch.Generator().manual_seed(0)))


def training(name: str, settings: Settings, blocks: Blocks, data_only: bool) -> Workload:
    """Steps as they are at full size, with mosaic."""
    job = prepare(settings.model_copy(update={"start_size": 1.0, "close_mosaic": 0.0}), blocks)
    loop, steps = Loop(job, RunState("", job.fresh)), itertools.count()
    for _ in range(min(loop.planner.steps_per_epoch, 100)):  # as after the first epoch, the images are cached
        loop.plan_step(next(steps))

    def run(clock: Clock) -> None:
        number = next(steps) % loop.schedule.steps
        with clock.stage("preprocess"):
            plan, shape = loop.plan_step(number)
            if data_only:
                loop.step.render(plan, shape)
        if not data_only:
            with clock.stage("network"):
                loop.take_step(number, plan, shape)

    return Workload(name, job.model.imgsz, loop.batch, job.settings.precision, job.model.network, run)


@contextmanager
def layer_clocks(network: Network, clock: Clock) -> Iterator[dict[str, str]]:
    """Clock each row's forward pass. Yields the clocks' names, with the block that each stands for."""
    starts: list[Any] = []
    blocks = {}
    with ExitStack() as hooks:
        for number, added, module in network.stages()[:-1]:
            name = f"{number}{'+' * added}"
            blocks[name] = type(module).__name__ if added else network.spec.rows[number].block
            hooks.push(module.register_forward_pre_hook(lambda *_: starts.append(clock.mark())))
            hooks.push(module.register_forward_hook(lambda *_, name=name: clock.add(name, starts.pop())))
        yield blocks
