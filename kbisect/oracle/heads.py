"""The heads that move along a tape: to record it, calibrate it, flip its near-ties, or judge a trial by it."""

import dataclasses
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any

import torch

from kbisect.errors import name_some
from kbisect.model.divergence import TraceMode
from kbisect.model.trial import BY_DESIGN, OTHER_DRAWS, UNMET, Effect, Status, Steps, Verdict
from kbisect.oracle import limits
from kbisect.oracle.choices import Choice
from kbisect.oracle.conditions import OTHER_CLIPPING, Conditions, count_and_sums
from kbisect.oracle.finiteness import FinitenessCheck
from kbisect.oracle.leaves import Leaves, Observed, narrowest, tensors_among
from kbisect.oracle.reference import Reference
from kbisect.oracle.tape import (
    BACKWARD,
    BEFORE_UPDATE,
    CALL,
    CHOICE,
    HANDED,
    NAMED,
    UPDATE,
    Edge,
    EventKind,
    Tape,
    TapeEvent,
)
from kbisect.oracle.tolerance import Criteria, chunk_pairs

_IN_WORDS = {CALL: "call of a module", BACKWARD: "backward pass", UPDATE: "update"}
_AT_THE_OPTIMIZERS = 1  # the site of the gradients that are handed over. A backward pass's is 0
_EFFECTS = {Status.WRONG_RESULT: Effect.FORWARD, Status.WRONG_GRADIENT: Effect.BACKWARD}


class TapeHead:
    """What a run tells of each event that it meets. This base class records and judges nothing."""

    is_wide = False  # the run is in float64
    is_nudged = False  # or, where it would be, its ops only round otherwise
    is_led = True  # it goes on with the reference's tokens
    has_own_gradients = False  # in this step, since the tape has only sums of the reference's

    def __init__(self, tape: Tape) -> None:
        self.tape, self.step = tape, 0
        self.autocast: torch.dtype | None = None

    @property
    def makes_choices(self) -> bool:
        return self.tape.has(CHOICE)

    def choose(self, choice: Choice, site: int) -> Any:
        return choice.decide()

    def locate(self, site: int, batch: dict[str, str]) -> int:
        """Returns the site under which the reference made the call that is about to be made from `site`."""
        return site

    def ahead(self, kind: EventKind, site: int) -> Reference | None:
        """Returns what the reference did at the event that is about to happen."""
        return None

    def meet(self, kind: EventKind, site: int, observed: Observed) -> Reference | None:
        """Takes in an event, and returns the reference's side of it if the run is to go on with that."""
        return None

    def before_update(self, observed: Observed) -> Reference | None:
        """Takes in the weights and the gradients that optimizers are about to get, and returns any to give instead."""
        return None

    def hand_over(self, observed: Observed) -> Reference | None:
        """Takes in the run's own gradients as its optimizers hold them, and returns the sums of the reference's.

        Each run's optimizers get the gradients that those sums unfold to, so that their updates can be compared.
        """
        return None

    def moves_to(self) -> Reference | None:
        """Returns the sums of the weights after the update that it has just met, if the tape has no more of them."""
        return None

    def usual_names(self, weights: Leaves) -> dict[str, str]:
        """Returns the reference's name for each of these initial weights that goes by another one in this run."""
        return {}

    def is_at(self, kind: EventKind) -> bool:
        return False

    def lose_step(self, unmatched: list[str]) -> None:
        """Takes note that these weights could not be given the reference's values."""

    def watching(self, watch: Any) -> AbstractContextManager[Any]:
        """Returns the context for a run of a diff, in which this `ModuleWatch` brings each module's edges."""
        return watch.hooked()  # type: ignore[no-any-return]

    def enter_step(self, step: int) -> None:
        """Takes note that the first module of a step is about to be called, in a diff."""

    def meet_edge(self, edge: Edge, tensors: Leaves) -> Leaves:
        """Takes in a module's inputs, outputs or gradient, and returns those that the run is to go on with instead."""
        return {}

    def call_swap(self, change_id: str, original: Callable[..., Any], replacement: Callable[..., Any]) -> Any:
        """Returns what is to be called in a diff, where this swap is about to run."""
        return replacement

    def end(self) -> None:
        """Saves or sends all that it has so far, since the process may be about to end."""


class Recorder(TapeHead):
    def __init__(self, tape: Tape, criteria: Criteria) -> None:
        super().__init__(tape)
        self._is_own_rule = criteria.oracle == "calibrated"  # another tool's rule makes no allowance for a tie
        self._free = free = shutil.disk_usage(tempfile.gettempdir()).free // 4 if tape.folder else limits.EDGE_BYTES
        self._room, self._room_for_edges = min(limits.TAPE_BYTES, free), min(limits.EDGE_BYTES, free)
        self._narrowest = torch.float64  # among the edges so far
        self.folded_from: int | None = None  # the first step whose gradients or weights there was no room for
        self._folded = 0  # how many backward passes there was no room for
        self._handed = ""  # the name of the gradients that this step's optimizers have been handed
        self._finiteness = FinitenessCheck()

    def end(self) -> None:
        self._finiteness.end()
        self.tape.save()

    @property
    def makes_choices(self) -> bool:
        return self._is_own_rule

    def choose(self, choice: Choice, site: int) -> Any:
        size = sum(operand.nbytes for operand in choice.operands)
        fits = size <= min(self._room, limits.CHOICE_BYTES)
        if not choice.only_moves_gradients or (fits and torch.is_grad_enabled() and choice.operands[0].requires_grad):
            self._room -= size if fits else 0
            # Until it is calibrated, any ranking may hold a tie.
            event = TapeEvent(CHOICE, site, self.step, _shapes(choice), fits, is_close=choice.kind == "ranking")
            event.is_kink = choice.only_moves_gradients
            self.tape.add(event, _as_observed(choice, self.autocast) if fits else Observed({}))
        return choice.decide()

    def meet(self, kind: EventKind, site: int, observed: Observed) -> Reference | None:
        size = _size_of(observed)
        fits = size <= self._room or (kind == UPDATE and not self.tape.has(UPDATE))
        event = TapeEvent(kind, site, self.step, [], fits, batch=observed.batch)
        self._finiteness.note(event, observed)
        self._room -= size if fits else 0
        if kind == BACKWARD:
            self.has_own_gradients = not fits
            self._folded += not fits
        elif kind == UPDATE:
            self.has_own_gradients = False
            event.handed, self._handed = self._handed, ""
        self.tape.add(event, observed if fits or kind == CALL else self._to_fold(observed, kind == BACKWARD))
        return self.tape.weights_at(event) if kind == UPDATE and not fits else None

    def hand_over(self, observed: Observed) -> Reference | None:
        event = TapeEvent(BACKWARD, _AT_THE_OPTIMIZERS, self.step, is_whole=False)
        self._handed = HANDED.format(len(self.tape.events))
        self.tape.add(event, self._to_fold(observed, False), self._handed)
        # It counts as a part of the latest backward pass, and not as one more.
        event.number = next(each.number for each in reversed(self.tape.events) if each.kind == BACKWARD)
        return self.tape.reference(event)

    def moves_to(self) -> Reference | None:
        return None if (event := self.tape.events[-1]).is_whole else self.tape.reference(event)

    def _to_fold(self, observed: Observed, is_backward: bool) -> Observed:
        """Returns `observed` with its number of folds, which grows so that the sums of any run stay within bounds."""
        self.folded_from = self.step if self.folded_from is None else self.folded_from
        folds = max(limits.FOLDS, self._folded**2 // limits.FOLDS) * (1 + 4 * _size_of(observed) // (self._free + 1))
        return dataclasses.replace(observed, folds=folds if is_backward else 2 * folds)

    def before_update(self, observed: Observed) -> Reference | None:
        step = sum(each.kind == UPDATE for each in self.tape.events)
        size = sum(each.nbytes for each in observed.gradients.values())
        if size <= self._room or not step:
            self._room -= size
            sums = {} if step else {name: count_and_sums(each) for name, each in observed.results.items()}
            kept = dataclasses.replace(observed, results={}, weights=sums)
            self.tape.add(TapeEvent(NAMED), kept, BEFORE_UPDATE.format(step))
        return None

    def watching(self, watch: Any) -> AbstractContextManager[Any]:
        self.tape.tokens, self.tape.modules = watch.tokens, watch.sums
        return super().watching(watch)

    def meet_edge(self, edge: Edge, tensors: Leaves) -> Leaves:
        assert self.tape.tensors is not None
        before, observed = self.tape.tensors.size, edge.observed(tensors)
        types = (each.dtype for each in tensors.values() if each.is_floating_point())
        observed.narrowest = self._narrowest = narrowest(self._narrowest, *types)
        fits = sum(each.nbytes for each in tensors.values()) <= self._room_for_edges
        self.tape.add(TapeEvent(NAMED, is_whole=fits), observed, edge.name)
        self._room_for_edges -= self.tape.tensors.size - before
        return {}


class Player(TapeHead):
    """A head that finds each event of its run on the tape. The run may have more events, or fewer."""

    def __init__(self, tape: Tape, criteria: Criteria) -> None:
        super().__init__(tape)
        self.criteria, self._next = criteria, 0
        self._has_missed_a_tie = False  # in this step: a close choice was made where it could not be followed
        self.is_on_the_tape = True
        self._found: set[int] = set()  # the numbers of the events that it has found
        self._moved: dict[int, int] = {}  # for each of its own sites that the tape lacks, the reference's
        self._borrowed: TapeEvent | None = None  # the first call of this step that it has made from another line

    def use(self, event: TapeEvent, reference: Reference, observed: Observed) -> None:
        pass

    def use_handed(self, event: TapeEvent, reference: Reference, observed: Observed) -> None:
        self.use(event, reference, observed)

    def deciding(self, event: TapeEvent, reference: Reference, choice: Choice) -> list[torch.Tensor] | None:
        """Returns the values to choose on: the run's own, but the reference's wherever those are within rounding."""
        taken = []
        for (name, expected), own in zip(reference.observed.results.items(), choice.operands, strict=False):
            rule = reference.rule(name, expected, dataclasses.replace(self.criteria, slack=1.0))
            assert rule is not None
            is_near = [
                (rule.excess(got, wanted) <= 1) & got.isfinite() & wanted.isfinite()
                for _, got, wanted in chunk_pairs(own, expected)
            ]
            taken.append(torch.where(torch.cat(is_near).view(own.shape), expected.to(own), own))
        return taken or None

    def choose(self, choice: Choice, site: int) -> Any:
        shapes = _shapes(choice)
        if event := next((each for each in self._ahead(CHOICE) if (each.site, each.shapes) == (site, shapes)), None):
            self._pass(event)
            reference = self.tape.reference(event)
            if event.is_whole:
                self.use(event, reference, _as_observed(choice))
            else:
                self._has_missed_a_tie |= event.is_close
            return choice.decide(self.deciding(event, reference, choice))
        # Other code may make the same choice, or another one on something of the same shape.
        # A kink that the reference did not record must not use up the event of a choice that is still to come.
        others = (each for each in self._ahead(CHOICE, CALL) if each.is_kink or not choice.only_moves_gradients)
        for event in [each for each in others if each.shapes == shapes and each.is_whole][:4]:
            reference = self.tape.reference(event)
            taken = Player.deciding(self, event, reference, choice)
            expected = next(iter(reference.observed.results.values()))
            if taken and (taken[0] == expected.to(taken[0])).float().mean() > 0.9:
                self._pass(event)
                return choice.decide(taken)
        return choice.decide()

    def locate(self, site: int, batch: dict[str, str]) -> int:
        """Returns the reference's site for a call. One that a change makes from another line is known by its inputs."""
        if self._borrowed and self._borrowed.site == site:  # so the calls from the other line only warmed it up
            self._next, self._borrowed = self._borrowed.number, None
        if self._find(CALL, site) or not batch:
            return site
        event = next((each for each in self._ahead(CALL) if is_same_batch(each.batch, batch)), None)
        if event is None and site in self._moved:
            event = self._find(CALL, self._moved[site])
        if event is None:
            return site
        self._borrowed, self._moved[site] = self._borrowed or event, event.site
        return event.site

    def ahead(self, kind: EventKind, site: int) -> Reference | None:
        return self.tape.reference(event) if (event := self._find(kind, site)) else None

    def meet(self, kind: EventKind, site: int, observed: Observed) -> Reference | None:
        if (event := self._find(kind, site)) is None:
            return None
        self._pass(event)
        reference = self.tape.reference(event)
        if kind != UPDATE or not self.has_own_gradients:
            self.use(event, reference, self.marked(observed, event))
        self._borrowed = self._borrowed if kind == CALL else None
        if not self.is_on_the_tape:
            return None
        self.has_own_gradients |= kind == BACKWARD and not event.is_whole
        if kind == UPDATE:
            self._has_missed_a_tie = self.has_own_gradients = False
            return self.tape.weights_at(event)
        return reference if event.is_whole else None

    def hand_over(self, observed: Observed) -> Reference | None:
        if (event := self._handed()) is None or event.number not in self._found:
            return None
        self.use_handed(event, reference := self.tape.reference(event), self.marked(observed, event))
        if not (self.is_on_the_tape and self.is_led):
            return None
        self.has_own_gradients = False
        return reference

    def moves_to(self) -> Reference | None:
        event = self.tape.events[self._next - 1] if self._next else None
        return self.tape.reference(event) if event and event.kind == UPDATE and not event.is_whole else None

    def is_at(self, kind: EventKind) -> bool:
        later = (each for each in islice(self.tape.events, self._next, None) if each.kind != CHOICE)
        return any(each.kind == kind for each in islice(later, 1))

    def marked(self, observed: Observed, event: TapeEvent | None = None) -> Observed:
        """Returns `observed`, marked with whether the run has missed a tie by this event, or else by its end."""
        later = [] if event else self.tape.events[self._next :]
        return dataclasses.replace(observed, missed_a_tie=self._has_missed_a_tie or any(e.is_close for e in later))

    def _handed(self) -> TapeEvent | None:
        """Returns the gradients that the reference's optimizers were handed for its next update, if they were."""
        return self.tape.named.get(update.handed) if (update := self._find(UPDATE, 0)) else None

    def _find(self, kind: EventKind, site: int) -> TapeEvent | None:
        return next((each for each in self._ahead(kind) if kind != CALL or each.site == site), None)

    def _ahead(self, kind: EventKind, *stops: EventKind) -> Iterator[TapeEvent]:
        end = None if kind in (BACKWARD, UPDATE) else self._next + limits.MOST_EVENTS_AHEAD
        for event in self.tape.events[self._next : end]:
            if event.kind == kind:
                yield event
            if event.kind in (UPDATE, *stops) or (event.kind == BACKWARD and kind != UPDATE):
                return

    def _pass(self, event: TapeEvent) -> None:
        self._has_missed_a_tie |= any(each.is_close for each in self.tape.events[self._next : event.number])
        self._next = event.number + 1
        self._found.add(event.number)


class Calibrator(Player):
    """The head of the run in float64, which measures the reference's own error at each event."""

    is_wide = True
    forces = False  # each module is handed the reference's tensors

    def __init__(self, tape: Tape, criteria: Criteria) -> None:
        super().__init__(tape, criteria)
        self._recent: dict[object, list[Any]] = defaultdict(list)
        self.narrowest = torch.float64

    def use(self, event: TapeEvent, reference: Reference, observed: Observed) -> None:
        observed.narrowest = self.narrowest
        self._measure(reference, observed)
        recent = self._recent[event.kind, event.site, *event.shapes]
        most = limits.CHOICES_POOLED if event.kind == CHOICE else limits.STEPS_POOLED
        recent[:] = [*recent[1 - most :], (reference, dict(reference.noise))]
        # The first events have few steps before them, so the noise of later ones counts for them too.
        for each, _ in recent if len(recent) < most else recent[-1:]:
            each.pool([noise for _, noise in recent])

    def deciding(self, event: TapeEvent, reference: Reference, choice: Choice) -> list[torch.Tensor] | None:
        expected = [each.to(choice.operands[0].device) for each in reference.observed.results.values()]
        if expected:
            made = choice.outcome(*expected)
            flips = (choice.outcome(*_pushed(choice, reference, expected, sign)) for sign in (1, -1))
            event.is_close = any(not torch.equal(made, each) for each in flips)
        return expected or None

    def meet_edge(self, edge: Edge, tensors: Leaves) -> Leaves:
        if (event := self.tape.named.get(edge.name)) is None:
            return {}
        reference = self.tape.reference(event, TraceMode.OWN if self.forces else TraceMode.FREE)
        self._measure(reference, edge.observed(tensors))
        expected = reference.observed.leaves if self.forces else {}
        shared = (name for name in expected if name in tensors)
        return {name: expected[name] for name in shared if edge.can_force(reference, name, tensors[name])}

    def end(self) -> None:
        self.tape.save()

    def _measure(self, reference: Reference, observed: Observed) -> None:
        if self.is_nudged:
            reference.calibrate_by_nudge(observed, self.narrowest)
        else:
            reference.calibrate(observed)


class EdgeCalibrator(Calibrator):
    """Measures each module's own rounding in a few steps, and leaves the other events' calibration alone."""

    forces = True

    def __init__(self, tape: Tape, criteria: Criteria, steps: list[int]) -> None:
        super().__init__(tape, criteria)
        self._steps, self._trains = steps, tape.has(UPDATE)

    @property
    def is_wide(self) -> bool:  # type: ignore[override]
        return self.step in self._steps or not self._trains  # each step starts from the reference's weights anyway

    def use(self, event: TapeEvent, reference: Reference, observed: Observed) -> None:
        pass

    def enter_step(self, step: int) -> None:
        if step > max(self._steps):
            raise StopRun


class TieFlipper(Player):
    """The head of a reference run in which near-ties go the other way, to show how far a missed one reaches."""

    def __init__(self, tape: Tape, criteria: Criteria, sign: int) -> None:
        super().__init__(tape, criteria)
        self.sign = sign

    def use(self, event: TapeEvent, reference: Reference, observed: Observed) -> None:
        if event.kind in (CALL, BACKWARD):
            reference.allow_for(observed)

    def deciding(self, event: TapeEvent, reference: Reference, choice: Choice) -> list[torch.Tensor] | None:
        return _pushed(choice, reference, choice.operands, self.sign) if event.is_close else None

    def watching(self, watch: Any) -> AbstractContextManager[Any]:
        return nullcontext()

    def end(self) -> None:
        self.tape.save()


class StopRun(BaseException):
    """Ends a trial at its first wrong step, past any `except Exception` in the workload."""


class Judge(Player):
    """The head of a trial, which passes only if it meets each call, backward pass and update of the reference's."""

    def __init__(self, tape: Tape, criteria: Criteria) -> None:
        super().__init__(tape, criteria)
        self.margin, self.compared = 0.0, 0
        self.conditions: Conditions | None = None  # where a change may alter them by design
        self.goes_on = False  # once it cannot be compared, the run may still fail in another way
        self.until: int | None = None  # the run is ended after this many steps, and need meet no later event
        self._judged: dict[EventKind, set[int]] = {CALL: set(), BACKWARD: set(), UPDATE: set()}
        self._unshared: TapeEvent | None = None  # a call that gave none of its outputs, with no backward pass since
        self.failure: Verdict | None = None
        self._doubt: Verdict | None = None

    def use(self, event: TapeEvent, reference: Reference, observed: Observed) -> None:
        if self.conditions:
            self.conditions.note(event.kind, reference.observed, observed, is_split=bool(event.handed))
        usual = reference.observed.placements
        if moved := [name for name, each in observed.placements.items() if usual.get(name, each) != each]:
            detail = f"{moved[0]} is sharded differently in the reference. Use --good to compare two layouts"
            self.part(Verdict(Status.INVALID, detail, UNMET))
            return
        if (verdict := self.verdict_on(event, reference, observed)) is None:
            return
        if verdict.signature == OTHER_DRAWS:
            self.part(self._excuse_for(event.kind) or verdict)
        elif verdict.status == Status.INVALID:
            self._doubt = self._doubt or verdict
        elif verdict.status.failed:
            verdict.effect = Effect.UPDATE if event.kind == UPDATE else _EFFECTS[verdict.status]
            self.failure = verdict  # after a choice the run goes on: a wrong output says more than a wrong input
        if self.failure and event.kind != CHOICE:
            self.failure = self._excuse_for(event.kind) or self.failure
            self.part(self.failure)

    def use_handed(self, event: TapeEvent, reference: Reference, observed: Observed) -> None:
        """Ends a run whose optimizers hold other gradients. That may be right, as where one of them clips by itself."""
        if self.failure or (verdict := self.verdict_on(event, reference, observed)) is None:
            return
        if verdict.status.failed:
            if self.conditions:
                self.conditions.give(OTHER_CLIPPING)
            detail = (
                "its optimizers get other gradients than the reference's, and the model is too large for its updates "
                f"to be compared then. Try a smaller one. {verdict.detail}"
            )
            self.part(self._excuse_for(UPDATE) or Verdict(Status.INVALID, detail, UNMET))

    def criteria_for(self, event: TapeEvent) -> Criteria:
        slack = limits.UPDATE_SLACK if event.kind == UPDATE else limits.EVENT_SLACK
        return dataclasses.replace(self.criteria, slack=self.criteria.slack * slack)

    def verdict_on(self, event: TapeEvent, reference: Reference, observed: Observed) -> Verdict | None:
        """Returns the verdict on one event, or None if the event says nothing."""
        is_telling = self.criteria.is_calibrated and not (self.failure or self._has_missed_a_tie)
        if event.kind == CHOICE and (not is_telling or _is_few(reference)):
            return None
        if event.kind == BACKWARD and not reference.has_finite_gradients:
            return None  # a loss scaler is about to skip this step
        shared, own = reference.essentials_of(observed)
        verdict = shared.judge(own, self.criteria_for(event))
        lacks_weights = event.kind == UPDATE and reference.observed.results and not own.results
        if lacks_weights or (event.kind == CALL and reference.observed.outputs and not own.outputs):
            self._unshared = self._unshared or event
        elif event.kind != CHOICE and verdict.compared:
            self._judged[event.kind].add(event.number)
            self._unshared = self._unshared if event.kind == CALL else None
        self.margin = max(self.margin, verdict.margin or 0)
        self.compared += 0 if event.kind == CHOICE else verdict.compared or 0
        if verdict.status != Status.PASS and any(each.kind != CHOICE for each in self.tape.events):
            verdict.detail = f"step {event.step}: {verdict.detail}"
            verdict.mismatch["step"] = event.step
        return verdict

    def lose_step(self, unmatched: list[str]) -> None:
        reason = (
            f"Its first step is right, but with a change on the model trains no weight like {name_some(unmatched)}. "
            "So later steps cannot start from the reference's weights. Judge one step, with backward=True."
        )
        self.part(self._excuse_for(CALL) or Verdict(Status.INVALID, reason, "invalid: other weights"))

    def part(self, verdict: Verdict) -> None:
        self.failure = self.failure or verdict
        if not (self.goes_on and self.failure.status == Status.INVALID):
            raise StopRun
        self._next, self._borrowed, self.is_on_the_tape = len(self.tape.events), None, False

    def judge_result(self, result: Reference, observed: Observed) -> Verdict:
        """Returns the verdict on what the workload gave back at its end."""
        return result.judge(observed, self.criteria)

    def concluded(self, last: Verdict) -> Verdict:
        """Returns the verdict on the whole trial, given `last`, the verdict on what the run returned."""
        if last.status.failed and not self._doubt:
            return last
        passed = dataclasses.replace(last, margin=max(self.margin, last.margin or 0))
        passed.effect = self.conditions.effect if self.conditions else None
        if self.until:
            passed.detail = f"up to step {self.until - 1}, at which the failure shows"
        calls, backwards, updates = map(len, self._judged.values())
        return dataclasses.replace(
            self.failure or self._doubt or self._gap() or passed,
            compared=self.compared + (last.compared or 0),
            judged=Steps(calls=calls, backwards=backwards, updates=updates),
            not_finite=self.tape.not_finite,
        )

    def _gap(self) -> Verdict | None:
        """Returns why the trial is invalid, if some of the reference's run has not been compared."""
        due = (each for each in self.tape.events if self.until is None or each.step < self.until)
        unmet = [each for each in due if each.kind != CHOICE and each.number not in self._found]
        if unmet:
            detail = f"it lacks the reference's {_IN_WORDS[unmet[0].kind]} at step {unmet[0].step}"
        elif self._unshared:
            detail = f"at step {self._unshared.step} no tensor has the name and the shape of one of the reference's"
        else:
            return None
        advice = "so the two cannot be compared. --no-compare or --metric judges it otherwise"
        # A run that agrees as far as it goes, and leaves out an evaluation or the last steps, is given other work.
        effect = Effect.DATA if unmet and self.conditions and self._judged[UPDATE] else None
        return self._excuse_for(CALL, UNMET) or Verdict(Status.INVALID, f"{detail}, {advice}", UNMET, effect=effect)

    def _excuse_for(self, kind: EventKind, signature: str = BY_DESIGN) -> Verdict | None:
        if not (excuse := self.conditions and self.conditions.excuse_for(kind)):
            return None
        advice = "Leave it out, or give --no-compare or --metric."
        detail = f"{excuse.words}, so it differs from the reference by design. {advice}"
        return Verdict(Status.INVALID, detail, signature, effect=excuse.effect)


def is_same_batch(first: dict[str, str], second: dict[str, str]) -> bool:
    """Tells whether two calls got the same inputs, under any names. One of them may have got more."""
    return bool(first) and (set(first.values()) <= set(second.values()) or set(second.values()) <= set(first.values()))


def _is_few(reference: Reference) -> bool:
    """Tells whether an operand has few finite values other than zero, as a distribution that has been cut down."""
    return any(int(((leaf != 0) & leaf.isfinite()).sum()) < limits.FEW for leaf in reference.observed.results.values())


def _size_of(observed: Observed) -> int:
    return sum(leaf.nbytes for leaf in tensors_among(observed.leaves).values())


def _shapes(choice: Choice) -> list[tuple[int, ...]]:
    return [tuple(operand.shape) for operand in choice.operands]


def _as_observed(choice: Choice, autocast: torch.dtype | None = None) -> Observed:
    names = (f"the input of {choice.name}", f"the second input of {choice.name}")
    leaves = {name: operand.detach() for name, operand in zip(names, choice.operands, strict=False)}
    return Observed(leaves, narrowest=choice.operands[0].dtype, autocast=autocast)


def _pushed(choice: Choice, reference: Reference, operands: list[torch.Tensor], sign: int) -> list[torch.Tensor]:
    noise, scale = reference.noise_of(next(iter(reference.observed.results), ""))
    return [choice.pushed(operands[0].detach(), noise, scale, sign), *operands[1:]]
