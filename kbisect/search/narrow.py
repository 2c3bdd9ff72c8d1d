"""Shrinking a failing set: find its last needed change by cutting the line, hold it, and look for the one before.

Each trial is the held changes plus a prefix of the others. A hit is certain and becomes the new failing set, so that
set is always one that really failed, whatever masks or other failures lie about. A miss is only evidence, weighed by
the failure's rate. For a steady failure this is binary search.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from itertools import accumulate

from kbisect.bits import highest, lowest, members, within
from kbisect.search.evidence import Case, Need, Rate
from kbisect.search.order import Ranking

# Needed changes lie along the line as a Poisson process whose rate has this Gamma prior. It expects one or two, and
# learns to take short steps when they turn out to be dense.
_SHAPE, _SCALE = 0.6, 0.6
# Holding a change too early is cheap: later trials stay valid, and the proof tests it again.
_HOLD_AT = 0.9
# The share of suspects that a cut may give up in order to fall between two kernels.
_KERNEL_BOUNDARY_SLACK = 0.25
PROOF_TRIALS = 5


def most_telling_share(rate: float) -> float:
    """Returns the split that tells most: a half for a steady failure, falling to 1/e for a rare one."""
    return 1 / math.e + (0.5 - 1 / math.e) * rate**2


class Line:
    """The posterior over where the last needed change lies among the candidates. Cut n keeps the first n of them."""

    def __init__(self, order: Ranking, candidates: int) -> None:
        self.order = order
        self.positions = members(candidates)
        weights = (order.weights[position] / order.total_weight for position in self.positions)
        self.reach = [0.0, *accumulate(weights)]
        self.length = len(self.positions)
        self._held = 0
        self._steps: list[tuple[int, float]] = []

    def weigh(self, held: int, lacking: list[int], rate: float) -> None:
        """Takes in the misses. One that kept the first n candidates speaks against every cut up to n."""
        self._held = held
        ends = sorted(bisect_left(self.positions, lowest(mask).bit_length() - 1) for mask in lacking)
        # Runs of cuts with one likelihood: (last cut, likelihood).
        self._steps = [(end, (1 - rate) ** (len(ends) - index)) for index, end in enumerate(ends)]
        self._steps.append((self.length, 1.0))

    def chance(self, cut: int) -> float:
        """Returns the chance that the first `cut` candidates are enough."""
        return self._mass(cut) / self._mass(self.length)

    def best_cut(self, rate: float) -> int:
        aim = most_telling_share(rate)
        above = min(bisect_left(range(self.length), aim, key=self.chance), self.length - 1)
        nearest = [cut for cut in (above - 1, above) if cut >= 0 and self.chance(cut) > 0]
        cut = min(nearest, key=lambda cut: abs(self.chance(cut) - aim))
        boundaries = [edge for edge in self._edges(cut) if abs(self.chance(edge) - aim) < _KERNEL_BOUNDARY_SLACK]
        return min(boundaries, key=lambda edge: abs(edge - cut), default=cut)

    def prefix(self, candidates: int, cut: int) -> int:
        return candidates & ((1 << self.positions[cut]) - 1)

    def _edges(self, cut: int) -> Iterator[int]:
        """Yields the two ends of the kernel that this cut would split."""
        kernels, positions = self.order.kernels, self.positions
        kernel = kernels[positions[cut]]
        if not kernel:
            return
        start = end = cut
        while start > 0 and kernels[positions[start - 1]] == kernel:
            start -= 1
        while end < self.length and kernels[positions[end]] == kernel:
            end += 1
        yield start
        if end < self.length:
            yield end

    def _prior(self, cut: int) -> float:
        ratio = (_SCALE + 1 - self.reach[self.length]) / (_SCALE + 1 - self.reach[cut])
        return float(ratio ** (_SHAPE + self._held))

    def _mass(self, cut: int) -> float:
        mass = below = 0.0
        for end, likelihood in self._steps:
            upto = self._prior(min(end, cut))
            mass += likelihood * (upto - below)
            below = upto
        return mass


def narrow(case: Case, order: Ranking, failing: int, rate: Rate) -> tuple[int, Need | None]:
    """Returns the members of `failing` that look needed, and the trial to run next if there are others."""
    lacking = [failing & ~seen.on for seen in case.telling_misses if not within(failing, seen.on)]
    held, candidates = 0, failing
    line = Line(order, candidates)
    while candidates:
        last = highest(candidates)
        if last not in lacking or rate.flaky:
            line.weigh(held.bit_count(), lacking, rate.mean)
            if not rate.flaky or last not in lacking or line.chance(line.length - 1) > 1 - _HOLD_AT:
                return held, _next_cut(case, line, held, candidates, rate)
        held, candidates = held | last, candidates ^ last
        line.length -= 1
        lacking = [mask for mask in lacking if not mask & last]
    return held, None


def _next_cut(case: Case, line: Line, held: int, candidates: int, rate: Rate) -> Need:
    cut = line.best_cut(rate.mean)
    open_cuts = line.length + 1 - bisect_left(range(line.length), True, key=lambda cut: line.chance(cut) > 0.001)
    expected = round((math.log2(open_cuts) + 1 + PROOF_TRIALS) / rate.mean**2)
    suspects = (held | candidates).bit_count()
    activity = f"Narrowing {suspects} suspects" + (f"; {held.bit_count()} needed so far" if held else "")
    return case.need(held | line.prefix(candidates, cut), "search", activity, line.chance(cut) * rate.mean, expected)
