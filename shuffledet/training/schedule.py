"""What changes over a run: the learning rate, the EMA's decay, the image size and the augmentation."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from shuffledet.data.batches.plan import Augmentation
from shuffledet.settings.schema import Resolved

MAX_EMA_STEPS = 10_000
MIN_SIDE = 128  # below this, a smaller image saves little time and loses much
_SHARES = np.linspace(0, 1, 101)


@dataclass
class Schedule:
    """Phases are shares of the run, so one recipe serves any length."""

    settings: Resolved
    steps: int  # a run with a --time revises it as it goes
    shape: tuple[int, int]  # of the full-size canvas
    stride: int

    def lr(self, step: int) -> float:
        """Up in a line, level, then down in a line to zero."""
        warmup, decay = self.settings.warmup * self.steps, self.settings.decay * self.steps
        rising = (step + 1) / max(warmup, self.settings.warmup_steps) if warmup else 1
        falling = (self.steps - step) / decay if decay else 1
        return self.settings.lr * min(rising, falling, 1)

    def due(self, step: int) -> bool:
        """Whether this step ends a group of `accumulate`, and so updates the weights."""
        return (step + 1) % self.settings.accumulate == 0 or step + 1 == self.steps

    def ema_weight(self, step: int) -> float:
        """One minus the EMA's decay. It remembers a fixed share of the steps so far, so it never lags far."""
        return 1 / min(1 + self.settings.average * step, MAX_EMA_STEPS)

    def augmentation(self, step: int) -> Augmentation:
        settings, done = self.settings, step / max(self.steps, 1)
        # Early steps learn coarse things, which small images teach at a fraction of the cost.
        start = min(max(settings.start_size, MIN_SIDE / max(self.shape)), 1)
        size = start + (1 - start) * min(done / settings.grow, 1) if settings.grow else 1
        longest = round(max(self.shape) * size / self.stride) * self.stride
        rows, columns = (max(round(side * longest / max(self.shape) / self.stride), 1) for side in self.shape)
        closing = done >= 1 - settings.close_mosaic  # the run ends on images like those that it will be given
        return Augmentation(
            shape=(rows * self.stride, columns * self.stride),
            longest=longest,
            mosaic=0 if closing else settings.mosaic,
            focus=settings.focus,
            zoom=settings.zoom / 2 if closing else settings.zoom,
            shift=settings.shift,
            mirror=settings.mirror,
            flipud=settings.flipud,
            hue=settings.hue,
            saturation=settings.saturation,
            brightness=settings.brightness,
        )

    def work(self, step: int) -> float:
        """The share of the run's pixels that come before `step`, from which the time left follows."""
        return float(np.interp(step / max(self.steps, 1), _SHARES, self._work_curve))

    def revise(self, step: int, work: float) -> None:
        """Choose the length in which this share of the work comes before `step`."""
        self.steps = (
            step if work >= 1 else max(round(step / np.interp(work, self._work_curve, _SHARES)), step + 1)
        )

    @cached_property
    def _work_curve(self) -> np.ndarray:
        hundred = replace(self, steps=100)
        pixels = np.cumsum([0] + [np.prod(hundred.augmentation(step).shape) for step in range(100)])
        return pixels / pixels[-1]
