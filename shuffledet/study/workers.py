"""Trains a study's runs: one by one in this process, or side by side in several others.

Half of a small step is serial, so runs of one thread each get more from the cores than one run on all of them.
The workers are not `multiprocessing`'s, which would run the caller's script again in each.
"""

import os
import pickle
import queue
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch

from shuffledet.data.splits.saved import SavedSplit
from shuffledet.errors import InputError, RunError
from shuffledet.hardware import free_memory
from shuffledet.logs import only_from
from shuffledet.settings.schema import make_settings
from shuffledet.training.folder import RunFolder
from shuffledet.training.loop import Progress
from shuffledet.training.reuse import reusing
from shuffledet.training.train import run

PROCESS_BYTES = 10**9  # that torch takes before it does anything
GPU_JOBS = 3  # enough to keep a card busy while some validate and save


class Task(NamedTuple):
    name: str
    settings: dict[str, Any]  # with its seed and its folder
    drawn: SavedSplit | None
    advice: str  # if it fails


class Source(Protocol):
    def take(self) -> Task | None: ...
    def report(self, task: Task, now: Progress) -> None: ...
    def finish(self, task: Task) -> None: ...
    def wants(self, task: Task) -> bool: ...


def default_jobs(device: torch.device, memory: int, runs: int) -> int:
    """As many as the cores and the memory allow, less any that would not shorten the wait."""
    cores, host = torch.get_num_threads(), torch.device("cpu")
    most = min(cores, GPU_JOBS, free_memory(host) // (3 * PROCESS_BYTES)) if device.type == "cuda" else cores
    most = max(min(most, int(0.8 * free_memory(device)) // (memory + PROCESS_BYTES)), 1)
    rounds = -(-runs // most)
    return 1 if device.type == "mps" or not runs else -(-runs // rounds)


def train_all(source: Source, jobs: int) -> None:
    if jobs > 1:
        return _side_by_side(source, jobs)
    with reusing():
        while task := source.take():
            _train(task, partial(source.report, task))
            source.finish(task)


def _train(task: Task, on_progress: Callable[[Progress], None]) -> None:
    folder = RunFolder(task.settings["out"])
    if not (resume := folder.last.exists()):  # a run killed before its first checkpoint left nothing to keep
        shutil.rmtree(folder.path, ignore_errors=True)
    try:
        with only_from("ERROR"):  # the plan has said it all once
            run(make_settings(task.settings), resume, on_progress, pictures=False, drawn=task.drawn)
    except RunError as error:
        raise RunError(f"{task.name}, seed {task.settings['seed']}: {error}{task.advice}") from error


def _side_by_side(source: Source, jobs: int) -> None:
    messages: queue.Queue[tuple[_Worker, object]] = queue.Queue()
    workers: list[_Worker] = []
    busy: dict[_Worker, Task] = {}
    try:
        while True:
            while len(busy) < jobs and (task := source.take()):
                if len(busy) == len(workers):
                    workers.append(_Worker(max(torch.get_num_threads() // jobs, 1), messages))
                worker = next(worker for worker in workers if worker not in busy)
                busy[worker] = worker.give(task)
            if not any(map(source.wants, busy.values())):
                return
            with suppress(queue.Empty):  # on Windows, Ctrl-C does not end a wait
                worker, message = messages.get(timeout=1)
                if isinstance(message, BaseException):
                    raise message
                if isinstance(message, Progress):
                    source.report(busy[worker], message)
                else:
                    source.finish(busy.pop(worker))
    finally:
        for worker in workers:
            worker.process.terminate()  # a run saves its step; on Windows it keeps its last checkpoint
        for worker in workers:
            worker.close()


class _Worker:
    def __init__(self, threads: int, messages: "queue.Queue[tuple[_Worker, object]]") -> None:
        limits = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
        self.process: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | limits | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,  # or it would hear Ctrl-C twice, from the terminal and from us
        )
        self._listener = threading.Thread(target=self._listen, args=[messages], daemon=True)
        self._listener.start()

    def give(self, task: Task) -> Task:
        with suppress(OSError):  # it has died, which the listener reports
            pickle.dump(tuple(task), self.process.stdin)
            self.process.stdin.flush()
        return task

    def close(self) -> None:
        self._listener.join()
        with suppress(OSError):
            self.process.stdout.close()
            self.process.stdin.close()

    def _listen(self, messages: "queue.Queue[tuple[_Worker, object]]") -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                messages.put((self, pickle.load(self.process.stdout)))
        advice = "if memory ran out, give fewer --jobs"
        messages.put((self, RunError(f"a run's process ended with status {self.process.wait()}; {advice}")))


def _serve() -> None:
    """A worker's life. If the study's process is killed, the next message fails, and that ends it."""
    channel = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # what a plug-in prints is no message

    def send(message: object) -> None:
        channel.write(pickle.dumps(message))

    with suppress(EOFError, OSError, KeyboardInterrupt), reusing():
        while True:
            task = Task(*pickle.load(sys.stdin.buffer))
            try:
                _train(task, send)
            except (InputError, RunError, OSError) as error:
                return send(error)
            send(None)


if __name__ == "__main__":
    _serve()
