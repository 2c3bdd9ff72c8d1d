"""No search: each kernel goes through the gate, and then the mutants of those that passed run once each."""

from collections.abc import Mapping, Sequence

from kbisect.bits import singles
from kbisect.search.model import PASS, Observation, Plan, Request
from kbisect.search.replay import Replay

MUTANTS = "mutants"  # the purpose of a request whose changes run one after another, in one process
SURPRISE = "invalid: surprise"
_BATCH = 48


class Mutation:
    def __init__(self, mutants: Mapping[int, int]) -> None:
        """From each kernel to all its mutants."""
        self._gate = Replay(list(mutants))
        # Fixed, so that a batch which is running is still the one that is wanted.
        self._batches = {kernel: _in_batches(singles(its)) for kernel, its in mutants.items()}

    def plan(self, observations: Sequence[Observation]) -> Plan:
        plan, latest = self._gate.plan(observations), {seen.on: seen for seen in observations}
        if plan.request:
            plan.in_any_order = [request._replace(purpose="gate", clean=False) for request in plan.in_any_order]
            plan.request, plan.activity = plan.in_any_order[0], "Running each kernel on its suites"
            return plan
        done = sum(on for on in latest if on.bit_count() == 1)
        passed = [batches for kernel, batches in self._batches.items() if latest[kernel].outcome == PASS]
        waiting = [batch & ~done for batches in passed for batch in batches]
        waiting += [on for on, seen in latest.items() if seen.outcome == SURPRISE]
        if waiting := list(filter(None, waiting)):
            plan.in_any_order = [Request(on, MUTANTS) for on in waiting]
            plan.request, plan.suspects = plan.in_any_order[0], sum(waiting)
            plan.activity, plan.expected = "Running the mutants", plan.suspects.bit_count()
        return plan


def _in_batches(mutants: list[int]) -> list[int]:
    return [sum(mutants[start : start + _BATCH]) for start in range(0, len(mutants), _BATCH)]
