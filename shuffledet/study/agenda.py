"""Which run is trained next, and how long the rest will take."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from shuffledet.data.splits.saved import SavedSplit
from shuffledet.files import read_json
from shuffledet.study.folder import Study, StudyFolder, dataset_name
from shuffledet.study.scoring import Scorer
from shuffledet.study.sequential import FIRST_LOOK
from shuffledet.study.standing import standing
from shuffledet.study.workers import Task
from shuffledet.training.loop import Progress

REPORT_SECONDS = 15.0  # kept back from a --time, for each dataset


class StudyProgress(NamedTuple):
    name: str
    seed: int
    number: int  # of this run, from 1
    runs: int  # that this process has to train; with `auto`, at most
    run: Progress
    seconds_left: float  # for all of them
    done: float = 0.0  # their share


@dataclass
class Part:
    """A study on one dataset."""

    folder: StudyFolder
    study: Study
    drawn: SavedSplit | None  # of the study that is repeated

    def __post_init__(self) -> None:
        settings = self.study.settings
        self.scorer = Scorer(self.study.split, settings["data"], settings["device"], settings["plugin"])

    def tasks(self) -> list[Task]:
        tasks, dataset = [], f" on {dataset_name(self.study.settings['data'])}" * (self.study.datasets > 1)
        drawn = self.folder.drawn_split() or self.drawn
        for arm, seed in standing(self.study, self.folder, self.scorer).wanted:
            out = self.folder.run(arm, seed).path
            advice = f"\nTo go on without it, delete {out.parent} and name only the other variants"
            settings = arm.settings | {"seed": seed, "out": out}
            tasks.append(Task(arm.name + dataset, settings, drawn, advice if arm.changes else ""))
        return tasks


def wanted_tasks(parts: Sequence[Part]) -> list[Task]:
    return sorted((task for part in parts for task in part.tasks()), key=lambda task: task.settings["seed"])


class Agenda:
    def __init__(
        self,
        parts: Sequence[Part],
        share: Sequence[Path],
        jobs: int,
        deadline: float,
        on_progress: Callable[[StudyProgress], None],
    ) -> None:
        """`share` has the folders of the runs that are this process's to train."""
        self.parts, self.share, self.jobs, self.on_progress = parts, set(share), jobs, on_progress
        self.deadline = deadline - REPORT_SECONDS * len(parts)
        self._numbers: dict[Path, int] = {}
        self._running: dict[Path, tuple[float, Progress | None]] = {}  # since when, and how far
        self._seconds: list[float] = []  # that each finished run took
        self._seed = (
            parts[0].study.seeds[0] + FIRST_LOOK - 1
        )  # the last that may begin without asking the clock
        runs = (
            part.folder.run(arm, s) for part in parts for arm in part.study.arms for s in part.study.seeds
        )
        self._earlier = [read_json(run.result)["best"]["seconds"] for run in runs if run.result.exists()]
        self._refresh()

    def take(self) -> Task | None:
        if not (waiting := self._waiting()):
            return None
        task, seed = waiting[0], waiting[0].settings["seed"]
        runs = len(self._running) + sum(other.settings["seed"] == seed for other in waiting)
        if (
            seed > self._seed
            and time.monotonic() + math.ceil(runs / self.jobs) * self._each() > self.deadline
        ):
            return None
        self._seed, out = max(seed, self._seed), task.settings["out"]
        self._numbers[out], self._running[out] = len(self._numbers) + 1, (time.monotonic(), None)
        return task

    def report(self, task: Task, now: Progress) -> None:
        out, waiting = task.settings["out"], len(self._waiting())
        self._running[out] = self._running[out][0], now
        heard = [progress for _, progress in self._running.values() if progress]
        work = sum(one.seconds_left for one in heard) + self._each() * (
            waiting + len(self._running) - len(heard)
        )
        left = min(
            max(work / self.jobs, now.seconds_left), max(self.deadline - time.monotonic(), now.seconds_left)
        )
        runs = len(self._numbers) + waiting
        done = (len(self._seconds) + sum(one.done for one in heard)) / runs
        self.on_progress(
            StudyProgress(task.name, task.settings["seed"], self._numbers[out], runs, now, left, done)
        )

    def finish(self, task: Task) -> None:
        self._seconds.append(time.monotonic() - self._running.pop(task.settings["out"])[0])
        self._refresh()

    def wants(self, task: Task) -> bool:
        return task.settings["out"] in self._wanted

    def _refresh(self) -> None:
        tasks = wanted_tasks(self.parts)
        self._wanted = {task.settings["out"]: task for task in tasks if task.settings["out"] in self.share}

    def _waiting(self) -> list[Task]:
        return [task for out, task in self._wanted.items() if out not in self._numbers]

    def _each(self) -> float:
        """The seconds of a whole run."""
        heard = [time.monotonic() - since + now.seconds_left for since, now in self._running.values() if now]
        return fmean(self._seconds or self._earlier or heard or [0.0])
