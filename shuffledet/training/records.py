"""What a run writes as it goes, for people to follow: its log file, and TensorBoard's events."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from shuffledet.errors import needs_extra
from shuffledet.logs import Transcript
from shuffledet.training.folder import RunFolder
from shuffledet.training.loop import Loop, Progress


def event_writer() -> Any:
    with needs_extra("tensorboard"):
        from torch.utils.tensorboard import SummaryWriter
    return SummaryWriter


@contextmanager
def recording(loop: Loop, folder: RunFolder, transcript: Transcript) -> Iterator[Callable[[Progress], None]]:
    """Yields the function that records each epoch."""
    with ExitStack() as stack:
        stack.enter_context(transcript.written_to(folder.log))
        events = None
        if loop.job.settings.tensorboard:
            # A killed run may have shown epochs that its checkpoint lacks, and that are now trained again.
            following = loop.state.history[-1]["epoch"] + 1 if loop.state.history else 0
            events = stack.enter_context(event_writer()(str(folder.events.absolute()), purge_step=following))

        def record(now: Progress) -> None:
            if not now.row:
                return
            values = {key: value for key, value in now.row.items() if key != "epoch" and value is not None}
            figures = "  ".join(f"{key} {round(value, 5):g}" for key, value in values.items())
            transcript.add(f"epoch {now.epoch}/{now.epochs}  {figures}")
            if events:
                for key, value in values.items():
                    events.add_scalar(f"{_section(key)}/{key}", value, now.epoch)
                events.flush()

        yield record


def _section(column: str) -> str:
    return "loss" if column.endswith("_loss") else "val" if "_map" in column else "run"
