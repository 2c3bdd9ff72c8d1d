"""What each difference does, which is learnt before the search. Those that differ by design are held equal in it."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from kbisect.bits import singles
from kbisect.model.trial import BY_DESIGN_EFFECTS, REJECTED, Effect, Status, Verdict
from kbisect.search.evidence import Need
from kbisect.search.model import PASS, Observation, Plan, Problem, Request
from kbisect.search.planner import Search

_PARTS = 4  # a group that has some effect is cut into this many
_MOST_PAIRS = 21
_ACTIVITY = "Finding out what each difference does"


class Effects:
    """Each difference's effect, as far as the observations show it. `need` is the next trial that would show more."""

    def __init__(
        self,
        problem: Problem,
        observations: Sequence[Observation],
        verdict_of: Callable[[int], Verdict],
        launcher: int,
    ) -> None:
        """`launcher` is the bit of the change that alters the number of ranks, or 0 if there is none."""
        self._base, self._verdict_of, self._launcher = problem.pinned, verdict_of, launcher
        # An observation with a negative number is a guess, made in planning ahead.
        self._first = {seen.on: seen for seen in reversed(observations) if seen.trial > 0}
        baselines = [seen for seen in observations if seen.on == self._base and seen.outcome == PASS]
        self._noise = max((seen.margin or 0.0 for seen in baselines), default=0.0)
        self.of: dict[int, Effect | None] = {}  # by the change's bit. None where no trial could say
        self.splits: list[int] = []  # pairs that can only be judged together, as they then give the same samples
        self.need: Need | None = None
        self._everything = (1 << problem.size) - 1 & ~problem.excluded & ~problem.pinned
        try:
            if baselines and self._everything:
                self._sort(self._everything)
                self._try_rejected_with_others()
                self._find_splits()
        except Need as need:
            self.need = need

    @property
    def held(self) -> int:
        """The differences that are by design, which the search leaves as the good command has them."""
        return (self._with(*BY_DESIGN_EFFECTS) | sum(self.splits)) & ~self.carried

    @property
    def carried(self) -> int:
        """The first pair that is right together. It stays on in the search, since another fault may need it."""
        return next((each for each in self.splits if not self.fails(each)), 0)

    def fails(self, changes: int) -> bool:
        return any(effect and effect.is_fault for bit, effect in self.of.items() if bit & changes)

    def _with(self, *effects: Effect | None) -> int:
        return sum(bit for bit, effect in self.of.items() if effect in effects)

    def _verdict(self, on: int) -> Verdict:
        if (seen := self._first.get(on | self._base)) is None:
            raise Need(Request(on | self._base, "effect"), _ACTIVITY)
        return self._verdict_of(seen.trial)

    def _effect(self, on: int) -> Effect | None:
        verdict = self._verdict(on)
        if verdict.effect or verdict.status == Status.INVALID:
            return verdict.effect
        if verdict.status == Status.PASS:
            return Effect.NONE if (verdict.margin or 0.0) <= 2 * self._noise else Effect.ROUNDING
        return Effect.FORWARD if verdict.status.is_wrong else Effect.FAILS

    def _sort(self, group: int) -> None:
        bits = singles(group)
        if (effect := self._effect(group)) == Effect.NONE or len(bits) == 1:
            self.of |= dict.fromkeys(bits, effect)
            return
        size = 1 if len(bits) <= _PARTS + 2 else -(-len(bits) // _PARTS)
        for start in range(0, len(bits), size):
            self._sort(sum(bits[start : start + size]))

    def _try_rejected_with_others(self) -> None:
        """Judges a difference that the script rejects by itself in the company that it may need."""
        rejected = sum(bit for bit in self.of if self.of[bit] is None and self._verdict(bit).signature == REJECTED)
        harmless, by_design = self._with(Effect.NONE, Effect.ROUNDING), self._with(*BY_DESIGN_EFFECTS)
        for bit in singles(rejected):
            for others in (harmless, harmless | rejected, harmless | rejected | by_design):
                if self._verdict(bit | others).signature != REJECTED:
                    effect = self._effect(bit | others)
                    # In company that fails, only the search can say whose doing that is.
                    self.of[bit] = None if effect and effect.is_fault else effect
                    break

    def _find_splits(self) -> None:
        """Finds the pairs that only split a step's samples another way, as a batch size and an accumulation do."""
        data = singles(self._with(Effect.DATA))
        pairs = list(map(sum, itertools.combinations(data, 2)))
        # More ranks may be wrong by themselves, and right with the option that tells the script how to use them.
        if self.fails(self._launcher):
            pairs += [self._launcher | bit for bit in self.of if bit != self._launcher]
        for pair in pairs[:_MOST_PAIRS]:
            effect = self._effect(pair)
            if effect and effect.is_fault and self.fails(pair):
                continue
            if effect and effect not in BY_DESIGN_EFFECTS and not any(pair & each for each in self.splits):
                self.splits.append(pair)
                self.of |= dict.fromkeys(singles(pair), effect)


class PairSearch:
    """The planner of a good and a bad command: the baseline, then each difference's effect, and then the search."""

    def __init__(self, problem: Problem, verdict_of: Callable[[int], Verdict], launcher: int) -> None:
        self._problem, self._verdict_of, self._launcher = problem, verdict_of, launcher

    def plan(self, observations: Sequence[Observation]) -> Plan:
        problem, effects = self._problem, Effects(self._problem, observations, self._verdict_of, self._launcher)
        allowed = (1 << problem.size) - 1 & ~problem.excluded
        if effects.need:
            unknown = allowed & ~problem.pinned & ~sum(effects.of)
            return Plan(effects.need.request, activity=_ACTIVITY, expected=unknown.bit_count() + 8, suspects=unknown)
        ends = (problem.pinned, allowed | problem.pinned)
        outcomes = {seen.outcome for seen in observations if seen.on == ends[1]}
        if outcomes == {PASS} and not effects.held:
            # The bad command is right. A mix that is wrong, such as two releases that do not suit, is neither command.
            return self._searched([seen for seen in observations if seen.on in ends or seen.outcome == PASS], effects)
        plan = self._searched(observations, effects)
        for pair in (each for each in effects.splits if not plan.request and effects.fails(each)):
            own = self._as_one(observations, pair)
            plan = replace(own, discoveries=plan.discoveries + own.discoveries, doubts=plan.doubts + own.doubts)
        return plan

    def _searched(self, observations: Sequence[Observation], effects: Effects) -> Plan:
        problem, held, carried = self._problem, effects.held, effects.carried
        search = Search(replace(problem, excluded=problem.excluded | held, pinned=problem.pinned | carried))
        plan = search.plan([seen for seen in observations if seen.on & (held | carried) == carried])
        found = [
            each if effects.fails(each.changes) else replace(each, changes=each.changes | carried)
            for each in plan.discoveries
        ]
        return replace(plan, discoveries=found)

    def _as_one(self, observations: Sequence[Observation], pair: int) -> Plan:
        """Returns the plan that proves a pair to fail. Neither can be judged alone, so they are one change."""
        base = self._problem.pinned
        own = [
            seen._replace(on=int(seen.on != base), idle=0) for seen in observations if seen.on in (base, base | pair)
        ]
        plan = Search(Problem(1, [""], repeat=self._problem.repeat)).plan(own)
        request = plan.request and plan.request._replace(on=base | pair * plan.request.on)
        discoveries = [replace(each, changes=pair) for each in plan.discoveries]
        return Plan(request, activity=plan.activity, suspects=pair, discoveries=discoveries, doubts=plan.doubts)
