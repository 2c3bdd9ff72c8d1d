"""Timing two things against each other."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from kbisect.model.trial import Report

Timer = Callable[[], float]  # seconds for one call

_WARM_UP_CALLS, _WARM_UP_SECONDS = 3, 0.05
_TURN_SECONDS, _MOST_CALLS_A_TURN = 0.01, 25
_LEAST_ROUNDS, _MOST_ROUNDS = 9, 61
_BUDGET_SECONDS, _LONG_CALL_SECONDS = 5.0, 0.25
_PLAIN_ROUNDS, _PLAIN_FACTOR = 3, 4.0  # so far from the threshold, a slow thing needs no more rounds
_DEVIATIONS = 2.6  # of the sign test on the rounds' ratios


def timer_of(call: Callable[[], object], warm_up: int | None = None) -> Timer:
    """Returns a timer of the median of a few calls. Each starts with a cold L2, and ends when the device is idle."""
    on_gpu = torch.cuda.is_initialized()
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size if on_gpu else 0
    evictor = torch.empty(2 * l2_bytes, dtype=torch.uint8, device="cuda") if on_gpu else None

    def once() -> float:
        if evictor is not None:
            evictor.zero_()
            torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        if on_gpu:
            torch.cuda.synchronize()  # every stream, which a pair of events would not see
        return time.perf_counter() - start

    def calls(least: int, seconds: float, most: int) -> list[float]:
        times = [once() for _ in range(least)]
        while sum(times) < seconds and len(times) < most:
            times.append(once())
        return times

    if warm_up is None:
        once()  # which may compile
        if once() < _LONG_CALL_SECONDS:
            calls(_WARM_UP_CALLS - 2, _WARM_UP_SECONDS, 10 * _MOST_CALLS_A_TURN)
    else:
        calls(warm_up, 0, 0)
    return lambda: statistics.median(calls(1, _TURN_SECONDS, _MOST_CALLS_A_TURN))


@dataclass
class Timings:
    before: list[float]
    after: list[float]

    @property
    def ratio(self) -> float:
        return statistics.median(self.after) / statistics.median(self.before)

    @property
    def report(self) -> Report:
        return {
            "speedup": 1 / self.ratio,
            "ref_time_ms": 1e3 * statistics.median(self.before),
            "ref_spread_ms": 1e3 * _spread(self.before),
            "new_time_ms": 1e3 * statistics.median(self.after),
            "new_spread_ms": 1e3 * _spread(self.after),
        }

    @property
    def bounds(self) -> tuple[float, float]:
        """The bounds of the typical ratio, with about 99% confidence, however the noise is distributed."""
        ratios = sorted(after / before for before, after in zip(self.before, self.after, strict=True))
        outside = max(0, math.floor((len(ratios) - _DEVIATIONS * math.sqrt(len(ratios))) / 2))
        return ratios[outside], ratios[-1 - outside]


def race(before: Timer, after: Timer, threshold: float, rounds: int | None = None) -> Timings:
    """Times both in turns, so that drift hits them alike, until their ratio is clearly on one side of `threshold`."""
    result, start = Timings([], []), time.monotonic()
    while len(result.before) < (rounds or _MOST_ROUNDS):
        turns = [(before, result.before), (after, result.after)]
        for timer, times in turns[:: -1 if len(result.before) % 2 else 1]:
            times.append(timer())
        low, high = result.bounds
        is_late, is_plain = time.monotonic() - start > _BUDGET_SECONDS, low > _PLAIN_FACTOR * threshold
        has_enough = len(result.before) >= (_PLAIN_ROUNDS if is_late and is_plain else _LEAST_ROUNDS)
        if not rounds and has_enough and (is_late or not low <= threshold <= high):
            break
    return result


def _spread(times: list[float]) -> float:
    """Returns the interquartile range."""
    low, _, high = statistics.quantiles(times, n=4) if times[1:] else [0.0] * 3
    return high - low
