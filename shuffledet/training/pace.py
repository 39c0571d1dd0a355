"""A run and the clock."""

import time

PICTURES_SECONDS = 2.0  # that the plots and pictures take after the last step


class Forecast:
    """The first step may compile kernels, so its time counts only until there is another."""

    def __init__(self, work: float) -> None:
        self._since, self._work, self._is_warm = time.monotonic(), work, False

    def seconds_left(self, work: float) -> float:
        now = time.monotonic()
        left = (now - self._since) * (1 - work) / max(work - self._work, 1e-9)
        if not self._is_warm:
            self._since, self._work, self._is_warm = now, work, True
        return left


class Pace:
    """`--time`: a run that ends when its time does. Its schedule follows the clock, so a machine may change speed."""

    def __init__(self, deadline: float, work: float) -> None:
        """`work` is the share of the run that is already done."""
        self.deadline, self.work = deadline, work
        self.reserve = PICTURES_SECONDS  # for all that follows the last step
        self._seen = time.monotonic()

    def advance(self) -> float:
        """The share of the work that must be done by now. What is left of it is spread over the time left."""
        now, before = time.monotonic(), self._seen
        left, self._seen = self.deadline - self.reserve - before, now
        self.work = 1 if now - before >= left else self.work + (1 - self.work) * (now - before) / left
        return self.work
