"""Each kernel alone, and the speed of all together: the rows of `--diagnose` and the verdict of `kbisect verify`."""

import os
from typing import Any

from kbisect.engine import origins, variants
from kbisect.engine.view import JournalView
from kbisect.model.trial import Status, Verdict
from kbisect.search.model import Request

Row = dict[str, Any]
_WRONG = (Status.WRONG_RESULT, Status.WRONG_GRADIENT, Status.SLOW)


def next_request(view: JournalView) -> tuple[Request, str] | None:
    """With what is being done, in words."""
    state = view.session.state
    for kernel, on in _kernels(view) if state.options.diagnose else []:
        if on and _verdict_at(view, on) is None:
            return Request(on | view.problem.pinned, "diagnose"), f"Trying {kernel['name']} alone"
    verdict = _verdict_at(view, view.allowed) if "kernels" in state.traits else None
    if verdict and verdict.status == Status.PASS and not view.side_trial(variants.SPEED, view.allowed):
        return Request(view.allowed, "speed", variant=variants.SPEED), "Timing the model with and without them"
    return None


def diagnosis(view: JournalView) -> list[Row]:
    rows = []
    for kernel, on in _kernels(view) if view.session.state.options.diagnose else []:
        if not on or (verdict := _verdict_at(view, on)) is None:
            continue
        if verdict.status == Status.PASS and kernel.get("sites") == 0:
            verdict = Verdict(Status.INVALID, "it matched nothing in the model")
        elif verdict.status == Status.PASS and len(verdict.idle) >= on.bit_count():
            verdict = Verdict(Status.INVALID, "it never ran")
        rows.append({key: kernel[key] for key in ("kernel_type", "rank", "path")} | _outcome(verdict))
    return rows


def verification(view: JournalView) -> Row | None:
    traits = view.session.state.traits
    if "kernels" not in traits:
        return None
    verdict = _verdict_at(view, view.allowed) if view.allowed else None
    timed = view.side_trial(variants.SPEED, view.allowed)
    times = timed.verdict.report if timed else {}
    return {
        **(_outcome(verdict) if verdict else _outcome(Verdict(Status.INVALID, "no kernel has been tried"))),
        "end_to_end_speedup": times.get("speedup"),
        **{name: times.get(name) for name in ("ref_time_ms", "new_time_ms")},
        "kernels": traits["kernels"],
        "unmatched": [kernel["name"] for kernel in traits["kernels"] if not kernel["sites"]],
        "missing": traits["missing"],
    }


def _outcome(verdict: Verdict) -> Row:
    return {
        "correctness": "PASS" if verdict.status == Status.PASS else "FAIL" if verdict.status in _WRONG else "ERROR",
        "max_abs_error": verdict.report.get("max_diff"),
        "mean_abs_error": verdict.report.get("mean_diff"),
        "reason": verdict.detail,
    }


def _kernels(view: JournalView) -> list[tuple[Row, int]]:
    """Each with its changes. In a hunt file, whatever has no sites counts as a kernel of its own."""
    session = view.session
    masks: dict[str, int] = {}
    paths: dict[str, str | None] = {}
    folder = os.path.dirname(origins.saved_path(session.state.source))
    for place, change in enumerate(session.state.changes):
        if view.allowed >> place & 1:
            name = change.kernel or change.id
            masks[name] = masks.get(name, 0) | 1 << place
            paths.setdefault(name, change.defined_at and os.path.normpath(os.path.join(folder, change.defined_at[0])))
    own = [{"name": name, "kernel_type": name, "rank": rank, "path": paths[name]} for rank, name in enumerate(masks, 1)]
    return [(kernel, masks.get(kernel["name"], 0)) for kernel in session.state.traits.get("kernels", own)]


def _verdict_at(view: JournalView, on: int) -> Verdict | None:
    """A failure, if the set ever showed one."""
    trials, on = view.session.history.trials, on | view.problem.pinned
    verdicts = [view.verdict(trials[seen.trial]) for seen in view.observations if seen.on == on]
    return max(verdicts, key=lambda verdict: (verdict.status.failed, verdict.status == Status.PASS), default=None)
