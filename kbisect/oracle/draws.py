"""Judging a function that draws its random numbers in its own way: by a two-sample test against the original.

Each run is cut down to a few statistics. A difference counts if it is far beyond chance, and beyond rounding too.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from kbisect.model.trial import Status, Verdict
from kbisect.oracle import limits
from kbisect.oracle.leaves import Leaves
from kbisect.oracle.tolerance import roundoff

_PILOT_RUNS = limits.DRAWS // 2
_MOST_ROWS = 256


class Draw(NamedTuple):
    """The tensors of one seeded run of a function."""

    outputs: Leaves
    cotangents: Leaves  # by the output's name
    gradients: Leaves
    inputs: Leaves  # by the gradient's name
    narrowest: torch.dtype
    generators: str = ""  # the random generators' state after the run


class _Statistic(NamedTuple):
    value: torch.Tensor
    room: float  # for rounding
    is_a_fault: bool = False  # its words say what is wrong, since its number would mean nothing to the reader


def judge_draws(original: Callable[[int], Draw], replacement: Callable[[int], Draw]) -> Verdict | None:
    """Judges two functions over many seeds. Returns None if they draw alike: a plain comparison then sees more."""
    usual, own, another = original(0), replacement(0), original(1)
    unit, apart, by_chance = roundoff(usual.narrowest), _distance(usual, own), _distance(usual, another)
    # The draws may move the output less than rounding does, as those before an adapter that starts at zero.
    is_rounding = own.generators == usual.generators and apart <= len(usual.outputs) * max(8 * unit, 1e-5) ** 2
    if apart <= limits.SAME_DRAWS * by_chance or not by_chance or is_rounding:
        return None
    means: Leaves = {}
    for seed in range(_PILOT_RUNS):
        for name, leaf in _floats(original(seed)).items():
            means[name] = means.get(name, 0) + leaf / _PILOT_RUNS
    expected, actual = (
        _sample(run, means, unit, first)
        for run, first in ((original, _PILOT_RUNS), (replacement, _PILOT_RUNS + limits.DRAWS + 1))
    )
    margins = {key: _margin(actual.get(key, []), wanted) for key, wanted in expected.items()}
    wrong = [key for key, margin in margins.items() if not margin <= 1]
    margin = max(margins.values(), default=0.0)
    if not wrong:
        return Verdict(Status.PASS, margin=margin, compared=len(means))
    # The first statistic is the plainest, and a wrong output explains a wrong gradient.
    name, words = key = wrong[0]
    status = Status.WRONG_GRADIENT if name.startswith("gradient") else Status.WRONG_RESULT
    detail = f"{name}: {words} is off"
    if expected[key][0].is_a_fault:
        detail = f"{name}: {words}"
    elif actual.get(key) and actual[key][0].value.numel() == 1:
        got, wanted = (float(torch.stack([each.value for each in side[key]]).mean()) for side in (actual, expected))
        detail = f"{name}: {words} is {got:.4g}; expected {wanted:.4g}"
    return Verdict(
        status, f"over {limits.DRAWS} calls with other seeds, {detail}", f"{status}: values", margin=margins[key]
    )


def _sample(
    run: Callable[[int], Draw], means: Leaves, unit: float, first: int
) -> dict[tuple[str, str], list[_Statistic]]:
    sample: dict[tuple[str, str], list[_Statistic]] = {}
    last = run(first)
    for seed in range(first + 1, first + limits.DRAWS + 1):
        draw = run(seed)
        for name, words, statistic in _statistics(draw, last, means, unit):
            sample.setdefault((name, words), []).append(statistic)
        last = draw
    return sample


def _statistics(draw: Draw, last: Draw, means: Leaves, unit: float) -> Iterator[tuple[str, str, _Statistic]]:
    leaves, earlier, off = _floats(draw), _floats(last), {}
    for name, mean in means.items():
        if name not in leaves or not leaves[name].shape == earlier[name].shape == mean.shape:
            continue
        leaf, power = leaves[name], mean.square().mean().clamp(min=1e-30)
        off[name] = deviation = leaf - mean
        rounding = max(4 * unit, 1e-4)

        def statistic(value: torch.Tensor, share: float = 0.0, least: float = rounding) -> _Statistic:
            return _Statistic(value, share * float(value.abs().max()) + least)

        zeros = (leaf.abs() <= 1e-5 * power.sqrt()).float().mean()
        yield name, "the share of elements that are dropped", statistic(zeros, least=limits.RATE_ROOM / 2)
        yield name, "the scale", statistic((leaf * mean).mean() / power, limits.RATE_ROOM / 2)
        yield name, "the variance", statistic(deviation.square().mean() / power, 4 * limits.RATE_ROOM, rounding**2)
        change = (leaf - earlier[name]).square().mean() / power
        yield (
            name,
            "how much its result varies from call to call",
            statistic(change, 4 * limits.RATE_ROOM, rounding**2),
        )
        if leaf.dim() > 1:
            # Weighted by the mean, the elements of a row that shares one draw add up, and others cancel.
            weighted = (deviation * mean / power).flatten(0, -2)
            for dim, words in ((0, "a column"), (1, "a row")):
                together = (weighted.mean(dim).square().mean() + rounding**2).log10()
                shared = f"only one of the two reuses a random number across {words}. Check the generator's offsets"
                yield name, shared, _Statistic(together, 0.1, is_a_fault=True)
            rows = (leaf * mean / power).flatten(0, -2).mean(1)
            if rows.numel() * 16 <= leaf.numel():  # with fewer in a row, its mean is far from normal
                yield name, "the scale of some row", statistic(torch.cat((rows[:_MOST_ROWS], rows[-_MOST_ROWS:])), 0.1)
    # A backward pass with a mask of its own is right on average, and has nothing to do with the forward pass.
    for name in off.keys() & draw.gradients.keys() & draw.inputs.keys():
        backward = off[name] * draw.inputs[name].float()
        for output in off.keys() & draw.cotangents.keys():
            forward = off[output] * draw.cotangents[output].float()
            spread = (forward.norm() * backward.norm()).clamp(min=1e-30)
            words = f"the backward pass does not use the random numbers that made {output}. Save the mask or the seed"
            if forward.shape == backward.shape:
                yield (
                    name,
                    words,
                    _Statistic((forward * backward).sum() / spread, 4 * limits.RATE_ROOM, is_a_fault=True),
                )
            # Where the output is linear in this input, the two sums are equal in every run.
            whole = (leaves[output] * draw.cotangents[output]).sum() - (leaves[name] * draw.inputs[name]).sum()
            gap = (whole.abs() / spread.sqrt()).clamp(min=32 * max(unit, 1e-4)).log10()
            yield name, f"{words} for it", _Statistic(gap, 0.1, is_a_fault=True)


def _margin(actual: list[_Statistic], expected: list[_Statistic]) -> float:
    if len(expected) < limits.DRAWS:
        return 0.0
    if len(actual) < limits.DRAWS:
        return math.inf
    got, wanted = (torch.stack([each.value for each in side]).double() for side in (actual, expected))
    if not wanted.isfinite().all():
        return 0.0
    error = ((got.var(0) + wanted.var(0)) / limits.DRAWS).sqrt()
    limit = limits.DRAW_DEVIATIONS * error + max(each.room for each in expected)
    return float(((got.mean(0) - wanted.mean(0)).abs() / limit).nan_to_num(math.inf).max())


def _distance(first: Draw, second: Draw) -> float:
    pairs = ((leaf, second.outputs.get(name)) for name, leaf in first.outputs.items())
    alike = ((a.cdouble(), b) for a, b in pairs if b is not None and a.shape == b.shape and a.numel())
    return sum(
        float((a - b).abs().nan_to_num(0, 0, 0).square().sum() / (a.abs().nan_to_num(0, 0, 0).square().sum() + 1e-30))
        for a, b in alike
    )


def _floats(draw: Draw) -> Leaves:
    leaves = draw.outputs | draw.gradients
    return {name: leaf.real.float() for name, leaf in leaves.items() if leaf.numel()}
