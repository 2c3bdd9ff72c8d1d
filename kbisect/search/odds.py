"""What a count of hits and misses says about a failure's rate, and about passes that may be luck.

The prior on the rate is a spike at 1 (most bugs are steady) and a uniform slab below it.
"""

import math
from typing import NamedTuple

_STEADY_PRIOR = 0.7
_CLEARLY = 0.05
# Below this rate a hunt takes thousands of trials. It is better to say so.
_RAREST, _RUNS_BEFORE_GIVING_UP = 0.06, 40


def _log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)


class Rate(NamedTuple):
    hits: int
    misses: int
    suspicious: bool = False  # a larger set passed, which a steady and unmasked failure cannot do

    @property
    def flaky(self) -> bool:
        return self.misses > 0

    @property
    def runs(self) -> int:
        return self.hits + self.misses

    @property
    def mean(self) -> float:
        return (self.hits + 1) / (self.runs + 2) if self.flaky else 1.0

    @property
    def is_too_rare(self) -> bool:
        return self.runs >= _RUNS_BEFORE_GIVING_UP and self.hits < _RAREST * self.runs

    def chance_of_misses(self, count: int) -> float:
        """The chance that a set which holds the cause passes `count` times running."""
        a, b = self.hits + 1, self.misses + 1
        under_slab = math.exp(_log_beta(a, b + count) - _log_beta(a, b))
        if self.flaky or self.suspicious or count == 0:
            return under_slab
        slab = (1 - _STEADY_PRIOR) / a
        return under_slab * slab / (slab + _STEADY_PRIOR)

    def is_clearly_below(self, other: "Rate") -> bool:
        """A one-sided binomial test of these counts against the other's mean."""
        log_hit, log_miss = math.log(other.mean), math.log1p(-other.mean)
        tail = sum(
            math.exp(hits * log_hit + (self.runs - hits) * log_miss - _log_beta(hits + 1, self.runs - hits + 1))
            / (self.runs + 1)
            for hits in range(self.hits + 1)
        )
        return tail < _CLEARLY
