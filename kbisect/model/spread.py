"""Judging a number, or a curve of them, against the baseline's own spread."""

import math
import re
import statistics
from dataclasses import replace

from kbisect.model.trial import Status, Verdict

MAX_VALUES = 100_000
_RUNS_IF_STEADY, _RUNS_IF_NOISY = 3, 8
# Student's t with 7 degrees of freedom passes this once in two thousand runs.
_DEVIATIONS = 6.5
# A steady baseline has no spread, but an honest change still rounds differently.
_LEAST_RELATIVE = 1e-4


def as_value(number: str | int | float) -> int | float:
    """Returns a number as it is judged and saved: a whole one stays whole, folded into 64 bits if it must be."""
    if isinstance(number, float) or not re.fullmatch(r"\s*[-+]?\d{1,4000}\s*", str(number)):
        return float(number)
    whole = int(number)
    return whole if abs(whole) < 2**63 else whole % (2**61 - 1)


def sample(baselines: list[list[float]]) -> list[list[float]] | None:
    """Returns the runs to judge against, or None if more are needed: the first ones, so that the rule stays put."""
    first = baselines[:_RUNS_IF_STEADY]
    if len(first) == _RUNS_IF_STEADY and all(run == first[0] for run in first):
        return first
    return baselines[:_RUNS_IF_NOISY] if len(baselines) >= _RUNS_IF_NOISY else None


def not_finite(verdict: Verdict) -> Verdict | None:
    for step, value in enumerate(verdict.values or []):
        if not math.isfinite(value):
            return _wrong(verdict, "NaN" if math.isnan(value) else "Inf", f"{_name(verdict, step)} is {value}")
    return None


def judge(verdict: Verdict, runs: list[list[float]], atol: float | None, rtol: float | None) -> Verdict:
    values = verdict.values or []
    lengths = sorted({len(run) for run in runs})
    if not lengths[0] <= len(values) <= lengths[-1]:
        return _wrong(verdict, "shape", f"{len(values)} values; the baseline gives {lengths[0]}")
    steps = list(zip(*runs, strict=False))
    means = [statistics.fmean(step) for step in steps]
    spreads = [statistics.stdev(step) for step in steps]
    # Along a curve some step always has a small spread by luck.
    least_spread, size = statistics.median(spreads), statistics.median(map(abs, means))

    def allowed(mean: float, spread: float) -> float:
        if atol is not None or rtol is not None:
            return (atol or 0) + (rtol or 0) * abs(mean)
        return _DEVIATIONS * max(spread, least_spread) + _LEAST_RELATIVE * max(abs(mean), size or 1e-2)

    # A count or a checksum that the baseline repeats has no rounding to allow for.
    for step, (value, usual) in enumerate(zip(values, steps, strict=False)):
        is_exact = atol is None and rtol is None and not least_spread and len(set(usual)) == 1
        if is_exact and isinstance(value, int) and isinstance(usual[0], int) and value != usual[0]:
            return _wrong(verdict, "values", f"{_name(verdict, step)} is {value}; the baseline gives {usual[0]}")
    limits = [max(allowed(mean, spread), 1e-300) for mean, spread in zip(means, spreads, strict=True)]
    margins = [abs(value - mean) / limit for value, mean, limit in zip(values, means, limits, strict=False)]
    if (margin := max(margins)) <= 1:
        return replace(verdict, margin=margin)
    step = next(index for index, each in enumerate(margins) if each > 1)
    detail = f"{_name(verdict, step)} is {values[step]:.6g}; the baseline gives {means[step]:.6g} ± {limits[step]:.2g}"
    return _wrong(verdict, "values", detail, margin)


def _name(verdict: Verdict, step: int) -> str:
    return "the value" if len(verdict.values or []) == 1 else f"step {step}"


def _wrong(verdict: Verdict, kind: str, detail: str, margin: float = math.inf) -> Verdict:
    return replace(verdict, status=Status.WRONG_RESULT, signature=f"wrong_result: {kind}", detail=detail, margin=margin)
