"""Which NVIDIA cards this build of PyTorch can use and in what precision, and why it cannot use the others."""

import os
import re
import subprocess
from functools import cache

import torch

from shuffledet.logs import log

_BUILDS = "https://pytorch.org/get-started/locally/"


def first_usable() -> int | None:
    """The card that `auto` takes. If there are cards but none will do, a warning says why."""
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    index = next((index for index in range(count) if _has_kernels(index)), None)
    if index is None and (reason := obstacle(0)):
        _warn_once(f"using the CPU, because {reason}")
    return index


def obstacle(index: int) -> str | None:
    """Why PyTorch cannot use this card. None if it can, or if there is no card."""
    build = f"PyTorch {torch.__version__}"
    if torch.cuda.is_available():
        if _has_kernels(index):
            return None
        card = torch.cuda.get_device_properties(index)
        return (
            f"{build} has no kernels for the {card.name} (compute capability {card.major}.{card.minor}); "
            f"choose another build at {_BUILDS}"
        )
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")  # the usual way to ask for the CPU
    if is_hidden or not (name := _drivers_card()):
        return None
    if torch.version.cuda:
        return (
            f"{build} cannot reach the {name}; update its driver for CUDA {torch.version.cuda}, "
            f"or choose another build at {_BUILDS}"
        )
    return f"{build} was built without CUDA and cannot use the {name}; choose a CUDA build at {_BUILDS}"


def best_precision(index: int | None) -> str:
    """fp16 on the generation before bf16, unless the card is one of those that were made without tensor cores."""
    card = torch.cuda.get_device_properties(index)
    if card.major >= 8:
        return "bf16"
    return "fp16" if card.major == 7 and not re.search(r"GTX|\bMX ?\d|\bT\d{3}", card.name) else "fp32"


def _has_kernels(index: int) -> bool:
    """Machine code (sm) runs on later cards of its own generation, and PTX (compute) on all later cards."""
    card = torch.cuda.get_device_properties(index)
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    return not targets or any(  # an AMD build names none
        (int(major), int(minor)) <= (card.major, card.minor)
        and (kind == "compute" or int(major) == card.major)
        for kind, major, minor in targets
    )


@cache
def _drivers_card() -> str | None:
    """The first card's name. NVIDIA's driver brings this program, so without one nothing is started."""
    try:
        listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=5).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(r"GPU \d+: (.+?) \(UUID", listing.decode(errors="replace"))
    return found[1] if found else None


@cache
def _warn_once(message: str) -> None:
    log.warning(message)
