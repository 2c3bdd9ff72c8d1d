"""Proving a set: it fails again, once in a clean process, and passes with any one member off.

The confidence is a posterior. The rivals of "this set is the cause" are "this set less one member is the cause, and
its passes were luck"; with no member left, that rival is a failure that needs no change at all.

That takes the trials for independent, which an outage or a load spike makes untrue. So the proof also alternates in
time: the set fails, a control passes, the set fails again, and so once more.
"""

from collections.abc import Sequence

from kbisect.bits import singles, within
from kbisect.search.evidence import Case, Need, Rate
from kbisect.search.model import PASS, Discovery, Doubt, Observation
from kbisect.search.order import Ranking

STEADY_HITS = 3
_FLAKY_HITS = 5
_ALTERNATIONS = 2
_MOST_DOUBT = 0.005
# A flaky hunt starts only because its first trial happened to fail, which flatters the rate. So its bar is higher.
_MOST_FLAKY_DOUBT = 0.0005
# No model of the trials deserves more belief than this.
MOST_CONFIDENCE = 0.999
# Tries at a set that gives neither the hunted outcome nor a calm run, before its member is left unproven.
_MOST_SPOILED_RUNS = 2
_MOST_SPOILED_IN_A_ROW = 8
_LEAST_RIVAL_ODDS = 4.0
# A hit without one member takes a second cause to explain, whereas the rival explains it for free.
_SECOND_CAUSE_ODDS = 300.0


def most_doubt(rate: Rate) -> float:
    return _MOST_FLAKY_DOUBT if rate.flaky else _MOST_DOUBT


class UnprovableError(Exception):
    """A set has stopped giving the outcome, and does not pass either. No more trials would prove it."""

    def __init__(self, doubt: Doubt) -> None:
        self.doubt = doubt


def confirm(case: Case, changes: int, rate: Rate, controls: Sequence[int] = ()) -> list[int]:
    """Returns the trials that prove this set gives the outcome. `controls` are sets that should not, the best first."""

    def need(on: int, activity: str, chance: float, expected: int, clean: bool = False) -> Need:
        if doubt := change_in(case, changes):
            raise UnprovableError(doubt)
        wanted = case.need(on, "proof", f"Proving: {activity}", chance, expected, clean)
        wanted.request = wanted.request._replace(in_turn=lacking > 0 or not rate.flaky)
        return wanted

    hits, lacking = case.hits_at(changes), 0
    enough = _FLAKY_HITS if rate.flaky else 1 if case.trusting else STEADY_HITS
    missing, lacks_clean = enough - len(hits), not any(seen.clean for seen in hits)
    if not (case.trusting or (missing <= 0 and all(seen.in_turn is None for seen in hits))):
        alternations, since = _alternations(case, changes)
        lacking = _ALTERNATIONS - alternations
        failed = {seen.on & ~case.base for seen in since}
        if lacking > 0 and not any(map(case.is_calm, since)):
            control = next((each for each in controls if each not in failed), 0)
            # With no change on, it is only ever spoiled by something that no more trials will mend.
            if sum(seen.on == case.base for seen in since) < _MOST_SPOILED_RUNS + 1:
                raise need(control, "a control between its failures, to rule out an outage", 0.05, 2 * lacking + 1)
            lacking = 0
        missing = max(missing, lacking)
    if missing > 0:
        raise need(changes, "the set alone, again", rate.mean, missing + 1, missing == 1 and lacks_clean)
    if lacks_clean:
        raise need(changes, "the set in a clean process", rate.mean, 2, clean=True)
    return [seen.trial for seen in hits]


def change_in(case: Case, changes: int) -> Doubt | None:
    """Returns a doubt if a set has stopped ending as it did: with a hit, or else with a calm run."""
    runs = case.runs(changes)
    usual = case.hits_at(changes) or case.calm_at(changes)
    last = runs.index(usual[-1]) if usual else -1
    spoiled = [place for place, seen in enumerate(runs) if seen.outcome != case.target and not case.is_calm(seen)]
    since = [place for place in spoiled if place > last]
    # A set that has always failed in several ways is given that many more runs.
    if len(since) < _MOST_SPOILED_IN_A_ROW + len(spoiled) - len(since):
        return None
    return Doubt("changed", runs[since[-1]].trial, len(since), len(runs))


def _alternations(case: Case, changes: int) -> tuple[int, list[Observation]]:
    """Returns how often another set's calm run lay between two hits of this one, and their runs since the last hit."""
    count, since, has_begun = 0, list[Observation](), False
    for seen in case.evidence.all:
        if seen.on != changes | case.base:
            if seen.in_turn:
                since.append(seen)
        elif seen.outcome == case.target and (seen.in_turn or not has_begun):
            count += has_begun and any(map(case.is_calm, since))
            since, has_begun = [], True
    return count, since


def prove(case: Case, order: Ranking, changes: int, origin: int, rate: Rate) -> Discovery:
    """Proves a set, and returns it as a culprit. `origin` is the largest set that it was cut from."""
    members = singles(changes)
    unproven = 0
    for done, member in enumerate(members):
        if case.calm_at(changes ^ member):
            continue
        spoiled = case.runs(changes ^ member)
        if len(spoiled) < _MOST_SPOILED_RUNS + (len({seen.outcome for seen in spoiled}) > 1):
            raise case.need(changes ^ member, "proof", "Proving: one member off", 0.05, len(members) - done + 3)
        unproven |= member
    # The remaining changes have to be tried anyway, and so make a control that costs nothing.
    rest = origin ^ members[-1]
    free = [rest] if case.usual == PASS and origin != changes and not case.runs(rest) else []
    calm_sets = sorted((changes ^ each for each in members if not each & unproven), key=lambda on: len(case.runs(on)))
    hits = confirm(case, changes, rate, free + calm_sets[:1])

    calm = [seen for seen in case.misses if case.is_calm(seen)]
    lacking = [changes & ~seen.on for seen in calm]
    dispensable = {
        member for seen in case.hits if (member := changes & ~seen.on) and not order.siblings(member) & seen.on
    }
    doubts = {
        member: _rival_odds(order, member, len(members))
        * (_SECOND_CAUSE_ODDS if member in dispensable else 1)
        * rate.chance_of_misses(lacking.count(member))
        for member in members
        if not member & unproven
    }
    doubt = sum(doubts.values())
    if doubt > most_doubt(rate) and (rate.flaky or not case.trusting):
        weakest = max(doubts, key=doubts.__getitem__)
        if changes == weakest and not case.runs(origin ^ weakest):  # needed later anyway, and it lacks the member too
            raise case.need(origin ^ weakest, "rest", "Checking the remaining changes", 0.1, expected=3)
        # A set that is mostly spoiled by other failures would be asked for without end.
        if len(case.runs(changes ^ weakest)) <= 10 * len(case.calm_at(changes ^ weakest)):
            activity = "Proving: one member off, until the passes cannot be luck"
            raise case.need(changes ^ weakest, "proof", activity, 0.05, round(3 / rate.mean**2))

    one_off = [
        seen.trial for member in members for seen in case.calm_at(changes ^ member) or case.runs(changes ^ member)
    ]
    confidence = None if unproven else min(1 / (1 + doubt), MOST_CONFIDENCE)
    observed = rate.hits / rate.runs
    return Discovery(
        "culprit", case.target, changes, hits[-1], sorted(hits + one_off), observed, confidence, unproven=unproven
    )


def _rival_odds(order: Ranking, member: int, size: int) -> float:
    """Returns the prior odds of the set without this member, which was only one of many that could have been in it."""
    return max(_LEAST_RIVAL_ODDS, 1 / (order.share(member) * size))


def is_minimal(case: Case, changes: int) -> bool:
    on = changes | case.base
    return not any(seen.on != on and within(seen.on, on) for seen in case.hits)
