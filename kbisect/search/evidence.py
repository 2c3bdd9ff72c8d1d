"""The observations, indexed, and the view of them that one hunted outcome has.

The search keeps no state. It reasons from the evidence until it lacks a trial, and then raises `Need`.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from kbisect.bits import within
from kbisect.search.model import PASS, Observation, Request

# More signatures than this from one place means that the message varies with the changes, not with the fault.
_MOST_SIGNATURES_IN_A_FAMILY = 4
# A side question is settled when a flaky failure would have shown itself with this chance.
_SIDE_QUESTION_POWER = 0.95
_STEADY_PRIOR = 0.7
_CLEARLY = 0.05
# Below this rate a hunt takes thousands of trials. It is better to say so.
_RAREST, _RUNS_BEFORE_GIVING_UP = 0.06, 40


class Rate(NamedTuple):
    """How often an outcome shows. Its prior is a spike at 1 (most bugs are steady) and a uniform slab below it."""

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
        """Returns the chance that a set which holds the cause passes `count` times running."""
        a, b = self.hits + 1, self.misses + 1
        under_slab = math.exp(_log_beta(a, b + count) - _log_beta(a, b))
        if self.flaky or self.suspicious or count == 0:
            return under_slab
        slab = (1 - _STEADY_PRIOR) / a
        return under_slab * slab / (slab + _STEADY_PRIOR)

    def is_clearly_below(self, other: "Rate") -> bool:
        """Returns whether these counts lie below the other's mean, by a one-sided binomial test."""
        log_hit, log_miss = math.log(other.mean), math.log1p(-other.mean)
        tail = sum(
            math.exp(hits * log_hit + (self.runs - hits) * log_miss - _log_beta(hits + 1, self.runs - hits + 1))
            / (self.runs + 1)
            for hits in range(self.hits + 1)
        )
        return tail < _CLEARLY


class Need(Exception):
    """A trial that the reasoning lacks. Once it has run, the reasoning starts again from the top."""

    def __init__(
        self, request: Request, activity: str, guess: tuple[str, str, float] = (PASS, PASS, 1.0), expected: int = 1
    ) -> None:
        self.request, self.activity, self.guess, self.expected = request, activity, guess, expected
        self.onward: list[Request] = []


class Evidence:
    def __init__(self, observations: Sequence[Observation]) -> None:
        observations = _merge_later_signs(_merge_restless_families(observations))
        self.distrusts_warm = _warmth_changed_a_verdict(observations)
        self.all = [seen for seen in observations if seen.clean or not self.distrusts_warm]
        self.by_set: dict[int, list[Observation]] = {}
        self.by_outcome: dict[str, list[Observation]] = {}
        for seen in self.all:
            self.by_set.setdefault(seen.on, []).append(seen)
            self.by_outcome.setdefault(seen.outcome, []).append(seen)

    def at(self, on: int) -> list[Observation]:
        return self.by_set.get(on, [])


def _merge_restless_families(observations: Sequence[Observation]) -> Sequence[Observation]:
    signatures = defaultdict(set)
    for seen in observations:
        if seen.family:
            signatures[seen.family].add(seen.outcome)
    restless = {family for family, outcomes in signatures.items() if len(outcomes) > _MOST_SIGNATURES_IN_A_FAMILY}
    if not restless:
        return observations
    return [seen._replace(outcome=seen.family) if seen.family in restless else seen for seen in observations]


def _merge_later_signs(observations: Sequence[Observation]) -> Sequence[Observation]:
    """Gives a later sign of a fault the outcome of its first, which a right change such as a fused loss may hide."""
    later = {(seen.outcome, seen.may_follow, seen.on) for seen in observations if seen.may_follow}
    wanted = {first for _, first, _ in later}
    earlier = {(seen.outcome, seen.on) for seen in observations if seen.outcome in wanted}
    merged = {
        outcome: first
        for outcome, first, on in later
        if any(other == first and part not in (0, on) and within(part, on) for other, part in earlier)
    }
    if not merged:
        return observations
    return [seen._replace(outcome=merged[seen.outcome]) if seen.outcome in merged else seen for seen in observations]


def _warmth_changed_a_verdict(observations: Sequence[Observation]) -> bool:
    warm: dict[int, set[str]] = defaultdict(set)
    clean: dict[int, set[str]] = defaultdict(set)
    for seen in observations:
        if seen.judged:
            (clean if seen.clean else warm)[seen.on].add(seen.outcome)
    return any(on in warm and outcomes.isdisjoint(warm[on]) for on, outcomes in clean.items())


class Case:
    """One hunted outcome. A trial is a hit if it shows it, and calm if it behaves as the baseline does.

    A trial that is neither (another failure, or invalid) steers the search like a calm one, but proves nothing.
    """

    def __init__(self, evidence: Evidence, target: str, base: int, usual: str, trusting: bool = False) -> None:
        self.evidence, self.target, self.base, self.usual, self.trusting = evidence, target, base, usual, trusting
        self.hits = [seen for seen in evidence.by_outcome.get(target, []) if within(base, seen.on)]
        self.misses = [seen for seen in evidence.all if seen.outcome != target and within(base, seen.on)]

    def is_calm(self, seen: Observation) -> bool:
        # For a cure, any failure shows that the cure is absent.
        return seen.judged and seen.outcome != PASS if self.target == PASS else seen.outcome == self.usual

    @property
    def telling_misses(self) -> list[Observation]:
        """The calm misses, and those within a set that hit. In the rest another failure may have come first."""
        hit_sets = {seen.on for seen in self.hits}
        return [seen for seen in self.misses if self.is_calm(seen) or any(within(seen.on, on) for on in hit_sets)]

    def runs(self, changes: int) -> list[Observation]:
        return self.evidence.at(changes | self.base)

    def hits_at(self, changes: int) -> list[Observation]:
        return [seen for seen in self.runs(changes) if seen.outcome == self.target]

    def calm_at(self, changes: int) -> list[Observation]:
        return [seen for seen in self.runs(changes) if self.is_calm(seen)]

    def rate(self, changes: int) -> Rate:
        """Returns how often the outcome shows when all of `changes` are on."""
        hits = [seen for seen in self.hits if within(changes, seen.on)]
        hit_sets = {seen.on for seen in hits}
        above = [seen for seen in self.misses if seen.judged and within(changes, seen.on)]
        # Only one set that went both ways shows flakiness. A larger set that passes may hold a change that hides it.
        if not any(seen.on in hit_sets for seen in above):
            return Rate(len(hits), 0, suspicious=any(map(self.is_calm, above)))
        pooled = Rate(len(hits), sum(self.is_calm(seen) or seen.on in hit_sets for seen in above))
        own_misses = sum(seen.judged and seen.outcome != self.target for seen in self.runs(changes))
        own = Rate(len(self.hits_at(changes)), own_misses)
        # Larger sets may hold a second cause. Do not let them speak for a set that plainly fails less often.
        return own if own.is_clearly_below(pooled) else pooled

    def need(
        self, changes: int, purpose: str, activity: str, chance: float, expected: int, clean: bool = False
    ) -> Need:
        request = Request(changes | self.base, purpose, clean)
        return Need(request, activity, (self.target, self.usual, chance), expected)

    def shows(self, changes: int, rate: Rate, activity: str, chance: float = 0.5, purpose: str = "probe") -> bool:
        """Returns whether this set gives the outcome, after as many runs as the rate calls for."""
        if self.hits_at(changes):
            return True
        if len(self.runs(changes)) < runs_to_rule_out(rate):
            raise self.need(changes, purpose, activity, chance, expected=2)
        return False


def runs_to_rule_out(rate: Rate) -> int:
    return math.ceil(math.log(1 - _SIDE_QUESTION_POWER) / math.log(1 - rate.mean)) if rate.flaky else 1


def _log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
