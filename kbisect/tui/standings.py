"""Where each change stands in the hunt: suspect, cleared, culprit and so on."""

from kbisect.model.result import Outcome
from kbisect.tui.live import LiveHunt


def standings(live: LiveHunt, present: int) -> dict[str, int]:
    session, plan, result = live.session, live.plan, live.result
    if plan is None or result is None:
        return {}
    found = {"culprit": 0, "cure": 0}
    for discovery in plan.discoveries:
        if (kind := "culprit" if discovery.kind == "range" else discovery.kind) in found:
            found[kind] |= discovery.changes | sum(discovery.wide.values())
    doubtful = any(discovery.kind == "cumulative" for discovery in plan.discoveries)
    unsettled = doubtful or result.outcome in (Outcome.INCONCLUSIVE, Outcome.BASELINE_FAILS)
    is_ordered = any(trial.at for trial in list(session.history.trials.values())[:1])  # what follows the bad one is bad
    return found | {
        "pinned": session.mask(result.pinned),
        "excluded": session.mask(result.excluded),
        "suspect": plan.suspects,
        "never ran": plan.never_ran,
        "cleared": 0 if unsettled or is_ordered else present,
    }
