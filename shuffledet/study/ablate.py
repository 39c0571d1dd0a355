"""`ablate`: trains the baseline and each variant over several seeds, then reports."""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from shuffledet import __version__
from shuffledet.errors import InputError
from shuffledet.hardware import describe, pick_device
from shuffledet.logs import log, only_from
from shuffledet.model.plugins import load_plugins
from shuffledet.runs import output_folder
from shuffledet.settings.schema import make_settings
from shuffledet.study.agenda import REPORT_SECONDS, Agenda, Part, StudyProgress, wanted_tasks
from shuffledet.study.analysis import Comparison, Comparisons
from shuffledet.study.compare import compare
from shuffledet.study.folder import Study, StudyFolder, dataset_name, folder_name
from shuffledet.study.plan import Plan, make_plan
from shuffledet.study.request import DEFAULT_CAP, DEFAULT_SEEDS, Options, Request, read_request
from shuffledet.study.reuse import copy_runs, reusable_runs
from shuffledet.study.workers import default_jobs, train_all
from shuffledet.training.folder import locked, resume_advice
from shuffledet.training.prepare import prepare
from shuffledet.training.ranks import ALONE, Ranks, join
from shuffledet.training.reuse import reusing
from shuffledet.training.train import epoch_seconds

POLL_SECONDS = 1.0
STEPS_SHARE = 0.6  # of a --time; the rest goes to starting, validating and saving


def ablate(
    model: str | Path | None = None,
    data: str | Path | Sequence[str | Path] | None = None,
    *,
    cfg: str | Path | None = None,
    resume: str | Path | None = None,
    on_progress: Callable[[StudyProgress], None] | None = None,
    started: float | None = None,
    **flags: Any,
) -> Comparison | Comparisons | None:
    """Run a study, or continue the one in `out`. Under torchrun, only the first rank gets the result.

    The keywords are `train`'s and those of `Options`, with lists for `data`, `attention`, `variant` and `step`.
    """
    request = read_request(cfg, flags | {"model": model, "data": data})
    deadline = (started or time.monotonic()) + (request.seconds or math.inf)
    if resume is not None:
        if not (StudyFolder(resume).plan.is_file() or StudyFolder(resume).parts()):
            raise InputError(f"{resume}: there is no study to resume here (it has no study.json)")
        if Path(flags.get("out") or resume).resolve() != Path(resume).resolve():
            raise InputError(f"--resume continues in {resume}, so --out {flags['out']} cannot be used")
    with ExitStack() as stack:
        # The ranks meet only to share the plan out. A collective would time out while one waits for hours.
        with join(request.settings.get("device", "auto")) as ranks:
            if request.seconds and ranks.count > 1:
                raise InputError("a study on several devices takes no --time; give --epochs and --seeds")
            out = resume or request.settings.get("out")
            folder = StudyFolder(ranks.from_leader(lambda: stack.enter_context(output_folder(out, "ablate"))))
            parts, runs = ranks.from_leader(lambda: _open(request, folder, ranks, deadline, stack))
            if not all(ranks.merge([parts[0].folder.plan.is_file()])):
                raise InputError(
                    f"{folder.path}: every machine must see this folder; put it on a shared disk"
                )
        study = parts[0].study
        try:
            agenda = Agenda(parts, runs[ranks.share], study.jobs, deadline, on_progress or (lambda _: None))
            train_all(agenda, study.jobs)
            while ranks.count > 1 and wanted_tasks(parts):
                time.sleep(POLL_SECONDS)
        except KeyboardInterrupt:
            log.warning(resume_advice("ablate", folder.path, study.settings["plugin"]))
            raise
        if not ranks.leads:
            return None
        moved = None if parts[1:] else study.settings["data"]
        return compare(
            folder.path, data=moved, device=study.settings["device"], plugin=study.settings["plugin"]
        )


def _open(
    request: Request, folder: StudyFolder, ranks: Ranks, deadline: float, stack: ExitStack
) -> tuple[list[Part], list[Path]]:
    """Settle the plans and hold the folder, which is made only once they have proved good. Returns them, and the
    folders of the runs to train."""
    places = _places(request, folder)
    before = [place.read() for place, _ in places]
    with only_from("INFO"), reusing():
        plans = _plans(places, deadline)
    if len({plan.study.data for plan in plans}) < len(plans):
        raise InputError("--data: the same dataset is given twice")
    source = request.options.reuse
    reused = [reusable_runs(source, plan.study) if source else ([], []) for plan in plans]
    for path in dict.fromkeys([folder.path, *(place.path for place, _ in places)]):
        stack.enter_context(locked(path))
    if [place.read() for place, _ in places] != before:
        raise InputError(f"{folder.path}: another study has just taken this folder")

    parts = [Part(place, plan.study, own.drawn) for (place, own), plan in zip(places, plans, strict=True)]
    if parts[1:]:
        folder.write_parts([(part.folder, part.study) for part in parts])
    for part, (runs, machines) in zip(parts, reused, strict=True):
        _record(part, machines)
        if runs:
            copy_runs(runs, part.study, part.folder)
    if tasks := wanted_tasks(parts):
        device = pick_device(parts[0].study.settings["device"])
        machine = f"shuffledet {__version__} and torch {torch.__version__} on {describe(device)}"
        # The number of threads decides how sums are rounded, so on one machine a study keeps its number of jobs.
        kept = parts[0].study.jobs if before[0] and machine in before[0].machines else None
        jobs = request.options.jobs or (1 if ranks.count > 1 else kept)
        jobs = jobs or default_jobs(device, max(plan.memory for plan in plans), len(tasks))
        for part in parts:
            part.study.jobs = jobs
            _record(part, [machine])
    _announce(parts, len(tasks), folder)
    return parts, [task.settings["out"] for task in tasks]


def _record(part: Part, machines: Sequence[str]) -> None:
    """Write its plan, with more of the machines that train its runs."""
    part.study.machines = list(dict.fromkeys([*part.study.machines, *machines]))
    part.folder.write(part.study)


def _places(request: Request, folder: StudyFolder) -> list[tuple[StudyFolder, Request]]:
    """For each dataset, its folder and what is asked of it."""
    places, given = folder.parts(), request.datasets
    if not places and len(given) < 2:
        return [(folder, request)]
    if not places and folder.path.is_dir() and any(folder.path.glob("[!.]*")):
        raise InputError(
            f"{folder.path} is not empty, and holds no study of several datasets; choose another --out"
        )
    if given and len(given) != len(places or given):
        raise InputError(
            f"{folder.path} has {len(places)} datasets; give --data for each in its order, or for none"
        )
    for data in given[len(places) :]:
        name = folder_name(dataset_name(data), [place.path.name for place in places])
        places.append(StudyFolder(folder.path / name))
    own = [{"data": data} for data in given] or [{}] * len(places)
    return [
        (place, replace(request, settings=request.settings | data))
        for place, data in zip(places, own, strict=True)
    ]


def _plans(places: Sequence[tuple[StudyFolder, Request]], deadline: float) -> list[Plan]:
    plans = [make_plan(request, place, len(places)) for place, request in places]
    (first, request), studies = places[0], [plan.study for plan in plans]
    if not request.seconds or first.plan.is_file():
        return plans
    epochs, options = _within(deadline - time.monotonic() - REPORT_SECONDS * len(places), request, studies)
    return [
        make_plan(replace(own, settings=own.settings | epochs, options=options), place, len(places))
        for place, own in places
    ]


def _within(seconds: float, request: Request, studies: Sequence[Study]) -> tuple[dict[str, int], Options]:
    """The epochs, unless they were given, and the cap of `auto`, with which a new study fits its --time. A cap that
    is never reached would keep most of the error rate for looks that never come."""
    study, baselines, options = studies[0], [one.arms[0].settings for one in studies], request.options
    jobs = (prepare(make_settings(own), load_plugins(own["plugin"]), request.drawn) for own in baselines)
    each = np.array([epoch_seconds(job, ALONE) for job in jobs]) * len(study.arms)
    lengths, shortened = np.array([own["epochs"] for own in baselines]), {}
    seeds = STEPS_SHARE * seconds / max(each @ lengths, 1e-9)
    if (
        seeds < (wanted := DEFAULT_SEEDS if study.auto else len(study.seeds))
        and "epochs" not in request.settings
    ):
        epochs = STEPS_SHARE * seconds / wanted / each.sum()
        shortened = {"epochs": int(np.clip(epochs, 1, lengths.min()))}
    if study.auto and not options.max_seeds:
        options = replace(options, max_seeds=int(np.clip(seeds, DEFAULT_SEEDS, DEFAULT_CAP)))
    return shortened, options


def _announce(parts: Sequence[Part], tasks: int, folder: StudyFolder) -> None:
    study, chosen = parts[0].study, [part.study.arms[0].settings for part in parts]
    total, most = sum(len(part.study.seeds) * len(part.study.arms) for part in parts), "up to " * study.auto
    lengths = " and ".join(dict.fromkeys(f"{own['epochs']} epochs at {own['imgsz']} px" for own in chosen))
    log.info(
        f"{'; '.join(arm.name for arm in study.arms)} × {most}{len(study.seeds)} seeds: {most}{tasks} of {total} runs "
        f"to train{f', {study.jobs} at a time' * (study.jobs > 1)}, for {lengths}, in {folder.path}"
    )
