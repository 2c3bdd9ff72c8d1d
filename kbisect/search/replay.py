"""No search: exact sets, run once each."""

from collections.abc import Sequence

from kbisect.search.model import PASS, Discovery, Observation, Plan, Request


class Replay:
    def __init__(self, sets: Sequence[int]) -> None:
        self._sets = list(dict.fromkeys(sets))

    def plan(self, observations: Sequence[Observation]) -> Plan:
        latest = {seen.on: seen for seen in observations}
        plan = Plan()
        for seen in filter(None, map(latest.get, self._sets)):
            if seen.outcome == PASS:
                plan.never_ran |= seen.idle
            else:
                kind = "culprit" if seen.judged else "unjudged"
                plan.discoveries.append(Discovery(kind, seen.outcome, seen.on, seen.trial, [seen.trial], minimal=False))
        if waiting := [on for on in self._sets if on not in latest]:
            plan.in_any_order = [Request(on, "exact", clean=True) for on in waiting]
            plan.request = plan.in_any_order[0]
            plan.activity, plan.expected = "Running the given configurations", len(waiting)
        return plan
