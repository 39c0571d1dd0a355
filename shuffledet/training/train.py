"""`train`: starts or resumes a run, and writes its folder."""

import copy
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from shuffledet.data.batches.augment import render
from shuffledet.data.splits.saved import SavedSplit, save_split, saved_with
from shuffledet.errors import InputError, counted
from shuffledet.fast.allocator import keep_freed_memory
from shuffledet.files import write_text
from shuffledet.hardware import current, describe, memory_advice, pick_device, pick_precision
from shuffledet.logs import log, transcribed
from shuffledet.metrics.scores import Evaluation
from shuffledet.model.plugins import load_plugins
from shuffledet.model.registry import Blocks
from shuffledet.report.run import draw_batch, draw_results
from shuffledet.runs import new_folder
from shuffledet.settings.config import dump_settings, gather_settings
from shuffledet.settings.paths import portable
from shuffledet.settings.schema import Resolved, Role, Settings, keys, seconds
from shuffledet.training.folder import RunFolder, locked
from shuffledet.training.loop import Loop, Progress, RunState
from shuffledet.training.prepare import Job, fingerprint, prepare, read_data, settle
from shuffledet.training.ranks import ALONE, Ranks, join
from shuffledet.training.records import event_writer, recording
from shuffledet.training.teacher import open_teacher
from shuffledet.weights.checkpoint import Model, read_checkpoint

STEPS_SHARE = 0.85  # of a --time; the rest goes to starting, validating and saving
_RUNNING = threading.Lock()


@dataclass(frozen=True, slots=True)
class TrainResult(Evaluation):
    """The best epoch's scores, and where to find the run."""

    out: Path
    best: Path
    last: Path
    best_epoch: int
    epochs: int
    seconds: float

    def to_json(self) -> dict[str, Any]:
        paths = {"out": str(self.out), "best": str(self.best), "last": str(self.last)}
        counts = {"best_epoch": self.best_epoch, "epochs": self.epochs, "seconds": self.seconds}
        return Evaluation.to_json(self) | paths | counts


@transcribed()  # from the start, since reading --cfg has things to say
def train(
    model: str | Path | None = None,
    data: str | Path | None = None,
    *,
    cfg: str | Path | None = None,
    resume: str | Path | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    started: float | None = None,
    **flags: Any,
) -> TrainResult:
    """Train a model. Any of `Settings` may be a keyword, and overrides the file `cfg`.

    `started` is the reading of `time.monotonic` from which the run's time counts; by default, now.
    """
    settings = gather_settings(cfg, flags | {"model": model, "data": data})
    if settings.time and settings.epochs is not None:
        raise InputError("give --time or --epochs, and not both")
    with join(settings.device) as ranks:
        if resume is not None:
            settings = _resumed_settings(RunFolder(resume), settings, ranks)
        repeated = resume or (cfg if cfg and Path(cfg).name == "config.yaml" else None)
        drawn = ranks.from_leader(lambda: saved_with(repeated) if repeated else None)
        return run(settings, resume is not None, on_progress, ranks, drawn=drawn, started=started)


def run(
    settings: Settings,
    resume: bool = False,
    on_progress: Callable[[Progress], None] | None = None,
    ranks: Ranks = ALONE,
    pictures: bool = True,
    drawn: SavedSplit | None = None,
    started: float | None = None,
) -> TrainResult:
    started = started or time.monotonic()
    if not settings.out and int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)):
        raise InputError("with --max-restarts, give --out, so that a restarted job finds its checkpoint")
    device, blocks = pick_device(settings.device), load_plugins(settings.plugin)
    with _alone_in_this_process(), keep_freed_memory(), current(device), ExitStack() as stack:
        transcript = stack.enter_context(transcribed())
        # Bad input is refused before a folder is made.
        if settings.tensorboard:
            event_writer()
        loop = None if resume else _new_loop(settings, blocks, ranks, drawn)
        restarted = ranks.restarted()
        folder = RunFolder(ranks.from_leader(lambda: settings.out or new_folder("train")))
        ranks.from_leader(lambda: stack.enter_context(locked(folder.path)))
        if loop:
            settings = loop.job.settings
            ranks.from_leader(partial(_claim, folder, loop.job, restarted))
        if checkpoint := ranks.from_leader(
            lambda: read_checkpoint(folder.last, blocks) if folder.last.exists() else None
        ):
            loop = _resumed_loop(settings, *checkpoint, blocks, ranks, drawn)
        loop = loop or _new_loop(settings, blocks, ranks, drawn)

        record = stack.enter_context(recording(loop, folder, transcript)) if ranks.leads else None

        def report(now: Progress) -> None:
            for listener in filter(None, (record, on_progress)):
                listener(now)

        _announce(loop, folder)
        with memory_advice(loop.batch), torch.random.fork_rng([device] if device.type == "cuda" else []):
            if pictures and ranks.leads and not loop.state.step:
                augmentation = loop.schedule.augmentation(loop.schedule.steps * 3 // 4)
                batch = render(loop.planner.plan(0, augmentation), augmentation.shape)
                draw_batch(batch, loop.ema.names, folder.path / "train_batch.jpg")
            loop.run(folder, started, report)
            result = _finish(loop, folder, blocks, pictures)
        transcript.add(f"finished; {folder.best.name} has the weights of epoch {result.best_epoch}")
        return result


@contextmanager
def _alone_in_this_process() -> Iterator[None]:
    """Two runs would draw from one random generator, and neither would give the result of its seed."""
    if not _RUNNING.acquire(blocking=False):
        raise InputError("another thread is training in this process; give each run a process of its own")
    try:
        yield
    finally:
        _RUNNING.release()


def _new_loop(settings: Settings, blocks: Blocks, ranks: Ranks, drawn: SavedSplit | None = None) -> Loop:
    job = prepare(settings, blocks, drawn)
    with memory_advice(job.settings.batch):
        if settings.time and settings.epochs is None:
            # A first guess, from which the rate and the other defaults follow.
            fitting = STEPS_SHARE * seconds(settings.time) / epoch_seconds(job, ranks)
            epochs = min(max(round(fitting), 1), 100_000)
            job.settings = settle(
                settings.model_copy(update={"epochs": epochs}), job.dataset, job.model, job.start, job.teacher
            )
        return Loop(
            job,
            RunState(fingerprint(job.dataset), job.fresh, job.teacher.digest() if job.teacher else None),
            ranks,
        )


def epoch_seconds(job: Job, ranks: Ranks) -> float:
    """By the leader's clock, from a few steps of a copy."""
    loop = Loop(replace(job, model=copy.deepcopy(job.model)), RunState("", job.fresh), ranks)
    middle, times = loop.schedule.steps // 2, []  # a step there costs about what the average one does
    with torch.random.fork_rng([job.device] if job.device.type == "cuda" else []):
        for _ in range(3):
            began = time.monotonic()
            loop.take_step(middle, *loop.plan_step(middle))
            loop.step.failures.item()  # a GPU's host waits for it
            times.append(time.monotonic() - began)
    return ranks.from_leader(lambda: max(min(times), 1e-6) * loop.planner.steps_per_epoch)


def _resumed_settings(folder: RunFolder, given: Settings, ranks: Ranks) -> Settings:
    def read() -> Settings:
        if not folder.config.is_file():
            raise InputError(f"{folder.path}: there is no run to resume here (it has no config.yaml)")
        return gather_settings(folder.config, {"out": folder.path, "plugin": given.plugin or None})

    saved = ranks.from_leader(read)
    changes = {key: getattr(given, key) for key in given.model_fields_set}
    for key, value in changes.items():
        if key == "out" and RunFolder(value).path.resolve() != folder.path.resolve():
            raise InputError(f"--resume continues in {folder.path}, so --out {value} cannot be used")
        if key not in keys(Role.CIRCUMSTANCE) and portable(saved.model_copy(update={key: value})) != portable(
            saved
        ):
            raise InputError(
                f"--resume continues a run as it was: its {key} is {getattr(saved, key)}, not {value}. "
                f"To train further with other settings, start a new run with --weights {folder.last}"
            )
    if changes.get("device", saved.device) != saved.device:  # what suited one device may crawl on another
        changes.setdefault("precision", "auto")
    if "," in saved.device:  # the command names them again, but a call from Python is one process
        changes.setdefault("device", saved.device.partition(",")[0] if ranks.count == 1 else given.device)
    device = pick_device(changes.get("device", saved.device))
    if device.type == "cuda" and saved.precision == "bf16":  # `auto` and `0` may mean an older card today
        changes.setdefault("precision", "auto")
    return saved.model_copy(update=changes)


def _claim(folder: RunFolder, job: Job, restarted: bool) -> None:
    config = dump_settings(portable(job.settings))
    if restarted and folder.config.is_file() and folder.config.read_text(encoding="utf-8") == config:
        return
    if folder.holds_a_run():
        raise InputError(
            f"{folder.path} already holds a run; choose another --out, or continue it with --resume"
        )
    write_text(folder.config, config)
    if job.dataset.drawn_split:  # images are known again by all their labels, whichever classes are kept
        save_split(job.dataset.whole or job.dataset, folder.path)


def _resumed_loop(
    settings: Settings,
    model: Model,
    progress: Any,
    tensors: Mapping[str, Tensor],
    blocks: Blocks,
    ranks: Ranks,
    drawn: SavedSplit | None,
) -> Loop:
    if not isinstance(progress, dict):
        raise InputError(f"{settings.out}: last.safetensors holds weights alone, and no run to continue")
    state, device = RunState(**progress), pick_device(settings.device)
    dataset = read_data(settings, model.network.has_masks, drawn)
    if fingerprint(dataset) != state.data:
        raise InputError(
            f"{settings.data}: the dataset has changed since this run began, so the run cannot continue"
        )
    settings = Resolved.model_validate(
        dict(settings) | {"precision": pick_precision(settings.precision, device)}
    )
    teacher = open_teacher(settings, dataset, model, blocks) if tensors else None  # a finished run needs none
    if teacher and teacher.digest() != state.teacher:
        raise InputError("the teacher or the unlabelled images have changed since this run began")
    # The file's own tensors are the EMA, which the step copies before the live ones are put back.
    with memory_advice(settings.batch):
        loop = Loop(
            Job(settings, dataset, model, device, state.fresh, teacher=teacher, blocks=blocks), state, ranks
        )
    if tensors:
        loop.step.restore(tensors)
    return loop


def _announce(loop: Loop, folder: RunFolder) -> None:
    job, network = loop.job, loop.step.network
    train_images, val_images = (len(job.dataset.splits[split]) for split in ("train", "val"))
    log.info(
        f"{network.spec.title}, {sum(p.numel() for p in network.parameters()):,} parameters, on "
        f"{describe(job.device)} in {job.settings.precision}{f', {loop.ranks.count} ranks' * (loop.ranks.count > 1)}"
    )
    length = (
        f"about {counted(loop.epochs, 'epoch')} in {job.settings.time}"
        if job.settings.time
        else f"{counted(loop.epochs, 'epoch')}"
    )
    log.info(
        f"{train_images:,} training and {val_images:,} validation images; {length} at "
        f"{job.model.imgsz} px, batch {loop.batch}; {'resuming' if loop.state.step else 'writing to'} {folder.path}"
    )
    is_small = train_images < 2000 and job.dataset.source != "shapes"
    if is_small and job.start == "scratch" and not (job.teacher or loop.state.step):
        log.info(
            "this run starts from scratch; with so few images, --backbone dinov2 usually scores far higher"
        )


def _finish(loop: Loop, folder: RunFolder, blocks: Blocks, pictures: bool) -> TrainResult:
    state, ranks = loop.state, loop.ranks
    final = loop.validations.get(loop.epochs) or loop.validate(loop.ema)
    best = final if state.best_epoch == loop.epochs else loop.validations.get(state.best_epoch)
    best = best or loop.validate(ranks.from_leader(lambda: read_checkpoint(folder.best, blocks)[0]))
    scores = {item.name: getattr(best.evaluation, item.name) for item in fields(Evaluation)}
    result = TrainResult(
        **scores,
        out=folder.path,
        best=folder.best,
        last=folder.last,
        best_epoch=state.best_epoch or 0,
        epochs=loop.epochs,
        seconds=state.history[-1]["seconds"],
    )
    if ranks.leads:
        folder.write_metrics(state.history)
        if loop.job.settings.time:  # so that the file repeats what was trained, on a machine of any speed
            write_text(
                folder.config,
                dump_settings(portable(loop.job.settings) | {"epochs": loop.epochs, "time": None}),
            )
        if pictures:
            draw_results(folder.path, loop.job.dataset, *best, state.history)
        # A study goes by the final weights: picking the best epoch would flatter a noisy variant.
        (final.evaluation.mask or final.evaluation.box).matches.save(folder.matches)
        folder.write_result(
            {"data": state.data, "best": result.to_json(), "final": final.evaluation.to_json()}
        )
    return result
