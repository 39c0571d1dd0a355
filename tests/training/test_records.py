"""A run's log file, and TensorBoard's events."""

import csv
import re
import sys
from functools import partial

import pytest

import shuffledet
from shuffledet import InputError
from shuffledet.logs import log
from tests import toys


def stop_after_an_epoch(now):
    if now.row:
        raise RuntimeError("the \x1b[2Jend\nof it")


def test_the_log_has_notes_epochs_and_the_error_and_goes_on_after_a_resume(quick, caplog, request):
    request.addfinalizer(partial(log.setLevel, log.level))
    log.setLevel("WARNING")  # importing the command line lowers it
    with pytest.raises(RuntimeError):
        toys.run(quick, on_progress=stop_after_an_epoch)
    shuffledet.train(resume=quick["out"])
    text = (quick["out"] / "train.log").read_text(encoding="utf-8")
    order = (
        "32 training",
        "epoch 1/2 .*box_loss",
        r"error: the \\x1b\[2Jend\n    of it",
        "epoch 2/2",
        "finished",
    )
    assert re.search(".*".join(order), text, re.DOTALL), text
    assert "32 training" not in caplog.text  # the caller has not asked for notes


def test_tensorboard_gets_what_the_table_has(quick):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = toys.run(quick | {"tensorboard": True})
    events = reader.EventAccumulator(str(run.out / "tensorboard")).Reload()
    rows = list(csv.DictReader((run.out / "metrics.csv").read_text().splitlines()))
    losses = {event.step: event.value for event in events.Scalars("loss/box_loss")}
    assert losses == pytest.approx({int(row["epoch"]): float(row["box_loss"]) for row in rows})
    assert events.Scalars("val/box_map")[-1].value == pytest.approx(float(rows[-1]["box_map"]))


def test_a_missing_tensorboard_is_named_before_a_folder_is_made(quick, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch.utils.tensorboard", None)
    with pytest.raises(InputError, match=r"\[tensorboard\]"):
        toys.run(quick | {"tensorboard": True})
    assert not quick["out"].exists()
