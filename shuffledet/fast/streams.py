"""A nano's kernels are too small to fill a GPU, so a CUDA graph runs independent ones on several streams."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeVar

import torch

T = TypeVar("T")
STREAMS = 8


def recording(device: torch.device) -> bool:
    """Outside a graph the host is the slower one, and streams would only add to its work."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@cache
def side_stream(device: torch.device, number: object) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def side_by_side(works: Sequence[Callable[[], T]], device: torch.device) -> list[T]:
    """The results of works that do not depend on each other. The caller must hold their inputs until it returns."""
    if not recording(device):
        return [work() for work in works]
    main, results = torch.cuda.current_stream(device), []
    streams = [side_stream(device, number) for number in range(min(len(works), STREAMS))]
    for stream in streams:
        stream.wait_stream(main)
    for number, work in enumerate(works):
        with torch.cuda.stream(streams[number % STREAMS]):
            results.append(work())
    for stream in streams:
        main.wait_stream(stream)
    return results
