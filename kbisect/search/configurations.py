"""The sets that a fuzz tries. A factor is one flag: the bits of its values, of which at most one is on."""

from collections.abc import Sequence
from itertools import combinations, islice, product
from math import comb
from random import Random

from kbisect.bits import singles

_CANDIDATE_ROWS = 4


def random_sets(factors: Sequence[int], count: int, chance: float, seed: int) -> list[int]:
    rng = Random(seed)
    values = [singles(factor) for factor in factors]
    return [sum(rng.choice(bits) for bits in values if rng.random() < chance) for _ in range(count)]


def tuples(factors: Sequence[int], size: int, most: int, seed: int) -> list[int]:
    """Every choice of `size` flags. Where there are too many, a random sample, so as not to favour the first flags."""
    rng = Random(seed)
    values = [singles(factor) for factor in factors]
    if comb(len(values), size) <= 10 * most:
        every = list(
            islice((sum(bits) for chosen in combinations(values, size) for bits in product(*chosen)), 100 * most)
        )
        return every if len(every) <= most else rng.sample(every, most)
    found: dict[int, None] = {}
    while len(found) < most:
        found[sum(rng.choice(bits) for bits in rng.sample(values, size))] = None
    return list(found)


def covering_array(factors: Sequence[int], seed: int) -> list[int]:
    """Sets in which each two flags meet in every pair of their values, off included. Greedy, a row at a time."""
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
