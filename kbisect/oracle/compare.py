"""One leaf against the reference's."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from kbisect.model.rows import Mismatch
from kbisect.oracle.explain import explain
from kbisect.oracle.leaves import flat
from kbisect.oracle.rules import Rule
from kbisect.oracle.tolerance import chunk_pairs


@dataclass
class Difference:
    margin: float  # the error over what is allowed
    kind: str = ""  # empty for a match; else structure, shape, dtype, device, NaN, Inf or values
    detail: str = ""
    facts: Mismatch = field(default_factory=Mismatch)
    doubt: str = ""  # why a match says nothing


def compare(name: str, actual: Any, expected: Any, rule: Rule | None, explains: bool = True) -> Difference:
    """`rule` judges floating-point values. Everything else must be equal."""
    if not (isinstance(actual, torch.Tensor) and isinstance(expected, torch.Tensor)):
        if isinstance(actual, str) and isinstance(expected, str) and actual == expected:
            return Difference(0.0)
        return Difference(
            math.inf,
            "values" if type(actual) is type(expected) else "structure",
            f"{name} is {_brief(actual)}; expected {_brief(expected)}",
        )
    if actual.shape != expected.shape:
        return Difference(
            math.inf, "shape", f"{name} has shape {tuple(actual.shape)}; expected {tuple(expected.shape)}"
        )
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
    detail, facts = explain(name, actual, expected, kind, rule)
    return Difference(margin, kind, detail, facts)


def _coarse_difference(actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    """None if they are equal, counting NaN as equal to NaN; otherwise the worst way in which they differ."""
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
