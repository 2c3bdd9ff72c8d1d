"""With --cure: the first backend that fails, and the smallest submodule that fails when it alone is compiled.

These trials compile something else than the hunt does, so they are no evidence for the search.
"""

from kbisect.engine.parts import Analysis
from kbisect.engine.view import JobNeeded, JournalView
from kbisect.instrument.steering.decisions import Steering, Step
from kbisect.model.result import Result
from kbisect.process.jobs import RunTrial
from kbisect.search.model import Plan, Request

_EARLIER_STAGES = {"eager": Step.BACKEND, "aot_eager": Step.AOT_PASS}


class CompilerStage(Analysis):
    def explain(self, view: JournalView, plan: Plan, result: Result) -> None:
        if not view.session.state.options.cure or plan.baseline_failure is None:
            return
        baseline = view.session.history.trials[plan.baseline_failure]
        if not baseline.verdict.compile.get("compiles"):
            return

        def fails_alike(variant: str, job: RunTrial, activity: str) -> bool:
            need = JobNeeded(Request(baseline.on, variant.partition("=")[0], variant=variant), job, activity)
            if (trial := view.require(need)).set_aside:
                raise need  # one that was killed shows nothing
            return trial.verdict.signature == baseline.verdict.signature

        def fails_at(stage: str) -> bool:
            activity = "Looking for the stage of the compiler at which it fails"
            return fails_alike(
                f"stage={stage}", RunTrial(steering=Steering(last_step=int(_EARLIER_STAGES[stage]))), activity
            )

        def fails_compiling(parts: list[str]) -> bool:
            activity = "Looking for the smallest submodule that fails"
            return fails_alike(f"parts={' '.join(parts)}", RunTrial(parts=parts), activity)

        result.stage = next(filter(fails_at, _EARLIER_STAGES), "inductor")
        children, module = view.traits.children, ""
        while (parts := children.get(module)) and fails_compiling(parts):
            while len(parts) > 1:
                half = parts[: len(parts) // 2]
                parts = half if fails_compiling(half) else parts[len(half) :]
            if not fails_compiling(parts):
                break
            module = parts[0]
        result.submodule = module if children else None
