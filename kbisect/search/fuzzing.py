"""A fuzz: the hunt's own strategy, with many sets in the place of all-on.

Each failure is isolated and proved as in any hunt. From then on every set is steered round it, so that a common
failure does not hide the rare ones behind it.
"""

from kbisect.search.evidence import Evidence, Need
from kbisect.search.model import PASS, Problem, Request
from kbisect.search.order import Order
from kbisect.search.strategy import Strategy


class FuzzStrategy(Strategy):
    def __init__(self, problem: Problem, order: Order, evidence: Evidence) -> None:
        super().__init__(problem, order, evidence)
        self.sets = [order.inward(on) & self.allowed | self.base for on in problem.sets or ()]

    def _check_all_on(self) -> bool:
        return self.usual == PASS

    def _check_rest(self) -> bool:
        self.plan.suspects = 0
        for done, on in enumerate(self.sets):
            try:
                if any(self._is_blocked(way, 1, clean=False) for way in self._ways(on)):
                    return True
            except Need as need:
                need.request = need.request._replace(purpose="fuzz")
                need.activity, need.expected = (
                    f"Fuzzing {len(self.sets):,} configurations",
                    len(self.sets) - done,
                )
                need.onward = self._untried(self.sets[done : done + self.stride], need.request)[1:]
                raise
        if self.plan.discoveries or not self.sets:
            return False
        return self._is_blocked(max(self.sets, key=int.bit_count), 1, clean=True)

    def _ways(self, on: int) -> tuple[int, int]:
        """Two ways round each failure, so that both members of a failing pair still meet the other flags."""
        first = self._steered(on, keep=0)
        return first, self._steered(on, keep=on & ~first)

    def _untried(self, sets: list[int], like: Request) -> list[Request]:
        ways = dict.fromkeys([like.on, *(way for on in sets for way in self._ways(on) if not self.evidence.at(way))])
        return [like._replace(on=way) for way in ways]

    def _steered(self, on: int, keep: int) -> int:
        for _, slots in self.slots:
            if any(seen.outcome == PASS for seen in self.evidence.at(on)):
                break
            on = self._without(on, slots, keep)
        return on
