"""Working out what the trials so far cover, and why that may be too little for a pass."""

from collections.abc import Iterable

from kbisect.engine.parts import Workload
from kbisect.engine.view import JournalView
from kbisect.errors import name_some, resume_command
from kbisect.model.coverage import Coverage, unjudged
from kbisect.model.trial import Status, Verdict


def counted(view: JournalView, verdicts: Iterable[Verdict]) -> Coverage:
    """Returns the coverage of these trials, with no kernel yet."""
    judged = [each for each in verdicts if each.status != Status.INVALID]
    passed = [each for each in judged if each.status == Status.PASS]
    compared = [each.judged for each in passed or judged if each.compared]
    is_manual = view.session.state.options.manual
    return Coverage(
        compared=bool(compared) and not is_manual,
        judged_by="your own verdicts" if is_manual else "",
        forward=min((each.get("calls", 0) for each in compared), default=0),
        backward=min((each.get("backwards", 0) for each in compared), default=0),
        update=min((each.get("updates", 0) for each in compared), default=0),
        kernels=[],
        never_ran=[],
        not_finite=next((each.not_finite for each in passed if each.not_finite), None),
    )


def _why_kernels_are_unjudged(view: JournalView, coverage: Coverage) -> str:
    """Returns a sentence on the kernels that were held against nothing, or "" if there are none."""
    if not (kernels := unjudged(coverage)):
        return ""
    names = list(dict.fromkeys(each["id"].partition("@")[0] for each in kernels))
    trust = resume_command(view.session.name, *(f"--trust={name}" for name in names[:8]))
    return (
        f"{name_some([each['id'] for each in kernels], 4)} ran, and could not be judged. To judge one, put it in the "
        f"place of plain code by a monkeypatch or in a hunt file. {trust} lets them go unjudged."
    )


def why_not_finite(coverage: Coverage) -> str:
    return (
        f"With no change on it is not finite either, so nothing after that is judged ({coverage['not_finite']}). "
        "`kbisect diff` names the op that makes it."
    )


def cover(view: JournalView, workload: Workload, coverage: Coverage) -> str:
    """Has the workload complete the coverage. Returns why that is too little for a pass, or "" if it is enough."""
    reason = workload.cover(view, coverage)
    for kernel in coverage["kernels"]:
        if kernel["against"] is None and view.session.state.options.trusts(kernel["id"]):
            kernel["trusted"] = True
    return f"{reason} {_why_kernels_are_unjudged(view, coverage)}".strip()
