"""Kills and ranks, through real processes."""

import json
import os
import random
import shutil
import socket
import subprocess
import sys
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file

import shuffledet
from shuffledet.cli.launch import run_ranks
from shuffledet.weights.checkpoint import read_checkpoint
from tests import toys

TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
GRADIENT = """
import json, sys, torch
from shuffledet.settings.schema import make_settings
from shuffledet.data.batches.augment import render
from shuffledet.model.registry import BLOCKS
from shuffledet.training.ranks import ALONE, join
from shuffledet.training.train import _new_loop

def gradient(ranks, empty):
    loop = _new_loop(make_settings(json.loads(sys.argv[1])), BLOCKS, ranks)
    loop.step.network.eval()  # norm statistics are fixed
    batch = render(*loop.plan_step(0))
    if empty:  # the second rank's images lose their objects
        batch = batch._replace(valid=batch.valid & ((batch.owners * ranks.count + ranks.index) % 2 == 0))
    return loop.step.find_gradient(batch)[1], loop.step.optimizer.gradient

with join("cpu") as ranks:
    results = [(gradient(ranks, empty), gradient(ALONE, empty)) for empty in (False, True)]
    torch.save(results, f"{sys.argv[2]}/{ranks.index}.pt")
"""


def wait_for(condition, process, seconds=200, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(pause)


def test_kills_at_random_moments_end_with_the_weights_of_an_unbroken_run(quick, tmp_path):
    """SHUFFLEDET_KILLS=20 makes this thorough."""
    kills, rng, out = int(os.environ.get("SHUFFLEDET_KILLS", 3)), random.Random(0), quick["out"]
    quick["epochs"] = 12 * kills
    whole = toys.run(quick | {"out": tmp_path / "whole"})
    for kill in range(kills):
        arguments = ["--resume", out] if kill else toys.flags(quick)
        with subprocess.Popen(
            [*toys.COMMAND, "train", *arguments], stderr=subprocess.PIPE, text=True
        ) as process:
            next(line for line in process.stderr if "validation images" in line)
            if kill % 3 == 1:  # in the middle of a save
                wait_for(lambda: list(out.glob(".last.partial*")), process, pause=0.0002)
            else:
                time.sleep(rng.uniform(0, 0.3 * whole.seconds / kills))
            process.kill()
        assert process.returncode == (1 if sys.platform == "win32" else -9)
        if (out / "last.safetensors").exists():
            read_checkpoint(out / "last.safetensors")
    resumed = shuffledet.train(resume=out)
    assert toys.same_tensors(load_file(whole.last), load_file(resumed.last))
    assert toys.same_tensors(load_file(whole.best), load_file(resumed.best))


def test_two_ranks_find_the_gradient_of_one_process(quick, toy_seg, tmp_path):
    (script := tmp_path / "gradient.py").write_text(GRADIENT)
    settings = json.dumps(
        quick | {"model": toy_seg, "batch": 5, "device": "cpu", "precision": "fp32"}, default=str
    )
    assert run_ranks(2, [sys.executable, script, settings, tmp_path]) == 0
    for rank in range(2):
        for shared, alone in torch.load(tmp_path / f"{rank}.pt"):
            assert alone[1].abs().max() > 0.01
            torch.testing.assert_close(shared, alone, rtol=1e-3, atol=1e-4)


def test_several_devices_resume_a_lone_run(quick, blobs):
    def stop(progress):
        if progress.epoch == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        toys.run(quick | {"epochs": 12}, on_progress=stop)
    done = toys.command("train", "--resume", quick["out"], "--device", "cpu,cpu", "--json")
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert done.stderr.count("2 ranks") == 1 and result["images"] == 7
    assert 0 < result["box"]["map"] == pytest.approx(shuffledet.val(result["best"], blobs).box.map, abs=1e-6)


def test_a_run_on_several_devices_resumes_on_them_unasked(quick):
    out = quick["out"]
    arguments = [*toys.COMMAND, "train", *toys.flags(quick | {"epochs": 15, "device": "cpu,cpu"})]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        wait_for((out / "metrics.csv").exists, process)
        psutil.Process(process.pid).children(recursive=True)[-1].kill()
        said = process.communicate(timeout=120)[1]
    assert process.returncode and "error: rank" in said and not (out / "result.json").exists()
    in_python = shutil.copytree(out, out.with_name("copy"))
    done = toys.command("train", "--resume", out)
    assert done.returncode == 0 and "2 ranks" in done.stderr and "resuming" in done.stderr, done.stderr
    assert shuffledet.train(resume=in_python).epochs == 15


@pytest.mark.skipif(
    sys.platform == "win32", reason="torchrun's rendezvous needs libuv, which this build lacks"
)
def test_two_agents_restart_after_a_rank_is_killed(quick):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        endpoint = f"127.0.0.1:{probe.getsockname()[1]}"
    agent = [
        *TORCHRUN,
        "--nnodes=2",
        "--max-restarts=2",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={endpoint}",
    ]
    agent += [
        "--local-addr=127.0.0.1",
        "-m",
        "--",
        "shuffledet",
        "train",
        *toys.flags(quick | {"epochs": 15, "device": "cpu"}),
    ]
    agents = [subprocess.Popen(agent, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    try:
        wait_for((quick["out"] / "metrics.csv").exists, agents[0])
        psutil.Process(agents[1].pid).children()[0].kill()
        said = "".join(process.communicate(timeout=120)[1] for process in agents)
    finally:
        for process in agents:
            for member in psutil.Process(process.pid).children() if process.poll() is None else ():
                member.kill()
            process.kill()
    assert [process.returncode for process in agents] == [0, 0], said
    assert "lost touch" in said and "resuming" in said
    assert [row["epoch"] for row in read_checkpoint(quick["out"] / "last.safetensors")[1]["history"]] == [
        *range(1, 16)
    ]
