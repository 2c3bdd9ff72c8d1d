"""One tensor against the reference's: whether it is wrong, and where and how."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from kbisect.model.trial import Mismatch
from kbisect.oracle.leaves import CHUNK, flat
from kbisect.oracle.poison import is_poison
from kbisect.oracle.tolerance import Calibrated, Rule, chunk_pairs

HEAT_ROWS, HEAT_COLUMNS = 8, 32
_STANDS_OUT = 2.0


@dataclass
class Difference:
    margin: float  # the error over what is allowed
    kind: str = ""  # empty for a match; else structure, shape, dtype, NaN, Inf, values or overwrite
    detail: str = ""
    facts: Mismatch = field(default_factory=Mismatch)
    doubt: str = ""  # why a match says nothing


def compare(name: str, actual: Any, expected: Any, rule: Rule | None, explains: bool = True) -> Difference:
    """Returns how one leaf differs from the reference's. `rule` judges floats, and all else must be equal."""
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        if isinstance(actual, str) and isinstance(expected, str) and actual == expected:
            return Difference(0.0)
        detail = f"{name} is {_brief(actual)}; expected {_brief(expected)}"
        return Difference(math.inf, "values" if type(actual) is type(expected) else "structure", detail)
    if actual.shape != expected.shape:
        detail = f"{name} has shape {tuple(actual.shape)}; expected {tuple(expected.shape)}"
        return Difference(math.inf, "shape", detail)
    if actual.dtype != expected.dtype:
        return Difference(math.inf, "dtype", f"{name} is {actual.dtype}; expected {expected.dtype}")

    kind = _coarse_difference(actual, expected)
    if kind is None:
        return Difference(0.0)
    margin = rule.margin(actual, expected) if rule and kind == "values" else math.inf
    if margin <= 1:
        return Difference(margin)
    if not explains:
        return Difference(margin, kind, f"{name} differs ({kind})")
    return Difference(margin, kind, *_explain(name, actual, expected, kind, rule))


def _coarse_difference(actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    """Returns the worst way in which two tensors differ, or None if they are equal. NaN equals NaN."""
    found = None
    for _, got, wanted in chunk_pairs(actual, expected):
        if torch.equal(got, wanted):
            continue
        if not flat(expected).is_floating_point():
            return "values"
        if (got.sum() + wanted.sum()).isfinite():
            found = found or "values"
            continue
        if not torch.equal(got.isnan(), wanted.isnan()):
            return "NaN"
        unequal = (got != wanted) & ~wanted.isnan()
        if (unequal & (got.isinf() | wanted.isinf())).any():
            found = "Inf"
        elif unequal.any():
            found = found or "values"
    return found


def _brief(leaf: Any) -> str:
    return f"a tensor of shape {tuple(leaf.shape)}" if isinstance(leaf, torch.Tensor) else str(leaf)[:80]


@dataclass
class _Tally:
    """Running counts of a tensor's wrong elements, with the tensor seen as rows of its last dimension."""

    shape: tuple[int, ...]
    count: int = 0
    zeros: int = 0
    worst: tuple[float, int, float, float] = (-1.0, 0, 0.0, 0.0)  # excess, place, actual, expected
    largest_difference: float = 0.0
    products: torch.Tensor = field(default_factory=lambda: torch.zeros(3, dtype=torch.float64, device="cpu"))

    def __post_init__(self) -> None:
        self.rows, self.columns = math.prod(self.shape[:-1]), math.prod(self.shape[-1:])
        self.spans = [(length, -1) for length in self.shape]  # of the wrong elements, along each axis
        self.grid = (min(self.rows, HEAT_ROWS), min(self.columns, HEAT_COLUMNS))
        self.heat = torch.zeros(math.prod(self.grid), dtype=torch.int64, device="cpu")

    def add(self, start: int, got: torch.Tensor, wanted: torch.Tensor, excess: torch.Tensor) -> None:
        pair = torch.stack((got, wanted)).double().nan_to_num(0, 0, 0)
        self.products += torch.stack((pair[0] @ pair[0], pair[0] @ pair[1], pair[1] @ pair[1])).cpu()
        self.largest_difference = max(self.largest_difference, float((pair[0] - pair[1]).abs().max()))
        place = int(excess.argmax())
        if float(excess[place]) > self.worst[0]:
            self.worst = (float(excess[place]), start + place, got[place].item(), wanted[place].item())
        wrong = (excess > 1).nonzero().squeeze(1)
        if not wrong.numel():
            return
        self.count += wrong.numel()
        self.zeros += int((got[wrong] == 0).sum())
        rows, columns = (wrong + start) // self.columns, (wrong + start) % self.columns
        for axis, (first, last) in enumerate(self.spans):
            places = (wrong + start) // math.prod(self.shape[axis + 1 :]) % self.shape[axis]
            self.spans[axis] = (min(first, int(places.min())), max(last, int(places.max())))
        cells = rows * self.grid[0] // self.rows * self.grid[1] + columns * self.grid[1] // self.columns
        self.heat += torch.bincount(cells, minlength=self.heat.numel()).cpu()

    def heat_map(self) -> list[str]:
        """Returns a digit for each cell of the grid: 0 if none of it is wrong, up to 9 if all of it is."""
        heights, widths = (
            torch.tensor([-(-cell * length // cells) for cell in range(cells + 1)], device="cpu").diff()
            for length, cells in zip((self.rows, self.columns), self.grid, strict=True)
        )
        levels = (9 * self.heat.view(self.grid).double() / torch.outer(heights, widths)).ceil().long()
        return ["".join(map(str, row)) for row in levels.tolist()]


def _explain(
    name: str, actual: torch.Tensor, expected: torch.Tensor, kind: str, rule: Rule | None
) -> tuple[str, Mismatch]:
    shape = (*actual.shape, 2) if actual.is_complex() else tuple(actual.shape)
    total = math.prod(shape)
    # An error too small to stand out in any one element is still shown where it is largest.
    for sensitivity in (1, 16):
        tally = _Tally(shape)
        for start, got, wanted in chunk_pairs(actual, expected):
            tally.add(start, got, wanted, sensitivity * _excess(got, wanted, kind, rule))
        if tally.count and (tally.worst[0] >= _STANDS_OUT or not isinstance(rule, Calibrated)):
            break
    _, place, got_there, wanted_there = tally.worst
    index = [int(part) for part in np.unravel_index(place, shape)]
    pattern = _pattern(tally, kind, actual)
    what = "are off" if kind == "values" else f"differ in being {kind}"
    detail = f"{name}: {tally.count:,} of {total:,} elements {what}"
    detail += f" ({pattern})" if pattern else ""
    detail += f"; worst at {index}: {_number(got_there)}, expected {_number(wanted_there)}"
    facts: Mismatch = {
        "tensor": name,
        "shape": list(shape),
        "dtype": str(actual.dtype).removeprefix("torch."),
        "wrong": tally.count,
        "total": total,
        "index": index,
        "actual": got_there,
        "expected": wanted_there,
        "max_abs_error": tally.largest_difference,
        "pattern": pattern,
        "heat": tally.heat_map(),
    }
    return detail, facts


def _excess(got: torch.Tensor, wanted: torch.Tensor, kind: str, rule: Rule | None) -> torch.Tensor:
    if kind == "NaN":
        return 2.0 * (got.isnan() != wanted.isnan())
    if kind == "Inf":
        return 2.0 * ((got != wanted) & (got.isinf() | wanted.isinf()))
    return rule.excess(got, wanted) if rule else (got != wanted) * (1.0 + (got - wanted).abs().clamp(min=1))


def _pattern(tally: _Tally, kind: str, actual: torch.Tensor) -> str:
    parts = []
    for axis, ((first, last), length) in enumerate(zip(tally.spans, tally.shape, strict=True)):
        width = last - first + 1 if tally.count else length
        if width > length // 2:
            continue
        if len(tally.shape) > 2:
            one, many = "index", "indices"
        else:
            one, many = ("column", "columns") if axis == len(tally.shape) - 1 else ("row", "rows")
        if width == 1:
            where = f"the last {one}" if last == length - 1 else f"{one} {first}"
        else:
            where = f"the last {width} {many}" if last == length - 1 else f"{many} {first} to {last}"
        parts.append(f"only {where} of axis {axis}" if len(tally.shape) > 2 else f"only {where}")
    if kind == "NaN" and _count_poison(actual) >= tally.count:
        parts.append("never written")
    elif tally.count and tally.zeros == tally.count:
        parts.append("all zero")
    elif kind == "values" and actual.is_floating_point() and actual.numel() > 1:
        parts += _size_pattern(*tally.products.tolist())
    return ", ".join(parts)


def _count_poison(tensor: torch.Tensor) -> int:
    return sum(int(is_poison(piece).sum()) for piece in flat(tensor).contiguous().split(CHUNK))


def _size_pattern(actual_squared: float, product: float, expected_squared: float) -> list[str]:
    if not 0 < expected_squared < math.inf:
        return []
    error = actual_squared - 2 * product + expected_squared
    factor = product / expected_squared
    return [f"a constant factor of {factor:.6g}"] if actual_squared - factor * product < 0.01 * error else []


def _number(value: float) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)
