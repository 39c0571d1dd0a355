"""Records work as a CUDA graph, so that the host launches one thing and not thousands."""

import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from shuffledet.data.batches.plan import Plan
from shuffledet.model.network import Network

T = TypeVar("T")
_RECORDING = threading.Lock()  # CUDA records one graph at a time in a process


def is_watched(network: Network) -> bool:
    """A graph would pass its rows' hooks by."""
    return any(row._forward_hooks for row in network.rows)


class Graphs(Generic[T]):
    """A graph fixes shapes and addresses, so there is one for each shape of the inputs, which are copied in.
    They share their memory: a result holds until the next call."""

    def __init__(self, room: int) -> None:
        self.room = room
        self._graphs: dict[
            Hashable, tuple[torch.cuda.CUDAGraph, list[Tensor], T]
        ] = {}  # the latest used last

    def __call__(self, work: Callable[..., T], inputs: Sequence[Tensor], variant: Hashable = None) -> T:
        key = (variant, *(x.shape for x in inputs))
        self._graphs[key] = self._graphs.pop(key) if key in self._graphs else self._record(work, inputs)
        graph, slots, result = self._graphs[key]
        if len(self._graphs) > self.room:
            del self._graphs[next(iter(self._graphs))]
        for slot, x in zip(slots, inputs, strict=True):
            slot.copy_(x)
        graph.replay()
        return result

    def clear(self) -> None:
        self._graphs.clear()

    def _record(self, work: Callable[..., T], inputs: Sequence[Tensor]) -> Any:
        graph, slots = torch.cuda.CUDAGraph(), [x.clone() for x in inputs]
        pool = next((other.pool() for other, *_ in self._graphs.values()), None)
        with _RECORDING, torch.cuda.graph(graph, pool=pool, capture_error_mode="thread_local"):
            return graph, slots, work(*slots)


class CapturedStep:
    """Called like a Step. The pixels, `lr` and `ema_weight` must stay where they are."""

    def __init__(self, step: Callable[..., None]) -> None:
        self.step = step
        self._graphs: Graphs[None] = Graphs(room=2)  # with an update, and without
        self._shape: Sequence[int] = ()
        self._seen: set[bool] = set()

    def __call__(
        self, plan: Plan, shape: Sequence[int], lr: Tensor, ema_weight: Tensor, due: bool = True
    ) -> None:
        def work(*fields: Tensor) -> None:
            self.step(Plan(plan.pixels, *fields), shape, lr, ema_weight, due)

        if shape != self._shape:
            self._shape, self._seen = shape, set()
            self._graphs.clear()
        if due in self._seen:
            self._graphs(work, plan[1:], due)
        else:  # libraries choose their kernels on a first run, which cannot be recorded
            self._seen.add(due)
            work(*plan[1:])


class CapturedCall(Generic[T]):
    """A function of a batch of images, which is recorded once a shape has come often enough to repay that."""

    PLAIN_CALLS = 3

    def __init__(self) -> None:
        self._graphs: Graphs[T] = Graphs(room=8)
        self._calls: Counter[torch.Size] = Counter()

    def __call__(self, work: Callable[[Tensor], T], images: Tensor) -> T:
        self._calls[images.shape] += 1
        return self._graphs(work, [images]) if self._calls[images.shape] > self.PLAIN_CALLS else work(images)
