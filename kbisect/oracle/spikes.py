"""Telling when a loss or a gradient norm is far outside its own history."""

from collections import deque
from statistics import median

from kbisect.oracle import limits


class SpikeWatch:
    """The recent values of one curve."""

    def __init__(self, over_median: float) -> None:
        self._over_median = over_median
        self._recent: deque[float] = deque(maxlen=limits.SPIKE_HISTORY)
        self._first = 0.0  # the median of the first steps

    def usual_beside(self, value: float) -> float | None:
        """Takes a finite value in. Returns the median of those before it if it is a spike, and otherwise None."""
        recent, usual = self._recent, None
        if len(recent) >= limits.LEAST_SPIKE_HISTORY and value > (highest := max(recent)):
            middle = median(recent)
            is_far = value - middle > max(
                limits.SPIKE_OVER_RANGE * (highest - middle), (self._over_median - 1) * abs(middle)
            )
            usual = middle if is_far and abs(value) > limits.SPIKE_OVER_FIRST * abs(self._first) else None
        recent.append(value)
        if len(recent) == limits.LEAST_SPIKE_HISTORY:
            self._first = median(recent)
        return usual
