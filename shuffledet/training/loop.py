"""The training loop."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from shuffledet import fast
from shuffledet.data.batches.cache import ImageCache
from shuffledet.data.batches.plan import Plan, Planner, canvas_shape
from shuffledet.engines.pytorch import TorchEngine
from shuffledet.errors import InputError, RunError
from shuffledet.fast import graph
from shuffledet.infer.detector import Detector
from shuffledet.infer.evaluator import Evaluator, scoring_filter
from shuffledet.logs import log
from shuffledet.metrics.scores import Evaluation, score
from shuffledet.objective.box_losses import BoxLoss
from shuffledet.settings.schema import seconds
from shuffledet.structures import Detections
from shuffledet.training.folder import RunFolder, resume_advice
from shuffledet.training.pace import PICTURES_SECONDS, Forecast, Pace
from shuffledet.training.prepare import Job, freeze
from shuffledet.training.ranks import ALONE, Ranks
from shuffledet.training.reuse import reused
from shuffledet.training.schedule import Schedule
from shuffledet.training.step import Step
from shuffledet.weights.checkpoint import Model, save_checkpoint

MAX_FAILURES = 10  # non-finite steps in a row
NORM_MOMENTUM = 0.1
SAVE_INTERVAL = 600  # seconds; an epoch that takes longer is also saved on the way
GPU_SAVE_GAP = 10  # seconds, at least


@dataclass
class RunState:
    """How far a run has come. It is saved inside the checkpoint, so the two never disagree."""

    data: str  # the dataset's fingerprint
    fresh: list[str]
    teacher: str | None = None  # its digest
    step: int = 0
    seconds: float = 0.0
    history: list[dict[str, Any]] = field(default_factory=list)  # the rows of metrics.csv
    best_epoch: int | None = None
    best_fitness: float = -1.0
    steps: int | None = None  # the length of a run with a --time, as last revised


class Progress(NamedTuple):
    epoch: int
    epochs: int
    done: float  # the share of the run's work
    seconds_left: float
    losses: dict[str, float]  # this epoch's means so far
    row: dict[str, Any] | None = None  # of metrics.csv, when an epoch has just ended


class Validation(NamedTuple):
    evaluation: Evaluation
    detections: list[Detections]


class Loop:
    def __init__(self, job: Job, state: RunState, ranks: Ranks = ALONE) -> None:
        settings, network = job.settings, job.model.network.to(job.device)
        self.job, self.state, self.ranks = job, state, ranks
        self.batch, imgsz = settings.batch, job.model.imgsz
        if self.batch < ranks.count:
            raise InputError(
                f"--batch {self.batch} is the total, so it cannot be shared among {ranks.count} ranks"
            )
        freeze(job)
        train, val = (
            job.teacher.samples if job.teacher else job.dataset.splits["train"],
            job.dataset.splits["val"],
        )
        reading = imgsz, job.device, settings.workers, settings.cache, settings.pixels
        key = job.dataset.source, state.data, state.teacher, network.has_masks, *reading
        cache = reused("training images", key, lambda: ImageCache(train, *reading))
        if settings.graph and not (job.device.type == "cuda" and cache.keep and ranks.count == 1):
            raise InputError("graph=true needs one CUDA device, and training images that fit in its memory")
        self.planner = Planner(
            cache, self.batch, settings.seed, network.has_masks, ranks.share, settings.skip_ignored
        )
        steps = state.steps or settings.epochs * self.planner.steps_per_epoch
        box_loss = BoxLoss(settings, job.device, steps, job.blocks)
        self.step = Step(
            network, settings, state.fresh, ranks, job.teacher.maps if job.teacher else None, box_loss
        )
        self.ema = replace(job.model, network=self.step.ema)
        self._captured = graph.CapturedStep(self.step) if settings.graph and fast.enabled() else None
        self._compiles, self.planner.steady = settings.compile, settings.graph
        self.schedule = Schedule(settings, steps, canvas_shape(train, imgsz, network.stride), network.stride)
        evaluator = partial(Evaluator, val[ranks.share], imgsz, self.batch, reuse=settings.cache is not False)
        self.evaluator = reused("validation images", (*key, self.batch), evaluator)
        self.keep = scoring_filter(val)
        self.validations: dict[int | None, Validation] = {}  # of the best epoch and the latest
        self._rates = torch.zeros(2, device=job.device)
        self._origin = time.monotonic()
        self._scoring_seconds: float | None = None
        norms = (
            (name, module) for name, module in network.named_modules() if isinstance(module, nn.BatchNorm2d)
        )
        self._fresh_norms = [norm for name, norm in norms if f"{name}.weight" in state.fresh]

    @property
    def epochs(self) -> int:
        return -(-self.schedule.steps // self.planner.steps_per_epoch)

    def run(self, folder: RunFolder, started: float, on_progress: Callable[[Progress], None]) -> None:
        """Train to the end. `started` is the clock's reading when this process took up the run."""
        state, schedule, per_epoch = self.state, self.schedule, self.planner.steps_per_epoch
        self._origin = started - state.seconds
        if not state.history and (not self.epochs or self.job.knows_a_class):  # then it may stay the best
            on_progress(Progress(0, self.epochs, 0, 0, {}, self.end_epoch(0, {}, folder)))
        saved, work, limit = time.monotonic(), schedule.work(state.step), self.job.settings.time
        pace, forecast = Pace(self._origin + seconds(limit), work) if limit else None, Forecast(work)
        # A transformer's weights take too long to write after every epoch, and a GPU's epochs are too short.
        gap = 60 if self.step.network.has_vit else 0 if self.job.device.type == "cpu" else GPU_SAVE_GAP
        with deferred_interrupts(self.ranks) as interrupted:
            while state.step < schedule.steps:
                self.take_step(state.step, *self.plan_step(state.step))
                state.step += 1
                # Reading the losses makes a GPU's host wait, so there it is done rarely.
                if self._ends_epoch() or self.job.device.type == "cpu" or state.step % 25 == 0:
                    losses, epoch = self._read_losses(folder), -(-state.step // per_epoch)
                    if pace:
                        self._keep_pace(pace)
                    row = self.end_epoch(epoch, losses, folder) if self._ends_epoch() else None
                    done = schedule.work(state.step)
                    on_progress(Progress(epoch, self.epochs, done, forecast.seconds_left(done), losses, row))
                is_due = time.monotonic() >= saved + (gap if self._ends_epoch() else SAVE_INTERVAL)
                if is_due or interrupted.is_set() or state.step == schedule.steps:
                    self.save(folder)
                    saved = time.monotonic()
                if interrupted.is_set():
                    log.warning(resume_advice("train", folder.path, self.job.settings.plugin))
                    raise KeyboardInterrupt
        if not self.epochs:
            self.save(folder)

    def _ends_epoch(self) -> bool:
        return self.state.step % self.planner.steps_per_epoch == 0 or self.state.step == self.schedule.steps

    def _keep_pace(self, pace: Pace) -> None:
        """Revise the run's length by the leader's clock, leaving time for the last validation."""
        step, work = self.state.step, self.ranks.from_leader(pace.advance)
        # By now it finds about as much as it will. A transformer's time is long, whatever is found.
        if (work > 0.2 or self.step.network.has_vit) and self._scoring_seconds is None:
            self._scoring_seconds = self._time_scoring()
        pace.reserve = PICTURES_SECONDS + (self._scoring_seconds or 0)
        self.schedule.revise(step, work)
        self.state.steps = self.schedule.steps

    def _time_scoring(self) -> float:
        """The seconds that a validation will take, judged from a few of its images."""
        samples, detector = self.evaluator.samples, Detector(TorchEngine(self.ema, self.job.device))
        few = samples[:: len(samples) // 12 + 1]
        evaluator, began = Evaluator(few, self.ema.imgsz, self.batch), time.monotonic()
        score(few, evaluator.detect(detector, self.keep), self.ema.names)
        return (time.monotonic() - began) * len(samples) / max(len(few), 1)

    def plan_step(self, number: int) -> tuple[Plan, tuple[int, int]]:
        """The host's part of a step, and the shape of its canvas."""
        augmentation = self.schedule.augmentation(number)
        plan = self.planner.plan(number, augmentation)
        following, *_ = self.planner.images(number + 1, self.schedule.augmentation(number + 1))
        self.planner.cache.prefetch(following.ravel().tolist())
        return plan, augmentation.shape

    def take_step(self, number: int, plan: Plan, shape: tuple[int, int]) -> None:
        seed_generators(self.job.device, self.job.settings.seed, number)
        # A plain mean at first, or the made-up starting statistics would linger.
        for norm in self._fresh_norms:
            norm.momentum = max(1 / (number + 1), NORM_MOMENTUM)
        lr = self._rates[0].fill_(self.schedule.lr(number))
        ema_weight = self._rates[1].fill_(self.schedule.ema_weight(number))
        step: Callable[..., None] = self.step
        if number >= 1 / NORM_MOMENTUM:  # a graph and the compiler both take the momentum for a constant
            if self._compiles:
                self.step.compile()
                self._compiles = False
            if self._captured and not graph.is_watched(self.step.network):
                step = self._captured
        try:
            step(plan, shape, lr, ema_weight, self.schedule.due(number))
        except ValueError as error:
            if "more than 1 value per channel" not in str(error):
                raise
            raise InputError(
                "a batch norm is given one value a channel; use a larger --batch or --imgsz"
            ) from error

    def end_epoch(self, epoch: int, losses: dict[str, float], folder: RunFolder) -> dict[str, Any]:
        state = self.state
        row: dict[str, Any] = {
            "epoch": epoch,
            "lr": self.schedule.lr(state.step - 1) if epoch else None,
            **losses,
        }
        if state.step == self.schedule.steps or epoch % self.job.settings.val_every == 0:
            began, validation = time.monotonic(), self.validate(self.ema)
            self._scoring_seconds = time.monotonic() - began
            fitness = 0.0
            for kind, scores in (("box", validation.evaluation.box), ("mask", validation.evaluation.mask)):
                if scores:
                    row |= {f"{kind}_map": scores.map, f"{kind}_map50": scores.map50}
                    fitness += scores.map or 0
            if fitness >= state.best_fitness:
                state.best_epoch, state.best_fitness = epoch, fitness
                if self.ranks.leads:
                    save_checkpoint(folder.best, self.ema)
            self.validations = {e: o for e, o in self.validations.items() if e == state.best_epoch} | {
                epoch: validation
            }
        state.history.append(row | {"seconds": round(time.monotonic() - self._origin, 3)})
        for total in self.step.totals.values():
            total.zero_()
        return state.history[-1]

    def validate(self, model: Model) -> Validation:
        detector = Detector(TorchEngine(model, self.job.device))
        detections = self.ranks.merge(self.evaluator.detect(detector, self.keep))
        return Validation(score(self.job.dataset.splits["val"], detections, model.names), detections)

    def save(self, folder: RunFolder) -> None:
        finished = self.state.step == self.schedule.steps
        # In the middle of a run of failures, the checkpoint on disk is the last good one.
        if self.ranks.leads and (finished or self.step.failures < 2):
            self.state.seconds = time.monotonic() - self._origin
            save_checkpoint(
                folder.last, self.ema, asdict(self.state), None if finished else self.step.state()
            )
            folder.write_metrics(self.state.history)

    def _read_losses(self, folder: RunFolder) -> dict[str, float]:
        if (failures := int(self.step.failures)) >= min(MAX_FAILURES, max(self.schedule.steps // 2, 2)):
            kept = f"; the last good checkpoint is {folder.last}" if folder.last.exists() else ""
            raise RunError(
                f"{failures} steps in a row were not finite; try a lower --lr, or check your module{kept}"
            )
        totals = dict(zip(self.step.totals, torch.stack([*self.step.totals.values()]).tolist(), strict=True))
        steps = totals.pop("steps")
        return {name: total / steps for name, total in totals.items() if steps}


def seed_generators(device: torch.device, seed: int, step: int) -> None:
    """So that dropout in a user's module is a function of the step, too."""
    generator = (
        torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    )
    generator.manual_seed(hash((seed, step)) % 2**32)


@contextmanager
def deferred_interrupts(ranks: Ranks) -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM set a flag, so that the step can finish and be saved. A second one acts at once."""
    interrupted = threading.Event()

    def handle(*_: object) -> None:
        if interrupted.is_set():
            raise KeyboardInterrupt
        interrupted.set()

    # Ranks would hear a signal at different steps, so they just stop, and resume from the last epoch.
    listens = ranks.count == 1 and threading.current_thread() is threading.main_thread()
    previous = {kind: signal.signal(kind, handle) for kind in (signal.SIGINT, signal.SIGTERM) if listens}
    try:
        yield interrupted
    finally:
        for kind, handler in previous.items():
            signal.signal(kind, handler)
