"""The first bad one of ordered values, or of a graph of commits.

Each suspect is a hypothesis: the failure came in there, and all that descends from it has it. A hit is certain, and
rules out whatever is not its ancestor. A pass is only evidence, as strong as the hits make the failure look steady.
Until a pass contradicts that, this is binary search.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from kbisect.bits import highest, mask_of, members, within
from kbisect.search.evidence import Case, Evidence, Need, Rate
from kbisect.search.model import PASS, Discovery, Doubt, Observation, Plan, Request, is_mostly_invalid
from kbisect.search.narrow import PROOF_TRIALS, most_telling_share
from kbisect.search.proof import MOST_CONFIDENCE, UnprovableError, change_in, confirm, most_doubt
from kbisect.search.strategy import ANY_FAILURE

GOOD = -1  # the place of the good end, which is the baseline
# The user says that the bad end fails. Twelve runs miss a failure of one in three in under 1% of hunts.
_RUNS_FOR_EACH_REPEAT = 4
_SETTLED = 0.05
_MOST_DOUBT = 0.002  # every pass on the way down is one that may have been luck
_BACKGROUND_ODDS = 4.0
# After so many skips in the way, what lies between them is taken to be broken too.
_MOST_SKIPS = 16


@dataclass(frozen=True)
class OrderedSearch:
    """The search through commits or values. A trial has one place on, and the last suspect is the bad end."""

    parents: Sequence[Sequence[int]]  # by place; parents come before their children
    suspects: int  # a parent that is no suspect is older than the good end, and so presumed good
    skipped: int = 0
    repeat: int = 3
    trusting: bool = False

    @cached_property
    def reach(self) -> list[int]:
        """For each place, the suspects that it holds. At `GOOD`, none."""
        reach = [0] * (len(self.parents) + 1)
        for place in members(self.suspects):
            reach[place] = 1 << place
            for parent in self.parents[place]:
                reach[place] |= reach[parent]
        return reach

    def plan(self, observations: Sequence[Observation]) -> Plan:
        last = highest(self.suspects)
        evidence = Evidence([seen._replace(on=highest(seen.on)) for seen in observations if highest(seen.on) <= last])
        plan = Plan(suspects=self.suspects)
        try:
            if first := self._check_ends(evidence, plan):
                _Bisection(self, Case(evidence, first.outcome, 0, PASS, self.trusting), plan).decide()
            plan.suspects = 0
        except UnprovableError as error:
            plan.suspects = 0
            plan.doubts.append(error.doubt)
        except Need as need:
            plan.request = need.request._replace(clean=need.request.clean or evidence.distrusts_warm)
            plan.activity, plan.guess, plan.expected = need.activity, need.guess, need.expected
        return plan

    def _check_ends(self, evidence: Evidence, plan: Plan) -> Observation | None:
        """Tries the good and the bad end, and returns the failure to hunt, if there is one."""
        expected = self.suspects.bit_count().bit_length() + PROOF_TRIALS

        def judged(on: int, purpose: str, is_as_said: bool, patience: int) -> list[Observation]:
            runs = [seen for seen in evidence.at(on) if seen.judged]
            wanted = 1 if self.trusting else patience
            is_open = not is_as_said and (len(runs) < wanted or not (self.trusting or any(seen.clean for seen in runs)))
            if is_open and not is_mostly_invalid(len(evidence.at(on)), len(runs)):
                request = Request(on, purpose, clean=len(runs) >= wanted - 1)
                guess = (ANY_FAILURE, PASS, 0.9 if on and not runs else 0.1)
                raise Need(request, f"Trying the {purpose}" + (" again" if runs else ""), guess, expected)
            return runs

        passes = any(seen.outcome == PASS for seen in evidence.at(0))
        if not (runs := judged(0, "good end", passes, max(2, self.repeat))):
            plan.doubts.append(Doubt("baseline_invalid", evidence.at(0)[-1].trial))
            return None
        if not passes:
            plan.baseline_failure = runs[0].trial
            return None
        end = highest(self.suspects)
        failures = [seen for seen in evidence.all if seen.judged and seen.outcome != PASS and seen.on & self.suspects]
        if not judged(end, "bad end", bool(failures), _RUNS_FOR_EACH_REPEAT * self.repeat) and not failures:
            plan.doubts.append(Doubt("bad_end_invalid", evidence.at(end)[-1].trial))
        return max(failures, key=lambda seen: seen.on, default=None)


class _Bisection:
    def __init__(self, order: OrderedSearch, case: Case, plan: Plan) -> None:
        self.order, self.case, self.plan, reach = order, case, plan, order.reach
        self.bad = max(_place(seen) for seen in case.hits)  # the earliest that has failed
        for seen in case.hits:
            self.bad = _place(seen) if seen.on & reach[self.bad] else self.bad
        self.passes = [_place(seen) for seen in case.misses if case.is_calm(seen)]
        self.levels = self._levels(self.passes)
        self.rate = Rate(sum(within(1 << self.bad, reach[_place(seen)]) for seen in case.hits), min(self.levels))
        telling = {*self.passes, *map(_place, case.hits)}
        self.spoiled = {*map(_place, case.misses), *members(order.skipped)} - telling

    def decide(self) -> None:
        case, rate = self.case, self.rate
        if older := next((seen for seen in case.hits if not seen.on & self.order.suspects), None):
            kind = "older" if older.on else "background"
            self.plan.doubts.append(Doubt(kind, older.trial, len(case.hits_at(older.on)), len(case.runs(older.on))))
            return
        if rate.is_too_rare:
            self.plan.doubts.append(Doubt("too_rare", case.hits[0].trial, rate.hits, rate.runs))
            return
        chances = self._chances()
        self.plan.suspects = mask_of([self.bad, *chances])
        if (place := self._next_probe(chances)) is not None:
            expected = round((math.log2(len(chances) + 1) + 1 + PROOF_TRIALS) / rate.mean**2)
            activity = f"Narrowing {len(chances) + 1} suspects"
            raise case.need(1 << place, "search", activity, chances[place] * rate.mean, expected)
        self._prove(chances)

    def _levels(self, passes: list[int]) -> dict[int, int]:
        """Returns the suspects, grouped by how many passes speak against each."""
        levels = {0: self.order.reach[self.bad]}
        for held in (self.order.reach[place] for place in passes):
            before, levels = levels, defaultdict(int)
            for count, mask in before.items():
                levels[count] |= mask & ~held
                levels[count + 1] |= mask & held
        return {count: mask for count, mask in levels.items() if mask}

    def _chances(self) -> dict[int, float]:
        """Returns, for each place that is still in question, the chance that it holds the fault."""
        levels = self.levels if self.rate.flaky else {0: self.levels[0]}
        weighed = [(Rate(self.rate.hits, 0).chance_of_misses(count), mask) for count, mask in levels.items()]
        heaviest = max(weight for weight, _ in weighed)
        weighed = [(weight, mask) for weight, mask in weighed if weight > 1e-6 * heaviest]

        def mass(place: int) -> float:
            return sum(weight * (mask & self.order.reach[place]).bit_count() for weight, mask in weighed)

        total, least = mass(self.bad), _SETTLED if self.rate.flaky else 0.0
        places = members(sum(mask for _, mask in weighed))
        chances = {place: mass(place) / total for place in places if place != self.bad}
        return {place: chance for place, chance in chances.items() if chance > least}

    def _next_probe(self, chances: dict[int, float]) -> int | None:
        """Returns the place to try next. Broken ones come in stretches, so more skips make it step further away."""
        places, aim = list(chances), most_telling_share(self.rate.mean)
        skips = [index for index, place in enumerate(places) if place in self.spoiled]

        def worth(index: int) -> float:
            chance = chances[places[index]]
            telling = min(chance / aim, (1 - chance) / (1 - aim)) + 1e-9
            if not skips:
                return telling
            distance, between = min(abs(index - skip) for skip in skips), skips[0] < index < skips[-1]
            share = (0.25 if len(skips) < _MOST_SKIPS else 0.0) if between else 1.0
            return telling * share * distance / (distance + (1 << min(len(skips), _MOST_SKIPS)))

        best = max(range(len(places)), key=worth, default=None)
        return places[best] if best is not None and worth(best) else None

    def _prove(self, chances: dict[int, float]) -> None:
        case, order = self.case, self.order
        span, edges, waiting = {self.bad}, set[int](), [self.bad]
        while waiting:
            for parent in set(order.parents[waiting.pop()]) - span:
                if parent in chances or (self.rate.flaky and parent in self.spoiled and order.reach[parent]):
                    span.add(parent)
                    waiting.append(parent)
                elif parent not in self.spoiled:
                    edges.add(parent)
        for edge in sorted(edges - set(self.passes)):
            raise case.need(_on(edge), "proof", "Proving: the one before it", 0.05, PROOF_TRIALS)
        inside, controls = mask_of(span), sorted(edges, key=self.passes.count) or [GOOD]
        hits = confirm(case, 1 << self.bad, self.rate, [_on(controls[0])])
        doubt = self._doubt(inside, 0, [])
        if doubt > min(_MOST_DOUBT, most_doubt(self.rate)) and not case.trusting:
            after = {edge: self._doubt(inside, 0, [edge]) for edge in [*controls, GOOD]}
            if not self.rate.flaky:
                after[self.bad] = self._doubt(inside, 1, [])
            changed = {place: change for place in after if (change := change_in(case, _on(place)))}
            # Hits alone never rule out luck, so the good end must still give verdicts.
            if GOOD in changed:
                raise UnprovableError(changed[GOOD])
            place = min((each for each in after if each not in changed), key=after.__getitem__)
            chance, expected = 0.95 if place == self.bad else 0.05, round(3 / self.rate.mean**2)
            raise case.need(_on(place), "proof", "Proving: until the passes cannot be luck", chance, expected)
        others = [seen.trial for place in (*edges, *span - {self.bad}) for seen in case.runs(_on(place))]
        kind, proof = "range" if len(span) > 1 else "culprit", sorted(hits + others)
        observed, confidence = self.rate.hits / self.rate.runs, min(1 / (1 + doubt), MOST_CONFIDENCE)
        self.plan.discoveries.append(Discovery(kind, case.target, inside, hits[-1], proof, observed, confidence))

    def _doubt(self, inside: int, more_hits: int, more_passes: list[int]) -> float:
        """Returns the odds that the fault is older than the places `inside`, or was there all along."""
        passes = self.passes + more_passes
        weight: Callable[[int], float] = Rate(self.rate.hits + more_hits, 0).chance_of_misses
        levels = self._levels(passes).items()
        own: float = sum(weight(count) * (mask & inside).bit_count() for count, mask in levels)
        rivals: float = sum(weight(count) * (mask & ~inside).bit_count() for count, mask in levels)
        return (rivals + _BACKGROUND_ODDS * weight(len(passes))) / own


def _place(seen: Observation) -> int:
    return seen.on.bit_length() - 1


def _on(place: int) -> int:
    return 0 if place == GOOD else 1 << place
