"""`--device 0,1` hands the same command to torchrun."""

import os
import sys
from typing import Any


def under_torchrun(flags: dict[str, Any], cfg: str | None) -> None:
    """If several devices are named, this process becomes torchrun, and does not return."""
    from shuffledet.config import read_config

    device = str(((read_config(cfg) if cfg else {}) | flags).get("device"))
    if "," in device and "LOCAL_RANK" not in os.environ:
        from shuffledet.hardware import pick_device

        devices = [pick_device(name) for name in device.split(",")]
        torchrun = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={len(devices)}"]
        os.execv(sys.executable, [sys.executable, *torchrun, "-m", "--", "shuffledet", *sys.argv[1:]])
