"""The whole hunt: controls, then one failure at a time, until the remaining changes pass."""

from contextlib import suppress

from kbisect.bits import singles, within
from kbisect.search.evidence import Case, Evidence, Need, runs_to_rule_out
from kbisect.search.isolate import isolate
from kbisect.search.model import (
    PASS,
    TRIES_WHEN_INVALID,
    Discovery,
    Doubt,
    Observation,
    Plan,
    Problem,
    Request,
    is_mostly_invalid,
)
from kbisect.search.narrow import PROOF_TRIALS
from kbisect.search.order import Ranking
from kbisect.search.proof import STEADY_HITS, is_minimal

ANY_FAILURE = "a failure not seen yet"
_LONG = 200


class Strategy:
    """One pass of reasoning over the evidence. All sets here are in the order of the `Ranking`."""

    def __init__(self, problem: Problem, order: Ranking, evidence: Evidence) -> None:
        self.problem, self.order, self.evidence = problem, order, evidence
        self.base = order.inward(problem.pinned)
        self.allowed = order.inward((1 << problem.size) - 1 & ~problem.excluded) | self.base
        self.focus = order.inward(problem.focus)
        self.usual = PASS
        self.retired: set[str] = set()  # outcomes that no more trials will explain
        self.blocking: set[str] = set()  # invalid outcomes that stand in the way, and so are hunted like failures
        self.slots: list[tuple[Discovery, list[int]]] = []  # for each member, the sites that can play its part
        self.cases: dict[str, Case] = {}
        # Planning reads all the evidence. Planning this far ahead keeps its share of a long hunt's time constant.
        self.stride = len(evidence.all) // 4 if len(evidence.all) > _LONG else 0
        self.plan = Plan(suspects=self.allowed & ~self.base)

    def decide(self) -> Plan:
        try:
            if self._check_controls():
                self._collect_proved()
                while self._hunt_next() or self._check_rest():
                    pass
            self.plan.suspects = 0
        except Need as need:
            self.plan.request = need.request._replace(clean=need.request.clean or self.evidence.distrusts_warm)
            self.plan.onward = [] if self.evidence.distrusts_warm else need.onward
            self.plan.activity, self.plan.guess, self.plan.expected = need.activity, need.guess, need.expected
        return self.plan

    def _check_controls(self) -> bool:
        """Tries the baseline and all-on. Returns False if there is nothing to search."""
        baseline = self.evidence.at(self.base)
        judged = [seen for seen in baseline if seen.judged]
        if not judged:
            if len(baseline) < TRIES_WHEN_INVALID:
                raise self._need(self.base, "baseline", "Trying with no change on", 0.95)
            self.plan.doubts.append(Doubt("baseline_invalid", baseline[-1].trial))
            return False
        if not any(seen.outcome == PASS for seen in judged):
            self.usual = judged[0].outcome
            if len(baseline) < (1 if self.problem.trusting else max(2, self.problem.repeat)):
                raise self._need(self.base, "baseline", "The baseline failed: is that steady?", 0.9)
            self.retired = {seen.outcome for seen in judged}
            self.plan.baseline_failure = judged[0].trial
        else:
            self.allowed &= ~self.order.inward(self.problem.remedies) | self.base
            self.plan.suspects &= self.allowed
        if self.focus and not self.evidence.at(self.focus & self.allowed | self.base):
            raise self._need(self.focus & self.allowed | self.base, "all", "Trying the chosen changes", 0.2)
        return self._check_all_on()

    def _check_all_on(self) -> bool:
        if not self.evidence.at(self.allowed):
            raise self._need(self.allowed, "all", "Trying with every change on", 0.1)
        if self.usual != PASS and not self.problem.cure:
            return any(within(seen.on, self.allowed) for seen in self._case(PASS).hits)
        return True

    def _collect_proved(self) -> None:
        """Takes the finished discoveries first, so that work on a later failure never hides them."""
        for on, runs in self.evidence.by_set.items():
            for outcome in dict.fromkeys(seen.outcome for seen in runs):
                hits = [seen for seen in runs if seen.outcome == outcome]
                enough = len(hits) >= (1 if self.problem.trusting else STEADY_HITS)
                if enough and self._is_open(hits[0]) and is_minimal(self._case(outcome), on & ~self.base):
                    with suppress(Need):
                        self._isolate(outcome, on)

    def _hunt_next(self) -> bool:
        if any(discovery.kind == "cure" for discovery in self.plan.discoveries):
            return False
        waiting = [seen for seen in self.evidence.all if self._is_open(seen)]
        waiting = [seen for seen in waiting if within(seen.on, self.focus | self.base)] or waiting
        if not waiting:
            return False
        # The earliest failure is finished first. A cure is all that matters once one is in sight.
        outcome = PASS if any(seen.outcome == PASS for seen in waiting) else waiting[0].outcome
        smallest = min((seen.on for seen in waiting if seen.outcome == outcome), key=int.bit_count)
        self.plan.suspects = smallest & ~self.base
        self._isolate(outcome, smallest)
        return True

    def _isolate(self, outcome: str, on: int) -> None:
        found = isolate(self._case(outcome), self.order, on & ~self.base, lambda on: not self._explains(outcome, on))
        if isinstance(found, Doubt):
            self.plan.doubts.append(found)
            self.retired.add(outcome)
            return
        if found.kind in ("cumulative", "cure"):
            self.retired.add(outcome)
        else:
            self.slots.append((found, [found.wide.get(member, member) for member in singles(found.changes)]))
        self.plan.discoveries.append(found)

    def _is_open(self, seen: Observation) -> bool:
        return (
            seen.outcome != self.usual
            and seen.outcome not in self.retired
            and (seen.judged or seen.outcome in self.blocking)
            and within(self.base, seen.on)
            and within(seen.on, self.allowed)
            and not self._explains(seen.outcome, seen.on)
        )

    def _explains(self, outcome: str, on: int) -> bool:
        return any(found.outcome == outcome and all(slot & on for slot in slots) for found, slots in self.slots)

    def _check_rest(self) -> bool:
        """Tries the changes that are left without the known causes. Returns whether that turned up more to hunt."""
        if any(discovery.kind in ("cure", "cumulative") for discovery in self.plan.discoveries):
            return False
        self.plan.suspects = 0 if self.slots else self.plan.suspects
        first = self._without_causes(keep=0)
        # A second choice of what to leave off finds causes that share a member with a known one.
        for rest, runs in ((first, self._runs_for_rest()), (self._without_causes(keep=self.allowed & ~first), 1)):
            if self._is_blocked(rest, runs, clean=not self.slots):
                return True
        # A change that a later one overrode has not been tried yet. Try those that never ran, without the others.
        idle = first & ~self.base
        while idle:
            before = idle
            for seen in self.evidence.at(first) + self.evidence.at(idle | self.base):
                if seen.outcome == PASS:
                    idle &= seen.idle
            if not any(seen.outcome == PASS for seen in self.evidence.at(before | self.base)):
                return False
            if idle == before:
                self.plan.never_ran = idle
                break
            if idle and self._is_blocked(idle | self.base, 1, clean=False):
                return True
        return False

    def _without_causes(self, keep: int) -> int:
        rest = self.allowed
        for _, slots in self.slots:
            rest = self._without(rest, slots, keep)
        return rest

    def _without(self, on: int, slots: list[int], keep: int) -> int:
        """Returns `on`, less one member of this cause if it holds the cause; one that is not in `keep`, if possible."""
        if not all(slot & on for slot in slots):
            return on
        choices = [slot for slot in slots if not slot & keep] or slots
        return on & ~choices[0 if keep else -1] | self.base

    def _runs_for_rest(self) -> int:
        if self.problem.trusting or self.usual != PASS:
            return 1
        rates = [self._case(found.outcome).rate(found.changes) for found, _ in self.slots]
        only_unjudged = all(found.kind == "unjudged" for found, _ in self.slots)
        return max([self.problem.repeat if only_unjudged else 1, *map(runs_to_rule_out, rates)])

    def _is_blocked(self, on: int, wanted: int, clean: bool) -> bool:
        runs = self.evidence.at(on)
        judged = [seen for seen in runs if seen.judged]
        if is_mostly_invalid(len(runs), len(judged)):
            invalid = next(seen for seen in runs if not seen.judged)
            if invalid.outcome in self.blocking:
                if not any(doubt.trial == invalid.trial for doubt in self.plan.doubts):
                    self.plan.doubts.append(Doubt("unjudged", invalid.trial))
                return False
            self.blocking.add(invalid.outcome)
            return True
        lacks_clean = clean and self.usual == PASS and not any(seen.clean for seen in judged)
        if len(judged) < wanted or lacks_clean:
            purpose, activity = "rest", "Checking the remaining changes"
            if on == self.allowed:
                purpose, activity = "all", "Everything passed: trying again"
            missing = wanted - len(judged)
            need = self._need(on, purpose, activity, 0.9, lacks_clean and missing <= 1)
            need.expected = max(missing, 1)
            need.onward = [need.request] * min(missing - 2, self.stride) if self.usual == PASS else []
            raise need
        return False

    def _case(self, outcome: str) -> Case:
        if outcome not in self.cases:
            self.cases[outcome] = Case(self.evidence, outcome, self.base, self.usual, self.problem.trusting)
        return self.cases[outcome]

    def _need(self, on: int, purpose: str, activity: str, chance_of_usual: float, clean: bool = False) -> Need:
        unusual = ANY_FAILURE if self.usual == PASS else PASS
        expected = self.plan.suspects.bit_count().bit_length() + 2 + PROOF_TRIALS
        return Need(Request(on, purpose, clean), activity, (self.usual, unusual, chance_of_usual), expected)
