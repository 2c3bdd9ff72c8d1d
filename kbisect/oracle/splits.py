"""Judging a run that splits each step's samples another way than the reference does, as by accumulation.

Its calls and backward passes have no counterparts. But the same samples must give the same gradients at the update.
"""

import itertools
import math
from dataclasses import replace
from typing import Any

import torch

from kbisect.instrument.patches import patch
from kbisect.model.trial import OTHER_DRAWS, Effect, Status, Verdict
from kbisect.oracle.choices import Choice
from kbisect.oracle.conditions import NORM, OTHER_BATCHES, Conditions, Excuse, Samples, are_same_samples
from kbisect.oracle.heads import Judge
from kbisect.oracle.leaves import Leaves, Observed
from kbisect.oracle.reference import Reference
from kbisect.oracle.tape import BACKWARD, CALL, UPDATE, EventKind, Tape, TapeEvent
from kbisect.oracle.tolerance import Criteria


class SplitJudge(Judge):
    """A judge that judges a step as a whole if its first batch has another shape, or if a backward pass differs.

    A loss is scaled by the size of its whole step, so only the step's end shows whether such a pass was wrong.
    """

    def __init__(self, tape: Tape, criteria: Criteria) -> None:
        super().__init__(tape, criteria)
        self._start = 0  # the number of this step's first event
        self._is_split = self._is_in_backward = False
        self._samples: list[Samples] = []  # of this step so far
        self._backwards = 0
        self._last: Observed | None = None  # its latest backward pass
        self._put_off: Verdict | None = None

    def choose(self, choice: Choice, site: int) -> Any:
        return choice.decide() if self._is_split else super().choose(choice, site)

    def ahead(self, kind: EventKind, site: int) -> Reference | None:
        if not self._is_split or kind == UPDATE:
            return super().ahead(kind, site)
        return self.tape.reference(self._events(BACKWARD)[0]) if kind == BACKWARD else None

    def is_at(self, kind: EventKind) -> bool:
        return not self._is_split and super().is_at(kind)

    def meet(self, kind: EventKind, site: int, observed: Observed) -> Reference | None:
        if not (self.conditions and self.is_on_the_tape and self._events(BACKWARD)):
            return super().meet(kind, site, observed)
        if kind == UPDATE:
            return self._end_step(self.conditions, observed)
        if observed.samples and not self._samples:
            self._begin_step(self.conditions, observed)
        self._samples += [observed.samples] if observed.samples else []
        self._backwards += kind == BACKWARD
        with patch(self, "_is_in_backward", kind == BACKWARD):
            reference = None if self._is_split else super().meet(kind, site, observed)
        if self._is_split and kind == BACKWARD:
            gradients = {name: each.clone() for name, each in observed.gradients.items()}
            self._last, self.has_own_gradients = replace(observed, results={}, gradients=gradients), True
        return None if self._is_split else reference

    def hand_over(self, observed: Observed) -> Reference | None:
        if not self._is_split:
            return super().hand_over(observed)
        # This update is not judged, but the optimizers' state must be the reference's for the next one.
        return self.tape.reference(event) if (event := self._handed()) else None

    def part(self, verdict: Verdict) -> None:
        if self._is_in_backward and verdict.status.failed:
            self._put_off, self.failure, self._is_split = verdict, None, True
        else:
            super().part(verdict)

    def concluded(self, last: Verdict) -> Verdict:
        self.failure = self.failure or self._put_off
        return super().concluded(last)

    def _events(self, kind: EventKind) -> list[TapeEvent]:
        """Returns the reference's events of one kind in this step, or none if that step has no update."""
        found = []
        for event in itertools.islice(self.tape.events, self._start, None):
            found += [event] if event.kind == kind else []
            if event.kind == UPDATE:
                return found
        return []

    def _begin_step(self, conditions: Conditions, observed: Observed) -> None:
        calls = (self.tape.reference(each).observed for each in self._events(CALL))
        if expected := next((each for each in calls if each.samples), None):
            names = expected.batch.keys() & observed.batch.keys()
            if any(expected.batch[name].partition(":")[0] != observed.batch[name].partition(":")[0] for name in names):
                self._is_split = True
                conditions.note(CALL, expected, observed, is_split=True)

    def _end_step(self, conditions: Conditions, observed: Observed) -> Reference | None:
        (update,), backwards = self._events(UPDATE), self._events(BACKWARD)
        expected = list(filter(None, (self.tape.reference(each).observed.samples for each in self._events(CALL))))
        is_in_other_parts = self._backwards != len(backwards) or (self._is_split and not self._put_off)
        if is_in_other_parts and not are_same_samples(expected, self._samples):
            conditions.give(OTHER_BATCHES)
        put_off, own, is_split = self._put_off, self._last, self._is_split
        self._put_off, self._last, self._is_split, self._samples, self._backwards = None, None, False, [], 0
        events, self._start = range(self._start, update.number + 1), update.number + 1
        if not is_split:
            return super().meet(UPDATE, 0, observed)
        conditions.note(UPDATE, at_update := self.tape.reference(update).observed, observed, is_split=True)
        if put_off and not is_in_other_parts:
            self.part(put_off)
        elif excuse := self._excuse_for(CALL):
            self.part(excuse)
        elif own:
            self._pass(last := backwards[-1])
            reference = self.tape.reference(last)
            # A script may scale or clip its gradients before the update, so they are judged at the size they have then.
            usual = norm_of((reference.observed if last.is_whole else own).gradients)
            scale = _ratio(_norm_at(observed), norm_of(own.gradients)) / _ratio(_norm_at(at_update), usual)
            scaled = replace(own, gradients={name: each * scale for name, each in own.gradients.items()})
            self._judge_gradients(last, reference, self.marked(scaled, last))
            self._found |= set(events)
        if not self.is_on_the_tape:
            return None
        self._pass(update)
        self._has_missed_a_tie = self.has_own_gradients = False
        return self.tape.weights_at(update)

    def _judge_gradients(self, event: TapeEvent, reference: Reference, observed: Observed) -> None:
        assert self.conditions is not None
        if (verdict := self.verdict_on(event, reference, observed)) is None or verdict.status == Status.PASS:
            return
        if verdict.signature == OTHER_DRAWS:
            self.conditions.give(Excuse(Effect.SETTINGS, "it splits the batch, and so draws other random numbers"))
        elif verdict.status.failed:
            verdict.detail = (
                f"the same samples, split another way, give other gradients at the update. {verdict.detail}"
            )
            verdict.effect = Effect.BACKWARD
        self.part(self._excuse_for(CALL) or verdict)


def norm_of(gradients: Leaves) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(each.float())) for each in gradients.values()))


def _norm_at(update: Observed) -> float:
    """Returns the norm of all the gradients that the optimizers held, from their settings."""
    return math.hypot(*(float(value) for name, value in update.settings.items() if name.endswith(NORM)))


def _ratio(first: float, second: float) -> float:
    """Returns the ratio of two norms, or 1 if either says nothing."""
    return first / second if first and second and math.isfinite(first + second) else 1.0
