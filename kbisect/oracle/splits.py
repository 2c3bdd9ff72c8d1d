"""Judging a run that splits each step's samples another way than the reference does, as by accumulation.

Its calls and backward passes have no counterparts. But the same samples must give the same gradients at the update.
"""

import math
from dataclasses import replace
from typing import Any

import torch

from kbisect.model.trial import OTHER_DRAWS, Effect, Status
from kbisect.oracle.choices import Choice
from kbisect.oracle.conditions import NORM, OTHER_BATCHES, Excuse, Samples, are_same_samples
from kbisect.oracle.heads import Judge
from kbisect.oracle.leaves import Leaves, Observed
from kbisect.oracle.reference import Reference
from kbisect.oracle.tape import BACKWARD, CALL, UPDATE, EventKind, Tape, TapeEvent
from kbisect.oracle.tolerance import Criteria


class SplitJudge(Judge):
    """A judge that turns to judging whole steps once a call in training has had another shape than the reference's."""

    def __init__(self, tape: Tape, criteria: Criteria) -> None:
        super().__init__(tape, criteria)
        self._is_split = False
        self._samples: list[Samples] = []  # of this step so far
        self._last: Observed | None = None  # its latest backward pass

    def choose(self, choice: Choice, site: int) -> Any:
        return choice.decide() if self._is_split else super().choose(choice, site)

    def ahead(self, kind: EventKind, site: int) -> Reference | None:
        return None if self._is_split and kind == CALL else super().ahead(kind, site)

    def is_at(self, kind: EventKind) -> bool:
        return not self._is_split and super().is_at(kind)

    def meet(self, kind: EventKind, site: int, observed: Observed) -> Reference | None:
        if kind == CALL and observed.samples and not (self._is_split or self._samples):
            self._begin_step(observed)
        self._samples = (
            [] if kind == UPDATE and not self._is_split else [*self._samples, *filter(None, [observed.samples])]
        )
        if not (self._is_split and self.is_on_the_tape):
            return super().meet(kind, site, observed)
        if kind == BACKWARD:
            self._last = replace(
                observed, results={}, gradients={name: each.clone() for name, each in observed.gradients.items()}
            )
        return self._end_step(observed) if kind == UPDATE else None

    @property
    def _step_events(self) -> list[TapeEvent]:
        """The reference's events up to its next update, or none if it has no further update."""
        update = self._find(UPDATE, 0)
        return self.tape.events[self._next : update.number + 1] if update else []

    def _begin_step(self, observed: Observed) -> None:
        calls = (self.tape.reference(each).observed for each in self._step_events if each.kind == CALL)
        if self.conditions is None or (expected := next((each for each in calls if each.samples), None)) is None:
            return
        shapes = [
            {name: each.batch[name].partition(":")[0] for name in expected.batch.keys() & observed.batch.keys()}
            for each in (expected, observed)
        ]
        if shapes[0] != shapes[1]:
            self._is_split = True
            self.conditions.note(CALL, expected, observed, is_split=True)

    def _end_step(self, observed: Observed) -> Reference | None:
        events, samples, own = self._step_events, self._samples, self._last
        self._samples, self._last, self._is_split = [], None, False
        if not events or self.conditions is None:
            return None
        update, backwards = events[-1], [each for each in events if each.kind == BACKWARD]
        expected = [self.tape.reference(each).observed.samples for each in events if each.kind == CALL]
        if not (own and backwards and are_same_samples(expected, samples)):
            self.conditions.give(OTHER_BATCHES)
        self.conditions.note(UPDATE, at_update := self.tape.reference(update).observed, observed, is_split=True)
        if excuse := self._excuse_for(CALL):
            self.part(excuse)
            return None
        assert own is not None
        self._pass(last := backwards[-1])
        reference = self.tape.reference(last)
        # A script may scale or clip its gradients before the update, so they are judged at the size they have then.
        scale = _ratio(_norm_at(observed), _norm(own.gradients)) / _ratio(
            _norm_at(at_update), _norm(reference.observed.gradients) if last.is_whole else _norm(own.gradients)
        )
        scaled = replace(own, gradients={name: each * scale for name, each in own.gradients.items()})
        self._judge_gradients(last, reference, self.marked(scaled))
        self._found |= {each.number for each in events}
        self._pass(update)
        self._has_missed_a_tie = False
        return self.tape.weights_at(update) if self.is_on_the_tape else None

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


def _norm(gradients: Leaves) -> float:
    return math.hypot(*(float(torch.linalg.vector_norm(each.float())) for each in gradients.values()))


def _norm_at(update: Observed) -> float:
    return math.hypot(*(float(value) for name, value in update.settings.items() if name.endswith(NORM)))


def _ratio(first: float, second: float) -> float:
    return first / second if first and second and math.isfinite(first + second) else 1.0
