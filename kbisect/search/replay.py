"""No search: exact sets, run once each."""

from collections.abc import Sequence
from itertools import islice

from kbisect.search.model import PASS, Discovery, Observation, Plan, Request

_MOST_AHEAD = 512


class Replay:
    def __init__(self, sets: Sequence[int]) -> None:
        self._places = {on: place for place, on in enumerate(dict.fromkeys(sets))}
        self._start_over()

    def plan(self, observations: Sequence[Observation]) -> Plan:
        """Only what is new is read, so that thousands of sets take no longer each than a few."""
        if list(observations[: len(self._seen)]) != self._seen:
            self._start_over()
        for seen in observations[len(self._seen) :]:
            self._take_in(seen)
        plan = Plan(discoveries=[self._failures[place] for place in sorted(self._failures)], never_ran=self._idle)
        if self._waiting:
            plan.in_any_order = list(islice(self._waiting.values(), _MOST_AHEAD))
            plan.request = plan.in_any_order[0]
            plan.activity, plan.expected = "Running the given configurations", len(self._waiting)
        return plan

    def _start_over(self) -> None:
        self._seen: list[Observation] = []
        self._waiting = {on: Request(on, "exact", clean=True) for on in self._places}
        self._failures: dict[int, Discovery] = {}
        self._idle = 0

    def _take_in(self, seen: Observation) -> None:
        self._seen.append(seen)
        if (place := self._places.get(seen.on)) is None:
            return
        self._waiting.pop(seen.on, None)
        if seen.outcome == PASS:
            self._failures.pop(place, None)
            self._idle |= seen.idle
        else:
            kind = "culprit" if seen.judged else "unjudged"
            self._failures[place] = Discovery(kind, seen.outcome, seen.on, seen.trial, [seen.trial], minimal=False)
