"""Chooses the device and the number format, and tells how much memory is free."""

import os
import platform
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path

import torch
from torch import Tensor

from shuffledet import cards
from shuffledet.errors import InputError, RunError, counted, suggest

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# The last is all that oneDNN says under a tight ulimit. For an unsupported operation, more words follow.
NO_MEMORY = re.compile("out of memory|allocate memory|bad_alloc|not enough memory|not create a primitive$")


def pick_device(name: str | int = "auto") -> torch.device:
    name = str(name).strip().lower()
    if name == "auto":
        card = cards.first_usable()
        name = "cpu" if card is None else "cuda" if "LOCAL_RANK" in os.environ else str(card)
    if "LOCAL_RANK" in os.environ and (
        name == "cuda" or "," in name
    ):  # under torchrun, each rank takes its own
        rank, listed = int(os.environ["LOCAL_RANK"]), name.split(",")
        name = str(rank) if name == "cuda" else listed[rank % len(listed)].strip()
    kind, _, index = (f"cuda:{name}" if name.isdecimal() else name).partition(":")
    if kind not in ("cpu", "cuda", "mps") or (index and not (kind == "cuda" and index.isdecimal())):
        raise InputError(f"--device {name}: choose from auto, cpu, cuda, cuda:N, N and mps")
    if kind == "mps" and not torch.backends.mps.is_available():
        raise InputError("--device mps: this machine has no Apple GPU that PyTorch can use")
    if kind == "cuda":
        if not torch.cuda.is_available():
            reason = cards.obstacle(0) or "this machine has no CUDA GPU that PyTorch can use"
            raise InputError(f"--device {name}: {reason}")
        if int(index or 0) >= torch.cuda.device_count():
            raise InputError(f"--device {name}: the GPUs here are 0 to {torch.cuda.device_count() - 1}")
        if obstacle := cards.obstacle(int(index or 0)):
            raise InputError(f"--device {name}: {obstacle}")
    return torch.device(kind, int(index or 0)) if kind == "cuda" else torch.device(kind)


def current(device: torch.device) -> AbstractContextManager[object]:
    """Inside it, CUDA's events, graphs and collectives use this GPU."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def pick_precision(name: str | None, device: torch.device) -> str:
    """`auto` is the quickest that the hardware has instructions for. None, `predict`'s default, is that on a CPU."""
    if name is None:
        name = "auto" if device.type == "cpu" else "fp32"
    if name == "auto":
        if device.type == "cuda":
            return cards.best_precision(device.index)
        has = torch.cpu.get_capabilities() if device.type == "cpu" else {}
        return "bf16" if has.get("avx512_bf16") or has.get("amx_bf16") else "fp32"
    if name not in PRECISIONS:
        raise InputError(f"unknown precision '{name}'; {suggest(name, ['auto', *PRECISIONS])}")
    return name


def autocast(device: torch.device, precision: str) -> torch.autocast:
    if precision == "fp32":
        return torch.autocast("cpu", enabled=False)
    return torch.autocast(device.type, PRECISIONS[precision], cache_enabled=False)


def suits_channels_last(device: torch.device) -> bool:
    """On Apple's GPUs, some releases of torch get a batch norm's gradient wrong in that layout. With CUDA, it is
    reported to be slower on Windows, and without tensor cores."""
    if device.type == "cuda":
        return sys.platform != "win32" and cards.best_precision(device.index) != "fp32"
    return device.type != "mps"


def to_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """With one wait for a GPU, and one copy of each vector that several of them are views of."""
    if not (devices := {x.device for x in tensors if x.is_cuda}):
        return [x.cpu() for x in tensors]
    vectors: dict[tuple[int, torch.dtype], Tensor] = {}
    copies = []
    for x in tensors:
        storage = x.untyped_storage()
        if (key := (storage.data_ptr(), x.dtype)) not in vectors:
            whole = x.as_strided([storage.nbytes() // x.itemsize], [1], 0)
            vectors[key] = whole.to("cpu", non_blocking=True)
        copies.append(vectors[key].as_strided(x.shape, x.stride(), x.storage_offset()))
    for device in devices:
        torch.cuda.current_stream(device).synchronize()
    return copies


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)}, CUDA {torch.version.cuda})"
    if device.type == "cpu":
        threads, instructions = torch.get_num_threads(), torch.backends.cpu.get_cpu_capability()
        return f"cpu ({platform.machine()}, {instructions}, {counted(threads, 'thread')})"
    return str(device)


def free_memory(device: torch.device) -> int:
    """The bytes that this process may still take there."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    import psutil

    free, process = [psutil.virtual_memory().available], psutil.Process()
    if sys.platform == "linux":  # where a container, a scheduler or ulimit may allow less than the host has
        used = process.memory_info()
        free += [limit - used.rss for limit in _cgroup_limits()]
        for kind, taken in ((psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data)):
            if (limit := process.rlimit(kind)[0]) != psutil.RLIM_INFINITY:
                free.append(limit - taken)
    return min(free)


def _cgroup_limits(root: Path = Path("/")) -> Iterator[int]:
    """Of our own control group and of those above it, in either version."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controller, group = line.split(":", 2)
        name = "memory.limit_in_bytes" if controller else "memory.max"
        for folder in (Path(group.lstrip("/")), *Path(group.lstrip("/")).parents):
            with suppress(OSError, ValueError):  # no such file, or "max"
                yield int((root / "sys/fs/cgroup" / controller / folder / name).read_text())


@contextmanager
def memory_advice(batch: int | None = None) -> Iterator[None]:
    """Turn a failed allocation into advice. The batch size is part of the experiment, so we never change it."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not NO_MEMORY.search(str(error)):
            raise
        if batch is None:
            raise RunError("out of memory; try a smaller --imgsz or model, or --device cpu") from error
        advice = f"--batch {batch // 2}" if batch > 1 else "a smaller --imgsz or model"
        raise RunError(f"out of memory at --batch {batch}; try {advice}") from error
