"""From one set that shows an outcome to a proved discovery."""

from collections.abc import Callable

from kbisect.bits import singles, within
from kbisect.search import cumulative
from kbisect.search.evidence import Case, Rate
from kbisect.search.model import PASS, Discovery, Doubt
from kbisect.search.narrow import PROOF_TRIALS, narrow
from kbisect.search.order import Ranking
from kbisect.search.proof import UnprovableError, prove

_MOST_EARLY_REPEATS = 5
# If only half of a kernel's sites were wrong, this many would all fail in under 1% of hunts.
_SITES_TO_SAMPLE = 7
_PASSES_TO_BELIEVE_A_MASK = 3


def isolate(case: Case, order: Ranking, failing: int, is_open: Callable[[int], bool]) -> Discovery | Doubt:
    """Narrows and proves a failing set. `is_open` tells the sets whose outcome no earlier discovery explains."""
    try:
        return _isolate(case, order, failing, is_open)
    except UnprovableError as error:
        return error.doubt


def _isolate(case: Case, order: Ranking, failing: int, is_open: Callable[[int], bool]) -> Discovery | Doubt:
    rate = case.rate(failing)
    first = case.hits_at(failing)[0]
    if not failing:
        return Doubt("background", first.trial, len(case.hits_at(0)), len(case.runs(0)))
    if rate.is_too_rare:
        return Doubt("too_rare", first.trial, rate.hits, rate.runs)

    held, next_cut = narrow(case, order, failing, rate)
    larger = [seen.on & ~case.base for seen in case.hits if within(failing, seen.on) and is_open(seen.on)]
    origin = max(larger, key=int.bit_count)
    is_failure = case.target != PASS and first.judged

    def adds_up(proved: bool) -> bool:
        return is_failure and cumulative.is_cumulative(case, failing, held, origin, rate, proved)

    if next_cut:
        _watch_the_rate(case, failing, held, rate)
    if held.bit_count() >= cumulative.MANY and adds_up(proved=False):
        return cumulative.describe(case, failing, origin, rate)
    if next_cut:
        raise next_cut
    discovery = prove(case, order, failing, origin, rate)
    if adds_up(proved=True):
        return cumulative.describe(case, failing, origin, rate)
    if case.target == PASS:
        discovery.kind = "cure"
        return discovery
    discovery.kind = "culprit" if first.judged else "unjudged"
    _widen(case, order, discovery, origin, rate)
    if is_failure and rate.suspicious and case.usual == PASS:
        _find_mask(case, order, discovery)
    return discovery


def _watch_the_rate(case: Case, failing: int, held: int, rate: Rate) -> None:
    """Asks for more repeats of the set for each held change, since a flaky failure seems to need ever more changes."""
    count = held.bit_count()
    if rate.flaky:
        short = rate.hits < 3 + 2 * count
    else:
        repeats = rate.hits - len({seen.on for seen in case.hits if within(failing, seen.on)})
        short = not case.trusting and repeats < min(2 * (count - 1), _MOST_EARLY_REPEATS)
    # Runs that could not be judged teach nothing, and must not be asked for without end.
    if short and sum(not seen.judged for seen in case.runs(failing)) <= 2 + rate.runs:
        activity = "Measuring how often it fails" if rate.flaky else "Checking that the failure is steady"
        expected = round((failing.bit_count().bit_length() + PROOF_TRIALS) / rate.mean**2)
        raise case.need(failing, "repeat", activity, min(rate.mean, 0.95), expected)


def _widen(case: Case, order: Ranking, discovery: Discovery, origin: int, rate: Rate) -> None:
    """Marks each member whose kernel fails just as well at its other sites."""
    for member in singles(discovery.changes):
        others = order.siblings(member) & origin & ~discovery.changes
        idle = next((seen.idle for seen in case.hits_at(origin)), 0)
        sites = singles(others & ~idle)
        if not sites or not case.shows(origin ^ member, rate, "Checking the remaining changes", 0.3, purpose="rest"):
            continue
        count = min(len(sites), _SITES_TO_SAMPLE)
        # From the far end: the witness was the first site to fail, and its neighbours are the likeliest to share that.
        sample = [sites[len(sites) - 1 - step * len(sites) // count] for step in range(count)]
        swaps = [discovery.changes ^ member | site for site in sample]
        if all(case.shows(swap, rate, "Trying the same kernel at other sites", 0.7) for swap in swaps):
            discovery.wide[member] = others | member
            discovery.proof = sorted(discovery.proof + [case.hits_at(swap)[0].trial for swap in swaps])


def _find_mask(case: Case, order: Ranking, discovery: Discovery) -> None:
    """Searches a larger set that passes again and again for the changes that hide the failure."""
    hiding = Case(case.evidence, PASS, case.base | discovery.changes, case.target, case.trusting)
    passing = min((seen.on & ~hiding.base for seen in hiding.hits), key=int.bit_count)
    if not case.trusting and len(hiding.hits) < _PASSES_TO_BELIEVE_A_MASK:
        raise hiding.need(passing, "repeat", "A larger set passed: luck, or a change that hides it?", 0.7, 8)
    mask = isolate(hiding, order, passing, lambda _: True)
    if isinstance(mask, Discovery):
        discovery.hidden_by = mask.changes
        discovery.proof = sorted({*discovery.proof, *mask.proof})
