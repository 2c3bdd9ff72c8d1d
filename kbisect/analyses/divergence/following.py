"""A pass along the tape that notes each step's errors, and goes on past the first that is wrong."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kbisect.model import divergence
from kbisect.model.divergence import BEYOND_MEASURE, StepRow
from kbisect.model.trial import OTHER_DRAWS, Status, Verdict
from kbisect.oracle import tape
from kbisect.oracle.following import Judging
from kbisect.oracle.observed import LOSS, Observed
from kbisect.oracle.reference import Reference
from kbisect.oracle.rules import Criteria
from kbisect.oracle.tape import Event, Tape

_MOST_POINTS = 512
_PASSES = {tape.BACKWARD: divergence.BACKWARD, tape.UPDATE: divergence.UPDATE}


class Noting(Judging):
    """With `lets_go`, the run goes its own way once it has parted, as it would without kbisect."""

    is_whole_run = True  # and not one that ends once it has seen enough
    step_now: Callable[[], int]
    met: Callable[[str, Reference, Observed, Criteria], None]  # is told each event, with its pass

    def __init__(self, tape: Tape, criteria: Criteria, lets_go: bool) -> None:
        super().__init__(tape, criteria)
        self._lets_go = lets_go
        self._rows: dict[int, Any] = {}
        self.followed: set[int] = set()  # the events that it has met
        self.is_skipped = False  # a loss scaler discards the backward pass that it has just met

    @property
    def rows(self) -> list[StepRow]:
        """Of a long run, the worst of each stretch."""
        rows, size = list(self._rows.values()), math.ceil(len(self._rows) / _MOST_POINTS) or 1
        stretches = (rows[start : start + size] for start in range(0, len(rows), size))
        return [max(each, key=lambda row: max(row.get(name, 0) for name in divergence.PASSES)) for each in stretches]

    def meet(self, kind: str, site: int, observed: Observed) -> Reference | None:
        reference = super().meet(kind, site, observed)
        return reference if self.is_led else None

    def use(self, event: Event, reference: Reference, observed: Observed) -> None:
        direction = _PASSES.get(event.kind, divergence.FORWARD)
        self.is_skipped = event.kind == tape.BACKWARD and not (event.not_finite or reference.has_finite_gradients)
        if (verdict := self.verdict_on(event, reference, observed)) is not None:
            self.note(direction, verdict)
        if verdict is not None or event.kind != tape.CHOICE:
            self.met(direction, *reference.essentials_of(observed), self.criteria_for(event))
        for key, results in (("expected_loss", reference.observed.results), ("actual_loss", observed.results)):
            if LOSS in results:
                row = self._rows.setdefault(step := self.step_now(), {"step": step})
                row[key] = row.get(key, 0.0) + float(results[LOSS])

    def note(self, direction: str, verdict: Verdict) -> None:
        row = self._rows.setdefault(step := self.step_now(), {"step": step})
        row[direction] = float(f"{min(max(row.get(direction, 0.0), verdict.margin or 0.0), BEYOND_MEASURE):.4g}")
        if verdict.signature == OTHER_DRAWS and not self.failure:
            self.part(verdict)
        if verdict.status.failed and not self.failure:
            self.failure, self.is_led = verdict, not self._lets_go
            self.criteria = replace(self.criteria, explains=False)

    def concluded(self, last: Verdict) -> Verdict:
        is_later = self.failure and self.failure.status != Status.INVALID
        return super().concluded(Verdict(Status.PASS) if is_later else last)

    def _gap(self) -> Verdict | None:
        return super()._gap() if self.is_whole_run else None

    def _pass(self, event: Event) -> None:
        super()._pass(event)
        self.followed.add(event.number)
