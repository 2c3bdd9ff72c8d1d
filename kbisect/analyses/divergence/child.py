"""The tracer: a trial's head in a diff. It notes each step's and each module's errors, and goes on past the first."""

import gc
import math
import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from kbisect.analyses.divergence.calls import CallLog
from kbisect.analyses.divergence.comparison import Comparison, Sighting
from kbisect.analyses.divergence.ops import OpList
from kbisect.analyses.divergence.origins import Origins, kind_in
from kbisect.changes.swaps import Function
from kbisect.execution.modules import ModuleWatch
from kbisect.instrument.ranks import this_rank
from kbisect.model import quirks
from kbisect.model.divergence import (
    BACKWARD,
    BEYOND_MEASURE,
    FORWARD,
    OUTSIDE,
    PASSES,
    UPDATE,
    FirstDivergence,
    Focus,
    Texts,
    Trace,
    TraceMode,
)
from kbisect.model.trial import OTHER_DRAWS, Status, Verdict
from kbisect.oracle import limits
from kbisect.oracle.heads import Judge, StopRun
from kbisect.oracle.leaves import GRADIENT, LOSS, Leaves, Observed
from kbisect.oracle.parallel import LayoutJudge
from kbisect.oracle.reference import Reference
from kbisect.oracle.tape import RESULT, Edge, EventKind, ModuleCall, Tape, TapeEvent
from kbisect.oracle.tolerance import Criteria
from kbisect.process.messages import Progress, Reporter

_MOST_POINTS, _MOST_TOKENS = 512, 256
Tokens = dict[int, list[list[int]]]


class Tracer(Judge):
    """A judge that never ends the run. Once the run has parted, it goes its own way, unless its modules are forced."""

    watch: ModuleWatch

    def __init__(self, focus: Focus, reporter: Reporter, process: str, tape: Tape, criteria: Criteria) -> None:
        super().__init__(tape, criteria)
        if process and (rank := this_rank().number or (multiprocessing.parent_process() and process)):
            focus = replace(focus, keep_as=f"{focus.keep_as}-rank-{rank}")
        self.focus, self.trace, self._reporter, self._process = focus, Trace(), reporter, process
        self.comparison, self._calls = Comparison(tape, criteria, focus, self.trace), CallLog()
        self._rows: dict[int, Any] = {}
        self._charged: set[int] = set()  # the events that lie within calls which have ended
        self._is_whole_run = True  # False once the tracer has seen enough and stopped the run
        self._is_skipped = False  # a loss scaler discards the backward pass that it has just met
        self._has_trained_apart = False  # from a reference that, for want of room, has trained on sums

    @contextmanager
    def watching(self, watch: ModuleWatch) -> Iterator[None]:
        self.watch, focus = watch, self.focus
        self._origins = Origins(lambda: watch.step == focus.watched_step, lambda: watch.step, lambda: watch.place[1])
        with ExitStack() as stack:
            stack.callback(self.end)
            if focus.mode != TraceMode.COMPILED:
                stack.enter_context(watch.hooked())
            if focus.mode == TraceMode.FINITE:
                stack.enter_context(self._origins)
            if focus.mode == TraceMode.OPS:
                stack.enter_context(OpList(self.trace.ops, self._is_in_the_watched_site))
            watch.renamed, watch.classes = self.trace.renamed, self.trace.classes
            yield

    def enter_step(self, step: int) -> None:
        last = {
            TraceMode.OWN: max(self.focus.steps),
            **dict.fromkeys((TraceMode.FINITE, TraceMode.OPS), self.focus.watched_step),
        }
        if step > last.get(self.focus.mode, step):
            self._is_whole_run = False
            raise StopRun
        if step - 1 in self.focus.steps:  # in case of a crash
            self._report()

    def _is_in_the_watched_site(self) -> bool:
        calls = (each for each in self.watch.stack if each.step == self.focus.watched_step and not each.number)
        return any((each.known_as or each.site) == self.focus.watched_site for each in calls)

    def meet_edge(self, edge: Edge, tensors: Leaves) -> Leaves:
        first, last = (self.tape.named.get(Edge(edge.call, each).name) for each in (False, True))
        if edge.is_result and not edge.gradient and first and last:
            made = {each.number for each in self.tape.events[first.number : last.number] if each.is_close}
            edge.call.has_missed_a_tie = bool(made - self._found - self._charged)
            self._charged |= made
        return self.comparison.meet(edge, tensors, self._check)

    def call_swap(self, change_id: str, original: Function, replacement: Function) -> Function:
        if self.watch.stack and change_id not in (kernels := self.watch.stack[-1].kernels):
            kernels.append(change_id)
        is_logged = self.watch.lockstep.is_in_workload
        return partial(self._calls.call, change_id, original, replacement) if is_logged else replacement

    def meet(self, kind: EventKind, site: int, observed: Observed) -> Reference | None:
        reference = super().meet(kind, site, observed)
        self._has_trained_apart |= kind == EventKind.UPDATE and not self.is_led and self.moves_to() is not None
        return reference if self.is_led else None

    def use(self, event: TapeEvent, reference: Reference, observed: Observed) -> None:
        if self._has_trained_apart:
            return
        direction = event.kind.value if event.kind in PASSES else FORWARD
        self._is_skipped = direction == BACKWARD and not (event.not_finite or reference.has_finite_gradients)
        if (verdict := self.verdict_on(event, reference, observed)) is not None:
            self._note(direction, verdict)
        if verdict is not None or event.kind != EventKind.CHOICE:
            self._compare(direction, *reference.essentials_of(observed), self.criteria_for(event))
        for key, results in (("expected_loss", reference.observed.results), ("actual_loss", observed.results)):
            if LOSS in results:
                self._row[key] = self._row.get(key, 0.0) + float(results[LOSS])

    def judge_result(self, result: Reference, observed: Observed) -> Verdict:
        self.watch.has_ended, criteria = True, self.criteria
        parts = {FORWARD: replace(observed, gradients={})} | ({BACKWARD: observed} if observed.gradients else {})
        for direction, part in parts.items():
            if self.is_led:  # a run that has gone its own way says nothing more
                self._note(direction, result.judge(part, criteria))
            self._compare(direction, result, part, criteria)
        self.end()
        return result.judge(observed, criteria)

    def concluded(self, last: Verdict) -> Verdict:
        is_later = self.failure and self.failure.status != Status.INVALID
        return super().concluded(Verdict(Status.PASS) if is_later else last)

    def end(self) -> None:
        if self.focus.mode in (TraceMode.FREE, TraceMode.COMPILED):
            self.trace.texts = _texts_of(self.tape.tokens, self.watch.tokens)
        self._report()

    def _gap(self) -> Verdict | None:
        return super()._gap() if self._is_whole_run else None

    @property
    def _row(self) -> Any:
        return self._rows.setdefault(self.watch.step, {"step": self.watch.step})

    @property
    def _outside(self) -> ModuleCall:
        return ModuleCall(self.watch.step, OUTSIDE)

    def _note(self, direction: str, verdict: Verdict) -> None:
        worst = min(max(self._row.get(direction, 0.0), verdict.margin or 0.0), BEYOND_MEASURE)
        self._row[direction] = float(f"{worst:.4g}")
        if verdict.signature == OTHER_DRAWS and not self.failure:
            self.part(verdict)
        if verdict.status.failed and not self.failure:
            self.failure, self.is_led = verdict, self.focus.mode == TraceMode.OWN
            self.criteria = replace(self.criteria, explains=False)

    def _report(self) -> None:
        trace, watch, rows = self.trace, self.watch, list(self._rows.values())
        size = math.ceil(len(rows) / _MOST_POINTS) or 1  # of a long run, the worst of each stretch is shown
        stretches = (rows[start : start + size] for start in range(0, len(rows), size))
        trace.steps = [max(each, key=lambda row: max(row.get(name, 0) for name in PASSES)) for each in stretches]
        trace.modules = list(self.comparison.rows.values())
        trace.ran = self._calls.rows if self.focus.mode == TraceMode.FREE else []
        if watch.raised:
            trace.raised = _raised_in(watch.raised[1], FORWARD)
        elif watch.place[0] == BACKWARD:
            trace.raised = _raised_in(watch.calls.get(watch.place[1]) or self._outside, BACKWARD)
        trace.is_followed, trace.remarks = bool(self.tape.named.keys() - {RESULT} or rows), []
        if self.comparison.has_samples:
            trace.remarks.append(
                "There was no room for all of the reference's tensors, so samples of some were compared."
            )
        if self._has_trained_apart:
            trace.remarks.append("The model is too large for the steps after the first wrong one to be compared.")
        if watch.is_over_the_most:
            most = limits.MOST_CALLS_A_STEP
            trace.remarks.append(f"After {most:,} calls in a step, a module's later calls count for its parent.")
        self._reporter.send(Progress(f"trace {self._process}", Verdict(Status.PASS, traces=[trace])))

    def _compare(self, direction: str, reference: Reference, observed: Observed, criteria: Criteria) -> None:
        """Compares the model's outputs, or the loss and the gradients, or the weights, and notes where they part."""
        watch, failure, quiet = self.watch, self.failure, replace(criteria, explains=False)
        actual, expected = observed.leaves, reference.observed.leaves
        if not (watch.is_hooked and watch.step in watch.tokens):
            watch.note_tokens({name: leaf for name, leaf in actual.items() if name.startswith("input")})

        def sighting(name: str) -> Sighting:
            margin = reference.difference(name, actual[name], expected[name], quiet, observed.missed_a_tie).margin
            alike, rule = reference.alike(name, actual[name]), reference.rule(name, expected[name], quiet)
            return Sighting(name, alike, expected[name], rule, min(margin, BEYOND_MEASURE))

        shared = [name for name, leaf in actual.items() if isinstance(leaf, torch.Tensor) and name in expected]
        for name in shared:
            if not (self._is_skipped and name in observed.gradients):  # a loss scaler makes those overflow on purpose
                self._check(name, actual[name], expected[name], direction != FORWARD)
        if watch.is_hooked and watch.step in self.focus.steps and direction != FORWARD and not self._is_skipped:
            for name in (name for name in shared if direction == UPDATE or name in observed.gradients):
                if not name.startswith(GRADIENT + "input"):
                    self.comparison.take(Edge(self._maker_of(name), True), sighting(name), direction)
        if failure and failure.status.failed and self.trace.parted is None:
            name = failure.mismatch.get("tensor", "")
            direction = FORWARD if name == LOSS else direction
            if name in shared:
                parted = self.comparison.described("parted", self._maker_of(name), direction, sighting(name), {})
            else:
                parted = _raised_in(self._maker_of(""), direction) | {"tensor": "output", "detail": failure.detail}
            self.trace.parted = parted

    def _maker_of(self, name: str) -> ModuleCall:
        is_outside = name == LOSS or (name.startswith("input") and self.tape.has(EventKind.CALL))
        return self._outside if is_outside else self.watch.owner_of(name.rpartition(" ")[2])

    def _check(self, name: str, actual: torch.Tensor, expected: Any, must_be_finite: bool = False) -> None:
        """Notes the first tensor that is not finite. An output's Inf may be a mask's, if the reference has it too."""
        kind = kind_in(actual) if self.trace.not_finite_at is None else ""
        if kind == "NaN" or (kind and (must_be_finite or not kind_in(expected))):
            self.trace.not_finite_at = self.watch.step
            if self.focus.mode == TraceMode.FINITE:
                self.trace.not_finite = self._origins.traced(name, actual)


class LayoutTracer(Tracer, LayoutJudge):
    """A tracer of one rank against another layout. It compares weights, and the modules whose tensors are whole."""

    def meet_edge(self, edge: Edge, tensors: Leaves) -> Leaves:
        self.trace.is_in_another_layout = True
        if (event := self.tape.named.get(edge.name)) and not edge.gradient and self.focus.mode != TraceMode.OWN:
            reference = self.tape.reference(event)
            shared = tensors.keys() & reference.observed.leaves.keys()
            super().meet_edge(
                edge, {name: tensors[name] for name in shared if reference.shape_of(name) == tensors[name].shape}
            )
        return {}

    def use(self, event: TapeEvent, reference: Reference, observed: Observed) -> None:
        if event.kind != EventKind.CALL and not self.failure:  # so a module that differed held only a term of a sum
            self.trace.first = self.trace.doubted = None
        super().use(event, reference, observed)


def tracer_for(
    focus: Focus, reporter: Reporter, process: str, tape: Tape, criteria: Criteria, kind: type[Judge]
) -> Tracer:
    return (LayoutTracer if kind is LayoutJudge else Tracer)(focus, reporter, process, tape, criteria)


def _raised_in(call: ModuleCall, direction: str) -> FirstDivergence:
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


def _texts_of(expected: Tokens, actual: Tokens) -> Texts | None:
    """Returns the tokens that two generations fed back into their model, as text where there is a tokenizer."""
    if len(expected) < 2 or len(actual) < 2 or 0 not in expected:
        return None

    def sequence(tokens: Tokens, row: int) -> list[int]:
        return [rows[row][-1] for step, rows in sorted(tokens.items()) if step and row < len(rows)]

    def first_difference(row: int) -> int | None:
        pairs = zip(sequence(expected, row), sequence(actual, row), strict=False)
        return next((place for place, (one, other) in enumerate(pairs) if one != other), None)

    firsts = {row: first for row in range(len(expected[0])) if (first := first_difference(row)) is not None}
    row = min(firsts, key=firsts.__getitem__, default=0)
    prompt, spell, end = expected[0][row], _speller(), firsts.get(row, 0) + _MOST_TOKENS
    wanted, got = (spell(prompt + sequence(tokens, row)[:end]) for tokens in (expected, actual))
    size = len(prompt)
    return Texts(row=row, prompt=wanted[:size], expected=wanted[size:], actual=got[size:], first=firsts.get(row))


def _speller() -> Callable[[list[int]], list[str]]:
    """Returns a function from token ids to their texts. They stay numbers unless exactly one vocabulary is loaded."""
    gc.unfreeze()  # what a template has loaded is hidden from the collector
    kinds = set(filter(_is_tokenizer, {type(each) for each in gc.get_objects()}))
    tokenizers: list[Any] = [each for each in gc.get_objects() if type(each) in kinds]

    def spell(ids: list[int]) -> list[str]:
        with suppress(Exception):
            if len({each.decode(ids) for each in tokenizers}) == 1:  # of two, either might be the model's
                # A token's text can depend on the one before it.
                pairs = [(ids[max(0, place - 1) : place], token) for place, token in enumerate(ids)]
                decode = tokenizers[0].decode
                return [decode([*before, token]).removeprefix(decode(before)) for before, token in pairs]
        return [f" {each}" for each in ids]

    return spell


def _is_tokenizer(kind: type) -> bool:
    def defines(name: str) -> bool:
        return any(name in vars(base) for base in kind.__mro__)

    return defines("decode") and any(map(defines, quirks.VOCABULARY_SIZES))
