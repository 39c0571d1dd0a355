"""The processes that train together under torchrun. Alone, every exchange here does nothing."""

import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, distributed

from shuffledet.errors import InputError, RunError
from shuffledet.hardware import current, pick_device

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    index: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        return self.index == 0

    @property
    def share(self) -> slice:
        """This rank's part of any list that all ranks hold."""
        return slice(self.index, None, self.count)

    def sum(self, values: Tensor) -> Tensor:
        """Add `values` up over the ranks, in place."""
        if self.count > 1:
            distributed.all_reduce(values)
        return values

    def merge(self, share: list[T]) -> list[T]:
        """The whole list that each rank's `share` was cut from."""
        if self.count == 1:
            return share
        shares: list[Any] = [None] * self.count
        distributed.all_gather_object(shares, share)
        return [shares[i % self.count][i // self.count] for i in range(sum(map(len, shares)))]

    def from_leader(self, work: Callable[[], T]) -> T:
        """The leader does `work`, and every rank gets its result or its complaint."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None]
        if self.leads:
            try:
                outcome = [work()]
            except (InputError, RunError) as error:
                outcome = [error]
        distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], InputError | RunError):
            raise outcome[0]
        return outcome[0]

    def restarted(self) -> bool:
        """Whether torchrun has started the job again. Only the machine that saw the failure counts it."""
        return any(self.merge([int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))]))


ALONE = Ranks()


@contextmanager
def join(device: str) -> Iterator[Ranks]:
    """Meet the other ranks, if torchrun started any."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ALONE
        return
    chosen = pick_device(device)
    store, rank, count = next(distributed.rendezvous("env://"))
    store = distributed.PrefixStore(_name_this_attempt(store, rank, count), store)
    has_nccl = chosen.type == "cuda" and distributed.is_nccl_available()  # Windows has none
    backend, gpu = ("nccl", chosen) if has_nccl else ("gloo", None)
    distributed.init_process_group(backend, store=store, rank=rank, world_size=count, device_id=gpu)
    # NCCL's orderly end waits for the other ranks, and after an error here they are waiting for this one.
    leave = (
        distributed.distributed_c10d._abort_process_group if has_nccl else distributed.destroy_process_group
    )
    try:
        with current(chosen):
            yield Ranks(rank, count)
        leave = distributed.destroy_process_group
    except RuntimeError as error:
        if not (isinstance(error, distributed.DistError) or "gloo" in str(error)):
            raise
        raise RunError(f"rank {rank} lost touch with another: {str(error).splitlines()[0]}") from error
    finally:
        leave()


def _name_this_attempt(store: distributed.Store, rank: int, count: int) -> str:
    """torchrun's store outlives a restart, and a rank that read a dead one's address from it would hang.
    So the leader picks a new name for the keys, and answers whoever asks until all the living have it."""
    name = uuid.uuid4().hex
    if rank:
        store.set(f"asks/{rank}", name)
        name = store.get(f"answer/{name}").decode()
        store.add(f"told/{name}", 1)
    while not rank and store.add(f"told/{name}", 0) < count - 1:
        for other in range(1, count):
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", name)
        time.sleep(0.05)
    return name
