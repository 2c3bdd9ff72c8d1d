"""A fuzz: the hunt's own strategy, with many sets in the place of all-on.

Each failure is isolated and proved as in any hunt. From then on every set is steered round it, so that a common
failure does not hide the rare ones behind it.
"""

from collections.abc import Sequence
from itertools import combinations, islice, product
from math import comb
from random import Random

from kbisect.bits import singles
from kbisect.search.evidence import Evidence, Need
from kbisect.search.model import PASS, Problem, Request
from kbisect.search.order import Ranking
from kbisect.search.strategy import Strategy

_CANDIDATE_ROWS = 4


class FuzzStrategy(Strategy):
    def __init__(self, problem: Problem, order: Ranking, evidence: Evidence) -> None:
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
                need.activity = f"Fuzzing {len(self.sets):,} configurations"
                need.expected = len(self.sets) - done
                need.onward = self._untried(self.sets[done : done + self.stride], need.request)[1:]
                raise
        if self.plan.discoveries or not self.sets:
            return False
        return self._is_blocked(max(self.sets, key=int.bit_count), 1, clean=True)

    def _ways(self, on: int) -> tuple[int, int]:
        """Returns two ways round each failure, so that both members of a failing pair still meet the other flags."""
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


def random_sets(factors: Sequence[int], count: int, chance: float, seed: int) -> list[int]:
    rng = Random(seed)
    values = [singles(factor) for factor in factors]
    return [sum(rng.choice(bits) for bits in values if rng.random() < chance) for _ in range(count)]


def tuples(factors: Sequence[int], size: int, most: int, seed: int) -> list[int]:
    """Returns every choice of `size` flags or, of too many, a random sample, so as not to favour the first flags."""
    rng = Random(seed)
    values = [singles(factor) for factor in factors]
    if comb(len(values), size) <= 10 * most:
        choices = (sum(bits) for chosen in combinations(values, size) for bits in product(*chosen))
        every = list(islice(choices, 100 * most))
        return every if len(every) <= most else rng.sample(every, most)
    found: dict[int, None] = {}
    while len(found) < most:
        found[sum(rng.choice(bits) for bits in rng.sample(values, size))] = None
    return list(found)


def covering_array(factors: Sequence[int], seed: int) -> list[int]:
    """Returns sets in which each two flags meet in every pair of their values, off included. Greedy, row by row."""
    rng = Random(seed)
    # A level is a flag's value or its being off. `unmet` holds, for each level, the levels that it has yet to meet.
    changes: list[int] = []
    levels: list[range] = []
    for factor in factors:
        levels.append(range(len(changes), len(changes) + factor.bit_count() + 1))
        changes += [*singles(factor), 0]
    everything = (1 << len(changes)) - 1
    unmet = [everything & ~sum(1 << level for level in own) for own in levels for _ in own]

    def greedy_row() -> tuple[int, list[int]]:
        start = max(range(len(unmet)), key=lambda level: (unmet[level].bit_count(), rng.random()))
        row, chosen, gain = [start], 1 << start, 0
        for own in rng.sample(levels, len(levels)):
            if start not in own:
                best = max(own, key=lambda level: ((unmet[level] & chosen).bit_count(), rng.random()))
                gain += (unmet[best] & chosen).bit_count()
                row.append(best)
                chosen |= 1 << best
        return gain, row

    rows = []
    while any(unmet):
        _, row = max(greedy_row() for _ in range(_CANDIDATE_ROWS))
        met = sum(1 << level for level in row)
        for level in row:
            unmet[level] &= ~met
        rows.append(sum(changes[level] for level in row))
    return rows or [bit for factor in factors for bit in singles(factor)]
