"""Where each change stands in the hunt: suspect, cleared, culprit and so on."""

from kbisect.model.result import Outcome
from kbisect.tui.live import LiveHunt


def standings(live: LiveHunt, present: int) -> dict[str, int]:
    session, plan, result = live.session, live.plan, live.result
    if plan is None or result is None:
        return {}
    found = {"culprit": 0, "cure": 0}
    for discovery in plan.discoveries:
        if discovery.kind in found:
            found[discovery.kind] |= discovery.changes | sum(discovery.wide.values())
    doubtful = any(discovery.kind == "cumulative" for discovery in plan.discoveries)
    unsettled = doubtful or result.outcome in (Outcome.INCONCLUSIVE, Outcome.BASELINE_FAILS)
    return found | {
        "pinned": session.mask(result.pinned),
        "excluded": session.mask(result.excluded),
        "suspect": plan.suspects,
        "never ran": plan.never_ran,
        "cleared": 0 if unsettled else present,
    }
