"""`kbisect diff`: which runs it takes to find the first divergence."""

import json
from dataclasses import dataclass, field, replace

from kbisect.analyses.divergence.focus import Mode
from kbisect.analyses.divergence.jobs import TracedTrial, Tracing
from kbisect.analyses.divergence.summary import Look, agreeing_in, conclude
from kbisect.engine.parts import Analysis, Workload
from kbisect.engine.view import JobNeeded, JournalView
from kbisect.errors import UsageError
from kbisect.model.divergence import Divergence, FirstDivergence
from kbisect.model.options import option
from kbisect.model.result import Finding, Result
from kbisect.model.trial import Trial
from kbisect.search.model import PASS, Plan, Request
from kbisect.wire import Tagged

_GIVEN = "given"
_ACTIVITIES = {
    "free": "Comparing each module with the reference's",
    "own": "Finding each module's own error",
    "compiled": "Comparing the compiled run with the reference",
    "finite": "Tracing the first NaN or Inf",
}


@dataclass(frozen=True)
class FirstDivergenceFinder(Analysis):
    diff: bool = option(False, "After the search, show where the first finding first goes wrong.")
    diff_of: list[str] | None = option(None)  # these changes, and at once

    def check(self, workload: Workload) -> None:
        if self.diff and not workload.is_steerable:
            raise UsageError("A diff needs a hunt file or a command.")

    def explain(self, view: JournalView, plan: Plan, result: Result) -> None:
        if not self.diff or (plan.request and self.diff_of is None) or not view.session.state.traits:
            return
        on = usual_set(view, next(iter(result.failures), None))
        on = on if self.diff_of is None else view.session.mask(self.diff_of) & view.present
        diff = _Diff(
            view, on, is_known_to_fail=any(view.session.mask(each.changes) & ~on == 0 for each in result.findings)
        )
        try:
            diff.run()
        finally:
            result.first_divergence, result.divergence = diff.concluded()


def usual_set(view: JournalView, finding: Finding | None) -> int:
    """The least that shows a finding's failure. With no finding, everything."""
    if finding is None:
        return view.allowed & ~view.problem.remedies
    return view.problem.pinned | (0 if finding.kind == "cure" else view.session.mask(finding.changes))


@dataclass
class _Diff:
    view: JournalView
    on: int
    is_known_to_fail: bool
    looks: list[Look] = field(default_factory=list)
    best: Look | None = None
    finite: Trial | None = None
    control: Trial | None = None
    is_complete: bool = False

    def run(self) -> None:
        look = self._look(self._first_order())
        if (later := look.elsewhere) is not None:
            look = self._look(_round(*later))
        self.best = look
        self._deepen(look)
        # A fault can show in a module some steps before it shows in the model's results.
        clean = 0
        while (first := self.best.first) and first["step"] - 1 not in (-1, clean, *self.best.order.steps):
            earlier = self._look(_round(look.order.suite, min(first["step"] - 1, (clean + first["step"] + 2) // 2)))
            self._deepen(earlier, is_best=False)
            if earlier.first and earlier.first["step"] < first["step"]:
                self.best = earlier
            else:
                clean = max(earlier.order.steps)
        if (step := self.best.not_finite_at) is not None:
            self.finite = self._trial(replace(self.best.order, watched_step=step), "finite")
        has_passed = any(seen.outcome == PASS and not seen.on for seen in self.view.observations)
        if self.best.first and self.on and not has_passed:
            self.control = self._trial(self.best.order, "free", on=0)
        self.is_complete = True

    def concluded(self) -> tuple[FirstDivergence | None, Divergence]:
        return conclude(
            self.view.session.ids(self.on), self.looks, self.best, self.finite, self.control, self.is_complete
        )

    @property
    def _compiles(self) -> bool:
        trials = self.view.session.history.trials.values()
        return self.view.traits.compiles or any(
            each.verdict.compile.get("graphs") for each in trials if not each.instrumented
        )

    def _first_order(self) -> Tracing:
        """Where a diff of this set has begun, it stays; or else where a trial of it went wrong."""
        history = self.view.session.history
        for variant in history.side_trials:
            if variant.startswith("diff=free") and self.view.side_trial(variant, self.on):
                suite, steps, _ = json.loads(variant.partition(" #")[2])
                return Tracing(suite=suite, steps=steps)
        verdict = self.view.worst_at(self.on)
        mismatch = verdict.mismatch if verdict else {}
        return _round(mismatch.get("suite", _GIVEN), mismatch.get("step", int("suite" in mismatch or not mismatch)))

    def _look(self, order: Tracing) -> Look:
        look = Look(order, self._trial(order, "free"), self.is_known_to_fail, self._compiles)
        self.looks.append(look)
        return look

    def _deepen(self, look: Look, is_best: bool = True) -> None:
        if look.has_errors:
            look.own = self._trial(replace(look.order, agreeing=agreeing_in(look.free)), "own")
        if is_best and not look.first and look.is_compiled:
            look.compiled = self._trial(look.order, "compiled")

    def _trial(self, order: Tracing, mode: Mode, on: int | None = None) -> Trial:
        on = self.on if on is None else on
        about = json.dumps([order.suite, order.steps, order.watched_step])
        request = Request(on, "diff", variant=f"diff={mode} #{about}")
        session = self.view.session
        stem = f"trial-{max(session.history.trials, default=0) + 1}"
        order = replace(order, mode=mode, keep_in=str(session.folder.absolute()), keep_as=stem)
        job = TracedTrial(onlooker=Tagged(order), parts=None if mode == "compiled" else [], keeps_step=True)
        return self.view.require(JobNeeded(request, job, _ACTIVITIES[mode]))


def _round(suite: str, step: int) -> Tracing:
    """The step before it shows that it is the first. Most faults that the model's results hide are in step 0."""
    return Tracing(suite=suite, steps=sorted({0, max(0, step - 1), step}))
