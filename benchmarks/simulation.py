"""Hunts over failures written as formulas, for the search's benchmark and tests. No process is started."""

from collections import Counter
from dataclasses import dataclass

from kbisect.bits import mask_of, members, within
from kbisect.search.model import PASS, Observation, Plan
from kbisect.search.planner import Search, answers, look_ahead

INVALID = "invalid"


@dataclass
class Simulated:
    plan: Plan
    observations: list
    purposes: Counter
    rounds: int

    @property
    def trials(self):
        return self.purposes.total()

    def sets(self, kind="culprit"):
        return sorted(members(found.changes) for found in self.plan.discoveries if found.kind == kind)


def all_of(*indices, outcome="bug", rate=1.0, rng=None):
    """Fails when all of these changes are on."""
    cause = mask_of(indices)
    return lambda on: outcome if within(cause, on) and (rate == 1 or rng.random() < rate) else PASS


def first_of(*formulas):
    """Several failures. An earlier one cuts the trial short."""
    return lambda on: next((outcome for formula in formulas if (outcome := formula(on)) != PASS), PASS)


def adding_up(effects, margins=True):
    """Fails when the effects of the changes that are on pass 1 together."""

    def formula(on):
        margin = sum(effects.get(index, 0) for index in members(on))
        return "bug" if margin > 1 else PASS, margin if margins else None

    return formula


def seen_first(formula, size, outcome="bug"):
    """The same failure, but the first trial with everything on is known to show it."""
    pending = [(1 << size) - 1]

    def forced(on):
        if on in pending:
            pending.clear()
            return outcome
        return formula(on)

    return forced


def observe(formula, number, on, in_turn=False):
    answer = formula(on)
    outcome, margin = answer if isinstance(answer, tuple) else (answer, None)
    return Observation(number, on, outcome, judged=outcome != INVALID, margin=margin, in_turn=in_turn)


def simulate(problem, formula, jobs=1, known=(), limit=5000):
    search = Search(problem)
    observations, spare, purposes, rounds = list(known), [], Counter(), 0
    while (plan := search.plan(observations)).request:
        if plan.request.in_turn:
            rounds, purposes[plan.request.purpose] = rounds + 1, purposes[plan.request.purpose] + 1
            observations.append(observe(formula, len(known) + purposes.total(), plan.request.on, True))
            continue
        if ready := next((seen for seen in spare if answers(seen, plan.request)), None):
            spare.remove(ready)
            observations.append(ready)
            continue
        if purposes.total() >= limit:
            raise RuntimeError(f"the search has not ended after {limit} trials: {plan.activity}")
        rounds += 1
        for request in look_ahead(search, observations, spare, jobs) if jobs > 1 else [plan.request]:
            purposes[request.purpose] += 1
            spare.append(observe(formula, len(known) + purposes.total(), request.on))
    return Simulated(plan, observations, purposes, rounds)
