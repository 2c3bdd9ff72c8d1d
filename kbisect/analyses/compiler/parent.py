"""For a compile failure that needs no change: at which stage it starts, and in which submodule.

These trials compile something else than the hunt does, so they are no evidence for the search.
"""

from dataclasses import dataclass

from kbisect.engine.view import JournalView
from kbisect.model.trial import Trial
from kbisect.search.model import Plan, Request

_EARLIER_STAGES = ("eager", "aot_eager")


@dataclass
class Diagnosis:
    request: Request | None = None
    activity: str = ""
    stage: str | None = None
    submodule: str | None = None


class _UnknownError(Exception):
    pass


def diagnose(view: JournalView, plan: Plan) -> Diagnosis:
    session, diagnosis = view.session, Diagnosis()
    if not session.state.options.cure or plan.baseline_failure is None:
        return diagnosis
    baseline = session.history.trials[plan.baseline_failure]
    if not baseline.verdict.compile.get("compiles"):
        return diagnosis

    def outcome(variant: str, activity: str) -> Trial:
        if (trial := view.side_trial(variant)) is None or trial.set_aside:
            diagnosis.request, diagnosis.activity = (
                Request(baseline.on, variant.partition("=")[0], variant=variant),
                activity,
            )
            raise _UnknownError
        return trial

    def fails_compiling(parts: list[str]) -> bool:
        trial = outcome(f"parts={' '.join(parts)}", "Looking for the smallest submodule that fails")
        return trial.verdict.status == baseline.verdict.status

    try:
        activity = "Looking for the stage of the compiler at which it fails"
        stages = (stage for stage in _EARLIER_STAGES if outcome(f"stage={stage}", activity).verdict.status.failed)
        diagnosis.stage = next(stages, "inductor")
        children: dict[str, list[str]] = session.state.traits.get("children", {})
        module = ""
        while (parts := children.get(module)) and fails_compiling(parts):
            while len(parts) > 1:
                half = parts[: len(parts) // 2]
                parts = half if fails_compiling(half) else parts[len(half) :]
            if not fails_compiling(parts):
                break
            module = parts[0]
        diagnosis.submodule = module if children else None
    except _UnknownError:
        pass
    return diagnosis
