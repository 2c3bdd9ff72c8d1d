"""The search's interface: what to run next, and what else is worth running meanwhile."""

import heapq
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, islice
from typing import Protocol

from kbisect.search.evidence import Evidence
from kbisect.search.fuzz import FuzzStrategy
from kbisect.search.model import PASS, Discovery, Observation, Plan, Problem, Request
from kbisect.search.order import Ranking
from kbisect.search.strategy import Strategy

_LEAST_CHANCE_WORTH_A_JOB = 0.02
_MOST_AHEAD = 512


class Planner(Protocol):
    def plan(self, observations: Sequence[Observation]) -> Plan: ...


class Search:
    """The usual planner. `plan` depends on its argument alone, so resume, undo and marks need no path of their own."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._order = Ranking(problem)
        self._on_line: dict[Observation, Observation] = {}
        self._last: tuple[list[Observation], Plan] = ([], Plan())

    def plan(self, observations: Sequence[Observation]) -> Plan:
        seen, plan = self._last
        since, foreseen = observations[len(seen) :], [plan.request, *plan.onward] if plan.request else []
        is_sequel = bool(plan.onward) and list(observations[: len(seen)]) == seen
        if is_sequel and len(since) < len(foreseen) and all(map(_passes, since, foreseen)):
            onward, expected = foreseen[len(since) + 1 :], max(1, plan.expected - len(since))
            plan = replace(plan, request=foreseen[len(since)], onward=onward, expected=expected)
        else:
            plan = self._plan_anew(observations)
        self._last = (list(observations), plan)
        return plan

    def _plan_anew(self, observations: Sequence[Observation]) -> Plan:
        evidence = Evidence([self._inward(seen) for seen in observations])
        strategy = Strategy if self._problem.sets is None else FuzzStrategy
        plan = strategy(self._problem, self._order, evidence).decide()
        outward = self._order.outward
        return replace(
            plan,
            request=plan.request and plan.request._replace(on=outward(plan.request.on)),
            onward=[request._replace(on=outward(request.on)) for request in plan.onward],
            suspects=outward(plan.suspects),
            never_ran=outward(plan.never_ran),
            discoveries=[self._outward(discovery) for discovery in _one_for_each_set(plan.discoveries)],
        )

    def _inward(self, seen: Observation) -> Observation:
        if seen not in self._on_line:
            self._on_line[seen] = seen._replace(on=self._order.inward(seen.on), idle=self._order.inward(seen.idle))
        return self._on_line[seen]

    def _outward(self, discovery: Discovery) -> Discovery:
        outward = self._order.outward
        return replace(
            discovery,
            changes=outward(discovery.changes),
            hidden_by=outward(discovery.hidden_by),
            unproven=outward(discovery.unproven),
            wide={outward(site): outward(sites) for site, sites in discovery.wide.items()},
            contributors=[(outward(change), margin) for change, margin in discovery.contributors],
        )


def _one_for_each_set(discoveries: list[Discovery]) -> list[Discovery]:
    """Merges the discoveries of a set that fails now one way and now another, as with corrupted memory."""
    merged: dict[tuple[str, int], Discovery] = {}
    for discovery in discoveries:
        first = merged.setdefault((discovery.kind, discovery.changes), discovery)
        if first is not discovery:
            first.proof = sorted({*first.proof, *discovery.proof})
            first.rate = min(1.0, (first.rate or 0) + (discovery.rate or 0))
    return list(merged.values())


def answers(seen: Observation, request: Request) -> bool:
    return seen.on == request.on and (seen.clean or not request.clean)


def _passes(seen: Observation, request: Request) -> bool:
    return seen.outcome == PASS and answers(seen, request)


def look_ahead(
    planner: Planner, observations: Sequence[Observation], spare: Sequence[Observation], jobs: int
) -> list[Request]:
    """Returns the next trial, then the likeliest of those that one job would run after it.

    `spare` are finished speculative trials. They count only once the search asks for exactly them, so the search sees
    the same evidence in the same order as with one job, and ends with the same findings.
    """
    now = planner.plan(observations)
    if now.request and len(now.onward) >= jobs + len(spare):
        waiting = [now.request, *now.onward[: jobs + len(spare)]]
        for seen in spare:
            if done := next((request for request in waiting if answers(seen, request)), None):
                waiting.remove(done)
        return waiting[:jobs]
    wanted: dict[tuple[Request, int], None] = {}
    tiebreak = count()
    futures: list[tuple[float, int, list[Observation], list[Observation]]] = [(-1.0, next(tiebreak), [], list(spare))]
    for _ in range(8 * jobs + len(spare)):
        if not futures or len(wanted) == jobs:
            break
        chance, _, imagined, unused = heapq.heappop(futures)
        plan = planner.plan([*observations, *imagined]) if imagined else now
        if (request := plan.request) is None or (request.in_turn and imagined):
            continue
        if request.in_turn:
            return [request]
        if known := next((seen for seen in unused if answers(seen, request)), None):
            others = [seen for seen in unused if seen is not known]
            heapq.heappush(futures, (chance, next(tiebreak), [*imagined, known], others))
            continue
        wanted[request, sum(seen.on == request.on and seen.trial < 0 for seen in imagined)] = None
        is_clean = request.clean or all(seen.clean for seen in observations)
        first, second, chance_of_first = plan.guess
        for outcome, share in ((first, chance_of_first), (second, 1 - chance_of_first)):
            if -chance * share >= _LEAST_CHANCE_WORTH_A_JOB:
                guess = Observation(-1 - len(imagined), request.on, outcome, clean=is_clean, in_turn=False)
                heapq.heappush(futures, (chance * share, next(tiebreak), [*imagined, guess], unused))
    return [request for request, _ in wanted]


class ExactSets:
    """The planner of `--only`, which runs the given sets and searches for nothing."""

    def __init__(self, sets: Sequence[int]) -> None:
        self._places = {on: place for place, on in enumerate(dict.fromkeys(sets))}
        self._start_over()

    def plan(self, observations: Sequence[Observation]) -> Plan:
        """Asks for each given set in turn. It reads only new observations, so that thousands of sets stay quick."""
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
