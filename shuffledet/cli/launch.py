"""`--device 0,1` runs the same command once for each device, with the variables that torchrun would set.

torchrun itself does not suit Windows: it needs libuv, and stops a rank by sending Ctrl-C to the whole console.
"""

import os
import signal
import socket
import sys
import time
from contextlib import suppress
from subprocess import Popen, TimeoutExpired
from typing import Any

from shuffledet.errors import RunError

OWN_STATUSES = (1, 2, 130)


def under_torchrun(flags: dict[str, Any], cfg: str | None) -> None:
    """If several devices are named, run this command once on each, and exit."""
    from shuffledet.settings.config import read_config

    named = ((read_config(cfg) if cfg else {}) | flags).get("device")
    device = str(_saved_device(flags.get("resume")) if named is None else named)
    if "," not in device or "LOCAL_RANK" in os.environ:
        return
    from shuffledet.hardware import pick_device

    ranks = len([pick_device(name) for name in device.split(",")])
    # The ranks meet before they read a resumed run's settings, so they are told their devices.
    arguments = [*sys.argv[1:], *(["--device", device] if named is None else [])]
    sys.exit(run_ranks(ranks, [sys.executable, "-u", "-m", "shuffledet", *arguments]))


def _saved_device(resume: str | None) -> object:
    if resume is None:
        return None
    from shuffledet.settings.config import read_config
    from shuffledet.study.folder import StudyFolder
    from shuffledet.training.folder import RunFolder

    configs = (folder(resume).config for folder in (RunFolder, StudyFolder))
    return next((read_config(config).get("device") for config in configs if config.is_file()), None)


def run_ranks(ranks: int, command: list[str]) -> int:
    """Returns 0, or the status of the first rank to fail, which has said why."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address, port = probe.getsockname()
    shared = {"OMP_NUM_THREADS": str(max((os.cpu_count() or 1) // ranks, 1)), **os.environ}
    shared |= {"WORLD_SIZE": str(ranks), "MASTER_ADDR": address, "MASTER_PORT": str(port)}
    processes: list[Popen] = []
    try:
        for rank in range(ranks):
            processes.append(Popen(command, env=shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)}))
        while None in (statuses := [process.poll() for process in processes]) and not any(statuses):
            time.sleep(0.05)
    finally:
        _end(processes)
    for rank, status in enumerate(statuses):
        if status and status < 0:
            raise RunError(f"rank {rank} was ended by signal {-status} ({signal.strsignal(-status)})")
        if status and status not in OWN_STATUSES:  # Windows has no signals to tell of a crash or a kill
            raise RunError(f"rank {rank} was ended with status {status:#x}")
    return next(filter(None, statuses), 0)


def _end(processes: list[Popen]) -> None:
    """Ranks get a moment to say why they stop. One that waits inside a collective hears no request to."""
    for seconds, stop in ((3, Popen.terminate), (10, Popen.kill)):
        deadline = time.monotonic() + seconds
        for process in processes:
            with suppress(TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            stop(process)
