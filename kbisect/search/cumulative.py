"""Telling a culprit from many small effects that cross a threshold together.

Such effects make any large enough set look minimal. The sign is that its members are interchangeable: other changes
make up for whichever one is taken out.
"""

import math

from kbisect.bits import highest, lowest, members, singles, within
from kbisect.search.evidence import Case, Rate
from kbisect.search.model import Discovery
from kbisect.search.proof import confirm

# Interactions of more changes than this are so rare that the question is asked before the narrowing ends.
MANY = 6
# Without one of two equal effects, half the margin is left. Without one member of a real interaction, none is.
_GRADED = 0.4
_SWAPS = 3
_MOST_LUCK = 0.001
_CONTRIBUTORS = 3
_ACTIVITY = "Checking whether small effects add up"


def is_cumulative(case: Case, failing: int, held: int, origin: int, rate: Rate, proved: bool) -> bool:
    """Returns whether small effects add up. `failing` needs the members `held`, and was cut from the set `origin`."""
    if held.bit_count() < 2:
        return False
    graded = _graded_members(case, failing, held)
    if graded.bit_count() >= MANY:
        return True
    if origin == failing:
        return False

    def is_replaceable(member: int) -> bool:
        return case.shows(origin ^ member, rate, "Checking the remaining changes", 0.2, purpose="rest")

    if graded and (is_replaceable(highest(graded)) or is_replaceable(lowest(graded))):
        return True
    # Until a flaky set is proved, its members may only look needed, and then any of them can be swapped.
    if (rate.flaky and not proved) or not is_replaceable(highest(held)):
        return False
    swapped = singles(held)[-_SWAPS:]
    kept = failing & ~sum(swapped)
    filler = _most_that_stays_calm(case, kept, origin & ~failing, rate)
    if not all(case.shows(failing ^ member | filler, rate, _ACTIVITY) for member in swapped):
        return False
    if not case.trusting and rate.chance_of_misses(len(case.runs(kept | filler))) > _MOST_LUCK:
        raise case.need(kept | filler, "probe", _ACTIVITY, 0.05, expected=4)
    return True


def _graded_members(case: Case, failing: int, held: int) -> int:
    """Returns the members without which the margin falls only part of the way to the baseline's."""
    floor, peak = _margin(case, 0), _margin(case, failing)
    if floor is None or peak is None or not floor < peak < math.inf:
        return 0
    graded = 0
    for seen in case.misses:
        lacking = failing & ~seen.on
        if lacking.bit_count() == 1 and case.is_calm(seen) and (seen.margin or 0) - floor >= _GRADED * (peak - floor):
            graded |= lacking
    return graded & held


def _most_that_stays_calm(case: Case, kept: int, spare: int, rate: Rate) -> int:
    """Returns the longest prefix of `spare` that does not bring the failure back by itself, as a second cause would."""
    prefixes = [spare & ((1 << position) - 1) for position in members(spare)] + [spare]
    calm, failing = 0, len(prefixes)
    while failing - calm > 1:
        middle = (calm + failing) // 2
        if case.shows(kept | prefixes[middle], rate, _ACTIVITY):
            failing = middle
        else:
            calm = middle
    return prefixes[calm]


def describe(case: Case, failing: int, origin: int, rate: Rate) -> Discovery:
    contributors = _largest_contributors(case, origin) if _margin(case, origin) is not None else []
    changes = failing | sum(change for change, _ in contributors)
    if not case.shows(changes, rate, _ACTIVITY, 0.9):
        changes = failing
    hits = confirm(case, changes, rate)
    calm = [seen.trial for seen in case.misses if case.is_calm(seen) and within(seen.on & ~case.base, changes)]
    proof = sorted(hits + calm[:1] + calm[1:][-_SWAPS:])
    return Discovery(
        "cumulative", case.target, changes, hits[-1], proof, rate.hits / rate.runs, contributors=contributors
    )


def _largest_contributors(case: Case, origin: int) -> list[tuple[int, float]]:
    """Returns the changes with the largest margins, found by halving. A real culprit among them shows up here too."""
    floor = _margin(case, 0) or 0.0

    def effect(changes: int) -> float:
        if not case.runs(changes):
            expected = 2 * changes.bit_count().bit_length()
            raise case.need(changes, "probe", "Measuring the largest contributors", 0.3, expected)
        margin = _margin(case, changes)
        return 0.0 if margin is None else margin - floor

    found: list[tuple[int, float]] = []
    parts = [origin]
    while parts and len(found) < _CONTRIBUTORS:
        part = max(parts, key=lambda changes: effect(changes) / changes.bit_count())
        parts.remove(part)
        while part.bit_count() > 1:
            front = part & ((1 << members(part)[part.bit_count() // 2]) - 1)
            part, other = sorted((front, part ^ front), key=effect, reverse=True)
            parts.append(other)
        found.append((part, effect(part) + floor))
    return sorted((item for item in found if item[1] > floor), key=lambda item: -item[1])


def _margin(case: Case, changes: int) -> float | None:
    margins = [seen.margin for seen in case.runs(changes) if seen.margin is not None]
    return sum(margins) / len(margins) if margins else None
