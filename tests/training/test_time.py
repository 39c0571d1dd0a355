"""On a clock that moves only with the work, so that nothing here depends on the machine."""

import signal
import time
from types import SimpleNamespace

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import shuffledet
from shuffledet import InputError
from shuffledet.settings.config import gather_settings
from shuffledet.settings.schema import seconds
from shuffledet.training.loop import Loop
from shuffledet.training.pace import Forecast
from tests import toys


@pytest.fixture
def clock(monkeypatch):
    """Each step takes `cost(now)` seconds."""

    class Clock:
        now, cost, rates = 1000.0, staticmethod(lambda now: 2), []

    def take_step(loop, number, *rest, take=Loop.take_step):
        Clock.now += Clock.cost(Clock.now - 1000)
        Clock.rates.append(loop.schedule.lr(number) / loop.job.settings.lr)
        take(loop, number, *rest)

    monkeypatch.setattr(time, "monotonic", lambda: Clock.now)
    monkeypatch.setattr(Loop, "take_step", take_step)
    return Clock


@pytest.mark.parametrize("later_cost", [1, 2, 4])
def test_a_run_ends_on_time_even_if_the_machine_changes_speed(quick, clock, later_cost):
    clock.cost = staticmethod(lambda now: 2 if now < 40 else later_cost)
    run = toys.run(quick | {"epochs": None, "time": "2m"})
    assert 114 <= clock.now - 1000 <= 123
    assert max(clock.rates[3:]) > 0.85 and clock.rates[-1] < 0.1
    saved = yaml.safe_load((run.out / "config.yaml").read_text())
    assert (saved["time"], saved["epochs"]) == (None, run.epochs) == (None, -(-len(clock.rates[3:]) // 4))
    assert shuffledet.train(resume=run.out).box.map == run.box.map


def test_a_stopped_run_resumes_with_the_time_that_it_had_left(quick, clock):
    with pytest.raises(KeyboardInterrupt):
        stop = lambda now: now.epoch == 4 and signal.raise_signal(signal.SIGINT)  # noqa: E731
        toys.run(quick | {"epochs": None, "time": "1m"}, on_progress=stop)
    clock.now += 5000
    assert 57 <= shuffledet.train(resume=quick["out"]).seconds == clock.now - 6000 <= 61


def test_time_and_epochs_exclude_each_other(quick, tmp_path):
    with pytest.raises(InputError, match="--time or --epochs"):
        shuffledet.train(**quick, time="1m")
    (tmp_path / "run.yaml").write_text("epochs: 5")
    assert gather_settings(tmp_path / "run.yaml", {"time": "1m"}).epochs is None


@pytest.mark.parametrize("text", ["10", 10, "10 days", "-1m", "m"])
def test_a_time_needs_a_unit(text):
    with pytest.raises(InputError, match="should have a unit"):
        gather_settings(None, {"time": text})


@settings(derandomize=True, max_examples=20)
@given(st.integers(0, 99), st.integers(0, 99), st.sampled_from(["{}h{}m", "{} H {} min", "{}.0h {}m0s"]))
def test_durations(hours, minutes, form):
    assert (
        seconds(gather_settings(None, {"time": form.format(hours, minutes)}).time)
        == 3600 * hours + 60 * minutes
    )


def test_a_slow_first_step_does_not_lengthen_the_forecast(monkeypatch):
    readings = iter([0, 20, 21, 22])
    monkeypatch.setattr("shuffledet.training.pace.time", SimpleNamespace(monotonic=lambda: next(readings)))
    forecast = Forecast(0)
    assert [forecast.seconds_left(step / 100) for step in (1, 2, 3)] == pytest.approx([1980, 98, 97])
