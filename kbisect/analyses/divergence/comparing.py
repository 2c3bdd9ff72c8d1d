"""Holding each module's tensors against the reference's, and telling where the first fault is."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from kbisect.analyses.divergence.keeping import Keeper
from kbisect.analyses.divergence.modules import Edge, ModuleCall, Tensors
from kbisect.analyses.divergence.store import Entry, ModuleStore
from kbisect.model.divergence import BACKWARD, BEYOND_MEASURE, FORWARD, FirstDivergence, ModuleRow, Trace
from kbisect.oracle import tolerance
from kbisect.oracle.compare import compare
from kbisect.oracle.observed import is_inexact
from kbisect.oracle.rules import Calibrated, Criteria, Rule

# Among thousands of tensors, some are unusually close to float64 by luck.
_SLACK = 2.0
# From here on, a tensor may not be wrong but hold something else: another layout, another scale.
_GROSS = 0.03


@dataclass
class Sighting:
    """One tensor beside the reference's."""

    name: str
    actual: torch.Tensor
    expected: torch.Tensor
    rule: Rule | None
    margin: float

    @property
    def is_gross(self) -> bool:
        if self.margin >= BEYOND_MEASURE or not is_inexact(self.expected):
            return True
        return tolerance.error_sizes(self.actual, self.expected, tolerance.scale_of(self.expected))[0] > _GROSS


def can_be_forced(edge: Edge, entry: Entry, tensor: torch.Tensor) -> bool:
    is_broadcast = any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return entry.is_whole and (edge.direction == BACKWARD or not is_broadcast)


@dataclass
class Comparison:
    store: ModuleStore
    criteria: Criteria
    trace: Trace
    keeper: Keeper
    forces: bool  # each tensor is then replaced by the reference's
    agreeing: set[str]
    beyond_measure: Callable[[str, torch.Tensor, torch.Tensor], None]
    rows: dict[str, ModuleRow] = field(default_factory=dict)
    has_samples: bool = False
    _is_tainted: bool = False  # a wrong tensor could not be replaced
    _got_otherwise: set[str] = field(default_factory=set)  # calls whose inputs are not all like the reference's

    def __post_init__(self) -> None:
        self._noise = self.store.noise("own" if self.forces else "free")

    def meet(self, edge: Edge, tensors: Tensors) -> Tensors:
        entries, forced = self.store.entries(edge.key), {}
        if edge.direction == FORWARD and not edge.is_result and entries.keys() - tensors.keys():
            self._got_otherwise.add(edge.call.key(FORWARD))
        for name, entry in ((name, entries[name]) for name in tensors if name in entries):
            if (seen := self._sight(edge, name, entry, tensors[name])) is None:
                continue
            is_like = entry.shape == tensors[name].shape
            is_forced = is_like and can_be_forced(edge, entry, tensors[name])
            self.has_samples |= not entry.is_whole
            self.take(edge, seen)
            if seen.margin >= BEYOND_MEASURE:
                self.beyond_measure(f"{name} of {edge.call.site}", tensors[name], seen.expected)
            if self.forces and is_forced and seen.margin:
                forced[name] = seen.expected
            elif seen.margin > 1:
                self._is_tainted |= self.forces and is_like
                self._got_otherwise |= set() if edge.is_result else {edge.call.key(edge.direction)}
        return forced

    def take(self, edge: Edge, seen: Sighting, is_weight: bool = False) -> None:
        maker, direction = edge.maker, edge.direction
        if not self.forces:
            self._raise(edge.call, direction, "total" if edge.is_result else "inherited", seen.margin, is_weight)
        elif (edge.is_result or edge.call.caller) and not (seen.margin > 1 and self._is_tainted):
            self._raise(maker, direction, "own", seen.margin, is_weight)
        is_suspect = seen.margin > 1 and self.trace.first is None and (self.forces or edge.is_result)
        if not is_suspect or (not self.forces and maker.key(direction) in self._got_otherwise):
            return
        role = "doubted" if self._is_doubtful(edge, seen, is_weight) else "first"
        if getattr(self.trace, role) is None:
            name = seen.name if edge.is_result else f"{seen.name} of {edge.call.site}"
            inputs = self.store.entries(Edge(maker, FORWARD, False).key).items()
            given = {key: self.store.read(entry) for key, entry in inputs if entry.is_whole}
            setattr(self.trace, role, self.described(role, maker, direction, replace(seen, name=name), given))

    def described(self, role: str, call: ModuleCall, direction: str, seen: Sighting, given: Tensors) -> FirstDivergence:
        return {
            "step": call.step,
            "pass": direction,
            "site": call.site,
            "tensor": seen.name,
            "margin": seen.margin,
            "detail": compare(seen.name, seen.actual, seen.expected, seen.rule).detail,
            "kernels": call.kernels,
            "kept": self.keeper.keep(role, seen.name, seen.actual, seen.expected, seen.rule, given),
        }

    def _is_doubtful(self, edge: Edge, seen: Sighting, is_weight: bool) -> bool:
        """A right kernel may decide a near-tie otherwise, or hand its parts something that it makes up for later."""
        maker, direction = edge.maker, edge.direction
        if maker.has_missed_a_tie or maker.key(FORWARD) in self._got_otherwise:
            return True
        is_public = edge.is_result and maker.kernels and not any(each.kernels for each in maker.callers)
        round_it = [maker] if is_public or is_weight else [maker, *maker.callers]
        return any(each.key(direction) in self.agreeing for each in round_it) and seen.is_gross

    def _sight(self, edge: Edge, name: str, entry: Entry, tensor: torch.Tensor) -> Sighting | None:
        """None where no limit is known."""
        if entry.shape != tensor.shape:
            return Sighting(name, tensor, self.store.read(entry), None, BEYOND_MEASURE)
        actual, expected = self.store.pair(entry, tensor)
        actual, rule = actual.to(expected.dtype), None
        if torch.equal(actual, expected):
            return Sighting(name, actual, expected, None, 0.0)
        if is_inexact(expected):
            if (noise := (known := self._noise[edge.key]).get(name)) is None and name in known:
                return None
            rule = Calibrated(
                tolerance.allowance(expected, noise, self.store.narrowest, self.criteria.precision, _SLACK)
            )
        rules: list[Rule | None] = (
            [rule, self.criteria.fixed_rule(expected)] if rule and not self.criteria.is_calibrated else [rule]
        )
        margin = min(compare(name, actual, expected, each, explains=False).margin for each in rules)
        return Sighting(name, actual, expected, rule, min(margin, BEYOND_MEASURE))

    def _raise(self, call: ModuleCall, direction: str, column: str, margin: float, is_weight: bool) -> None:
        key = call.key(direction)
        # A row goes where the call ends, so that a module follows its parts.
        row: Any = self.rows.get(key) if is_weight else self.rows.pop(key, None)
        row = row or {
            "step": call.step,
            "pass": direction,
            "site": call.site,
            "call": call.number,
            "own": None,
            "inherited": None,
            "total": None,
            "kernels": call.kernels,
        }
        row[column] = float(f"{max(margin, row[column] or 0.0):.4g}")
        self.rows[key] = row
