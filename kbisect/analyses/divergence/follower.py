"""What the tracer does in a trial."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kbisect.analyses.divergence.comparing import Comparison, Sighting
from kbisect.analyses.divergence.finiteness import Origins, kind_in
from kbisect.analyses.divergence.focus import Focus
from kbisect.analyses.divergence.following import Noting
from kbisect.analyses.divergence.keeping import Keeper
from kbisect.analyses.divergence.modules import MOST_CALLS_A_STEP, Edge, ModuleCall, Tensors
from kbisect.analyses.divergence.parts import Part
from kbisect.analyses.divergence.tokens import Tokens, note_tokens, texts_of
from kbisect.execution.lockstep import Lockstep
from kbisect.model.divergence import BACKWARD, BEYOND_MEASURE, FORWARD, OUTSIDE, UPDATE, FirstDivergence, Trace
from kbisect.oracle import tape as tapes
from kbisect.oracle.following import PartedError
from kbisect.oracle.observed import GRADIENT, LOSS, Observed
from kbisect.oracle.reference import Reference
from kbisect.oracle.rules import Criteria
from kbisect.oracle.tape import Recorded


class Follower(Part):
    def __init__(
        self, order: Focus, folder: Path, lockstep: Lockstep, keeper: Keeper, send: Callable[[Trace], None]
    ) -> None:
        super().__init__(order, folder, lockstep)
        assert isinstance(lockstep.run, Noting)
        self.run, self.trace, self._send, watch = lockstep.run, Trace(), send, self.watch
        self.run.step_now, self.run.met = lambda: watch.step, self._met
        criteria, agreeing = self.run.criteria, set(order.agreeing)
        self.comparison = Comparison(
            self.store, criteria, self.trace, keeper, order.mode == "own", agreeing, self._check
        )
        self._origins = Origins(lambda: watch.step == order.watched_step, lambda: watch.step, lambda: watch.place[1])
        self._tokens: Tokens = {}
        self._error: BaseException | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.order.mode != "compiled":
                stack.enter_context(self.watch.hooked())
            if self.order.mode == "finite":
                stack.enter_context(self._origins)
            yield

    def meet(self, edge: Edge, tensors: Tensors) -> Tensors:
        return self.comparison.meet(edge, tensors)

    def enter_step(self, step: int, inputs: Tensors) -> None:
        if step > {"own": max(self.order.steps), "finite": self.order.watched_step}.get(self.order.mode, step):
            self.run.is_whole_run = False
            raise PartedError
        if not self.lockstep.trains:
            note_tokens(self._tokens, step, inputs)
        if step - 1 in self.order.steps:  # in case of a crash
            self.report(is_last=False)

    @contextmanager
    def scope(self, call: ModuleCall) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if error is not self._error:
                self._error, self.trace.raised = error, self._raised_in(call, FORWARD)
            raise
        made = self.run.tape.events[slice(*self.store.index.events.get(call.key(FORWARD), (0, 0)))]
        call.has_missed_a_tie = any(each.is_close and each.number not in self.run.followed for each in made)
        self.run.followed.update(each.number for each in made)

    def note_kernel(self, change: str) -> bool:
        if self.watch.stack and change not in (kernels := self.watch.stack[-1].kernels):
            kernels.append(change)
        return self.lockstep.is_in_workload

    def returned(self, recorded: Recorded, observed: Observed) -> None:
        """After a training run that has gone its own way, it says nothing more."""
        run, criteria, self.watch.has_ended = self.run, self.run.criteria, True
        for direction, part in ((FORWARD, replace(observed, gradients={})), (BACKWARD, observed)):
            if run.is_led and (direction == FORWARD or observed.gradients):
                run.note(direction, recorded.judge(part, criteria))
            if direction == FORWARD or observed.gradients:
                self._met(direction, recorded, part, criteria)

    def report(self, is_last: bool = True) -> None:
        trace, comparison = self.trace, self.comparison
        trace.modules, trace.steps = list(comparison.rows.values()), self.run.rows
        if is_last and self.order.mode in ("free", "compiled"):
            trace.texts = texts_of(self.store.index.tokens, self._tokens)
        if self.watch.place[0] == BACKWARD and self._error is None:
            trace.raised = self._raised_in(self.watch.calls.get(self.watch.place[1]) or self._outside, BACKWARD)
        trace.is_followed = bool(self.store.index.entries or self.run.rows)
        trace.remarks = [
            *["There was no room for all of the reference's tensors, so samples of some were compared."]
            * comparison.has_samples,
            *[f"After {MOST_CALLS_A_STEP:,} calls in a step, a module's later calls count for its parent."]
            * self.watch.is_over_the_most,
        ]
        self._send(trace)

    @property
    def _outside(self) -> ModuleCall:
        return ModuleCall(self.watch.step, OUTSIDE)

    def _met(self, direction: str, reference: Reference, observed: Observed, criteria: Criteria) -> None:
        """The model's outputs, the loss, the gradients or the weights."""
        step, failure, quiet = self.watch.step, self.run.failure, replace(criteria, explains=False)
        inputs = {name: leaf for name, leaf in observed.results.items() if name.startswith("input")}
        if not (self.lockstep.trains or (self.watch.is_hooked and step in self._tokens)):
            note_tokens(self._tokens, step, inputs)

        def sighting(name: str) -> Sighting:
            actual, expected = observed.leaves[name], reference.observed.leaves[name]
            margin = reference.difference(name, actual, expected, quiet, observed.missed_a_tie).margin
            actual = reference.alike(name, actual)
            rule = reference.rule(name, expected, quiet)
            return Sighting(name, actual, expected, rule, min(margin, BEYOND_MEASURE))

        expected = reference.observed.leaves
        shared = [name for name, leaf in observed.leaves.items() if isinstance(leaf, torch.Tensor) and name in expected]
        is_scaled = self.run.is_skipped  # a loss scaler makes gradients overflow on purpose
        for name in shared if self.trace.not_finite_at is None else ():
            if not (is_scaled and name in observed.gradients):
                self._check(name, observed.leaves[name], expected[name], direction != FORWARD)
        if self.watch.is_hooked and step in self.order.steps and direction != FORWARD and not is_scaled:
            for name in (name for name in shared if direction == UPDATE or name in observed.gradients):
                if not name.startswith(GRADIENT + "input"):
                    self.comparison.take(Edge(self._maker_of(name), direction, True), sighting(name), is_weight=True)
        if failure and failure.status.failed and self.trace.parted is None:
            name = failure.mismatch.get("tensor", "")
            direction = FORWARD if name == LOSS else direction
            if name in shared:
                self.trace.parted = self.comparison.described(
                    "parted", self._maker_of(name), direction, sighting(name), {}
                )
            else:
                place = self._raised_in(self._maker_of(""), direction)
                self.trace.parted = place | {"tensor": "output", "detail": failure.detail}

    def _maker_of(self, name: str) -> ModuleCall:
        is_outside = name == LOSS or (name.startswith("input") and self.run.tape.has(tapes.CALL))
        return self._outside if is_outside else self.watch.owner_of(name.rpartition(" ")[2])

    def _check(self, name: str, actual: torch.Tensor, expected: Any, must_be_finite: bool = False) -> None:
        """An Inf in an output may be a mask's, if the reference has it too."""
        kind = kind_in(actual) if self.trace.not_finite_at is None else ""
        if kind == "NaN" or (kind and (must_be_finite or not kind_in(expected))):
            self.trace.not_finite_at = self.watch.step
            if self.order.mode == "finite":
                self.trace.not_finite = self._origins.traced(name, actual)

    def _raised_in(self, call: ModuleCall, direction: str) -> FirstDivergence:
        return {
            "step": call.step,
            "pass": direction,
            "site": call.site,
            "tensor": "exception",
            "margin": BEYOND_MEASURE,
            "detail": "",
            "kernels": call.kernels,
            "kept": [],
        }
