"""How ranks start, meet and part."""

import sys
import time
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import psutil
import pytest
import torch
from torch import distributed

from shuffledet.cli.launch import run_ranks
from shuffledet.errors import RunError
from shuffledet.training import ranks


@pytest.mark.parametrize(
    ("has_nccl", "fails", "expected"),
    [
        (True, False, ["nccl", "destroy"]),
        (True, True, ["nccl", "abort"]),  # destroying would wait for ranks that are waiting for this one
        (False, True, ["gloo", "destroy"]),
    ],
)
def test_gpus_meet_through_what_the_build_has_and_an_error_waits_for_nobody(
    monkeypatch, has_nccl, fails, expected
):
    calls = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(ranks, "pick_device", lambda _: torch.device("cuda", 0))
    monkeypatch.setattr(ranks, "current", nullcontext)
    monkeypatch.setattr(
        distributed, "rendezvous", lambda _: iter([(SimpleNamespace(add=lambda *_: 0), 0, 1)])
    )
    monkeypatch.setattr(distributed, "PrefixStore", lambda *_: None)
    monkeypatch.setattr(distributed, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(distributed, "init_process_group", lambda backend, **_: calls.append(backend))
    monkeypatch.setattr(distributed, "destroy_process_group", lambda: calls.append("destroy"))
    monkeypatch.setattr(distributed.distributed_c10d, "_abort_process_group", lambda: calls.append("abort"))
    with suppress(RunError), ranks.join("0,1"):
        if fails:
            raise RunError("out of memory")
    assert calls == expected


def test_a_failed_rank_gives_its_status_and_a_deaf_one_is_ended():
    code = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.exit(2) if os.environ["RANK"] == "1" else time.sleep(200)
"""
    before = set(psutil.Process().children())
    began = time.monotonic()
    assert run_ranks(2, [sys.executable, "-c", code]) == 2
    assert not psutil.wait_procs(set(psutil.Process().children()) - before, 5)[1]
    assert time.monotonic() - began < 100


def test_a_rank_that_cannot_say_why_it_ended_is_named():
    crash = "os._exit(-1073741819)" if sys.platform == "win32" else "os.kill(os.getpid(), 9)"
    with pytest.raises(RunError, match=r"rank 1 (was ended by signal 9|was ended with status 0xc0000005)"):
        run_ranks(2, [sys.executable, "-c", f"import os; os.environ['RANK'] == '1' and {crash}"])
