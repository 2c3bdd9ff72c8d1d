"""Holding each module's tensors against the reference's, and noting in a trace where the first fault is."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from kbisect.model.divergence import (
    BEYOND_MEASURE,
    FORWARD,
    FirstDivergence,
    Focus,
    KeptTensor,
    ModuleRow,
    Trace,
    TraceMode,
)
from kbisect.oracle import limits, tolerance
from kbisect.oracle.compare import compare
from kbisect.oracle.leaves import Leaves, Observed, dense, is_inexact
from kbisect.oracle.reference import Reference
from kbisect.oracle.tape import Edge, ModuleCall, Tape
from kbisect.oracle.tolerance import Calibrated, Criteria, Rule

_MOST_TO_VIEW = 1 << 23  # elements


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
        scale = tolerance.scale_of(self.expected)
        return tolerance.error_sizes(self.actual, self.expected, scale)[0] > limits.GROSS_ERROR


class Comparison:
    def __init__(self, tape: Tape, criteria: Criteria, focus: Focus, trace: Trace) -> None:
        self.tape, self.focus, self.trace = tape, focus, trace
        self.forces, self.agreeing = focus.mode == TraceMode.OWN, set(focus.agreeing)
        self.rows: dict[str, ModuleRow] = {}
        self.has_samples = False
        self._calibrated = Criteria(precision=criteria.precision, slack=limits.EDGE_SLACK)
        self._fixed = None if criteria.is_calibrated else criteria
        self._is_tainted = False  # a wrong tensor could not be replaced
        self._got_otherwise: set[str] = set()  # calls whose inputs are not all like the reference's

    def meet(self, edge: Edge, tensors: Leaves, beyond_measure: Callable[[str, Any, Any], None]) -> Leaves:
        """Compares an edge's tensors, and returns those to go on with instead."""
        reference, forced = self._reference_at(edge), {}
        if not (edge.gradient or edge.is_result) and reference.observed.leaves.keys() - tensors.keys():
            self._got_otherwise.add(edge.call.key(FORWARD))
        for name in filter(reference.observed.leaves.__contains__, tensors):
            if (seen := self._sight(reference, name, tensors[name])) is None:
                continue
            self.has_samples |= name in reference.sampled
            self.take(edge, seen)
            if seen.margin >= BEYOND_MEASURE:
                beyond_measure(f"{name} of {edge.call.site}", tensors[name], seen.expected)
            if self.forces and seen.margin and edge.can_force(reference, name, tensors[name]):
                forced[name] = seen.expected
            elif seen.margin > 1:
                self._is_tainted |= self.forces and reference.shape_of(name) == tensors[name].shape
                if not edge.is_result:
                    self._got_otherwise.add(edge.call.key(edge.direction))
        return forced

    def take(self, edge: Edge, seen: Sighting, weights_pass: str = "") -> None:
        """Notes one tensor's error. For a weight or its gradient, `weights_pass` says in which pass."""
        maker, direction, is_weight = edge.maker, weights_pass or edge.direction, bool(weights_pass)
        if not self.forces:
            self._note_error(edge.call, direction, "total" if edge.is_result else "inherited", seen.margin, is_weight)
        elif (edge.is_result or edge.call.caller) and not (seen.margin > 1 and self._is_tainted):
            self._note_error(maker, direction, "own", seen.margin, is_weight)
        is_suspect = seen.margin > 1 and self.trace.first is None and (self.forces or edge.is_result)
        if not is_suspect or (not self.forces and maker.key(direction) in self._got_otherwise):
            return
        is_doubtful = self._is_doubtful(edge, direction, seen, is_weight)
        if not (is_doubtful and self.trace.doubted):
            seen = seen if edge.is_result else replace(seen, name=f"{seen.name} of {edge.call.site}")
            inputs = self._reference_at(Edge(maker, False)).whole_leaves
            if is_doubtful:
                self.trace.doubted = self.described("doubted", maker, direction, seen, inputs)
            else:
                self.trace.first = self.described("first", maker, direction, seen, inputs)

    def described(self, label: str, call: ModuleCall, direction: str, seen: Sighting, given: Leaves) -> FirstDivergence:
        return {
            "step": call.step,
            "pass": direction,
            "site": call.site,
            "tensor": seen.name,
            "margin": seen.margin,
            "detail": compare(seen.name, seen.actual, seen.expected, seen.rule).detail,
            "kernels": call.kernels,
            "kept": self._keep(label, seen, given),
        }

    def _is_doubtful(self, edge: Edge, direction: str, seen: Sighting, is_weight: bool) -> bool:
        """Returns whether a right kernel might differ so: by a near-tie, or by what it makes up for after its parts."""
        maker = edge.maker
        if maker.has_missed_a_tie or maker.key(FORWARD) in self._got_otherwise:
            return True
        is_public = edge.is_result and maker.kernels and not any(each.kernels for each in maker.callers)
        round_it = [maker] if is_public or is_weight else [maker, *maker.callers]
        return any(each.key(direction) in self.agreeing for each in round_it) and seen.is_gross

    def _reference_at(self, edge: Edge) -> Reference:
        event, mode = self.tape.named.get(edge.name), TraceMode.OWN if self.forces else TraceMode.FREE
        return self.tape.reference(event, mode) if event else Reference(Observed({}))

    def _sight(self, reference: Reference, name: str, tensor: torch.Tensor) -> Sighting | None:
        """Returns one tensor beside the reference's, or None where no limit is known for it."""
        expected = reference.observed.leaves[name].to(tensor.device)
        if reference.shape_of(name) != tensor.shape:
            return Sighting(name, tensor, expected, None, BEYOND_MEASURE)
        if torch.equal(actual := dense(reference.alike(name, tensor)).to(expected.dtype), expected):
            return Sighting(name, actual, expected, None, 0.0)
        if name in reference.calibration.failed:
            return None
        rules = [reference.rule(name, expected, each) for each in (self._calibrated, self._fixed) if each]
        margin = min(compare(name, actual, expected, each, explains=False).margin for each in rules)
        return Sighting(name, actual, expected, rules[0], min(margin, BEYOND_MEASURE))

    def _keep(self, label: str, seen: Sighting, inputs: Leaves) -> list[KeptTensor]:
        """Saves the whole tensors in the session's folder, if that can be reached and their shapes are the same."""
        with suppress(OSError, RuntimeError):  # a full disk loses the picture, and not the answer
            if seen.actual.shape == seen.expected.shape and (folder := self.focus.make_folder()):
                actual, expected = (each.detach().to("cpu", copy=True) for each in (seen.actual, seen.expected))
                file, view = (f"{folder.name}/{self.focus.keep_as}-{label}.{suffix}" for suffix in ("pt", "npy"))
                planes, origin = _view_of(actual, expected, seen.rule)
                copies = {key: each.clone() for key, each in inputs.items()}
                contents = {"name": seen.name, "expected": expected, "actual": actual, "inputs": copies}
                torch.save(contents, folder.parent / file)
                np.save(folder.parent / view, planes.numpy())
                shape, dtype = list(actual.shape), str(actual.dtype).removeprefix("torch.")
                return [KeptTensor(name=seen.name, file=file, view=view, shape=shape, dtype=dtype, origin=origin)]
        return []

    def _note_error(self, call: ModuleCall, direction: str, column: str, margin: float, is_weight: bool) -> None:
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


def _view_of(actual: torch.Tensor, expected: torch.Tensor, rule: Rule | None) -> tuple[torch.Tensor, list[int]]:
    got, wanted = (torch.view_as_real(each) if each.is_complex() else each for each in (actual, expected))
    got, wanted = (each.to(torch.float64 if expected.element_size() == 8 else torch.float32) for each in (got, wanted))
    margins = rule.excess(got, wanted) if rule else (got != wanted) * 2.0
    if isinstance(rule, Calibrated) and margins.max() < 2:  # a small error everywhere, which only the norm shows
        margins *= rule.tolerance.peak / rule.tolerance.rms
    is_unlike = (got != wanted) & ~(got.isnan() & wanted.isnan()) & ~(got.isfinite() & wanted.isfinite())
    margins = margins.to(got.dtype).clamp(max=BEYOND_MEASURE).masked_fill(is_unlike, BEYOND_MEASURE)
    sizes = list(margins.shape)
    while math.prod(sizes) > _MOST_TO_VIEW:
        longest = sizes.index(max(sizes))
        sizes[longest] = (sizes[longest] + 1) // 2
    worst = np.unravel_index(int(margins.argmax()), margins.shape)
    origin = [
        min(max(0, int(place) - size // 2), length - size)
        for place, size, length in zip(worst, sizes, margins.shape, strict=True)
    ]
    window = tuple(slice(start, start + size) for start, size in zip(origin, sizes, strict=True))
    return torch.stack([each[window] for each in (wanted, got, margins)]), origin
