"""Which card is picked, and what is said of the others. PyTorch's answers are stood in for, so any build will do."""

import subprocess
from types import SimpleNamespace

import pytest
import torch

from shuffledet import cards
from shuffledet.errors import InputError
from shuffledet.hardware import pick_device

CU130 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
LISTING = b"GPU 0: NVIDIA GeForce RTX 3060 (UUID: GPU-5ed5a7b2)\r\n"


@pytest.fixture
def machine(monkeypatch):
    """Returns the list of the programs that were started."""

    def build(capabilities=(), targets=CU130, cuda="13.0", listing=LISTING):
        def run(command, **_):
            started.append(command)
            if listing is None:
                raise FileNotFoundError
            return SimpleNamespace(stdout=listing)

        found = [SimpleNamespace(name="Card", major=major, minor=minor) for major, minor in capabilities]
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(found))
        monkeypatch.setattr(torch.cuda, "device_count", found.__len__)
        monkeypatch.setattr(torch.cuda, "get_device_properties", found.__getitem__)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: targets)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(subprocess, "run", run)
        return started

    def forget():
        cards._drivers_card.cache_clear()
        cards._warn_once.cache_clear()

    started = []
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    forget()
    yield build
    forget()


@pytest.mark.parametrize(
    ("capabilities", "targets", "picked"),
    [
        ([(7, 5)], CU130, "cuda:0"),
        ([(8, 9)], CU130, "cuda:0"),  # runs the code of 8.6
        ([(13, 0)], CU130, "cuda:0"),  # compiles the PTX
        ([(6, 1), (8, 6)], CU130, "cuda:1"),
        ([(7, 0)], CU130, "cpu"),
        ([(12, 0)], ["sm_50", "sm_90"], "cpu"),
        ([(11, 0)], ["gfx1100"], "cuda:0"),
    ],
)
def test_auto_takes_the_first_card_that_has_kernels(machine, caplog, capabilities, targets, picked):
    machine(capabilities, targets)
    assert str(pick_device("auto")) == picked
    assert ("has no kernels for the Card" in caplog.text) == (picked == "cpu")


def test_a_named_card_without_kernels_is_refused(machine):
    machine([(8, 6), (6, 1)])
    with pytest.raises(InputError, match=r"--device 1: .* no kernels .* capability 6\.1"):
        pick_device(1)


@pytest.mark.parametrize(("cuda", "cause"), [(None, "built without CUDA"), ("13.0", "update its driver")])
def test_a_card_that_torch_cannot_use_is_named_once(machine, caplog, cuda, cause):
    started = machine(cuda=cuda)
    assert pick_device("auto") == pick_device("auto") == torch.device("cpu")
    (message,) = caplog.messages
    assert cause in message and "RTX 3060" in message and "pytorch.org" in message
    with pytest.raises(InputError, match=cause):
        pick_device("0")
    assert len(started) == 1


def test_nothing_is_asked_or_said_when_the_cpu_is_wanted(machine, caplog, monkeypatch):
    started = machine(cuda=None)
    pick_device("cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    pick_device("auto")
    assert not started and not caplog.messages


@pytest.mark.parametrize("listing", [None, b"No devices found.\n"])
def test_nothing_is_said_without_a_card(machine, caplog, listing):
    machine(listing=listing)
    assert pick_device("auto").type == "cpu" and not caplog.messages


@pytest.mark.parametrize(
    ("name", "major", "precision"),
    [
        ("NVIDIA GeForce RTX 3060", 8, "bf16"),
        ("Tesla T4", 7, "fp16"),
        ("NVIDIA GeForce GTX 1650", 7, "fp32"),
        ("NVIDIA T1200 Laptop GPU", 7, "fp32"),
        ("Tesla P100-PCIE-16GB", 6, "fp32"),
    ],
)
def test_each_card_gets_the_precision_that_it_is_quick_in(monkeypatch, name, major, precision):
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(name=name, major=major)
    )
    assert cards.best_precision(0) == precision
