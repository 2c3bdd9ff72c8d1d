"""--locate: which failure to follow into the compiler, and what that says of the cures."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from kbisect.analyses.compiler.caches import failure_with_caches
from kbisect.analyses.compiler.failure import Failure
from kbisect.analyses.compiler.locating import Locating
from kbisect.engine.parts import Analysis, Workload
from kbisect.engine.repros import ReproContext
from kbisect.engine.view import JobNeeded, JournalView
from kbisect.errors import UsageError
from kbisect.model.changes import STATIC_SHAPES, STATIC_SHAPES_LINES
from kbisect.model.options import option
from kbisect.model.result import Result
from kbisect.model.scripts import Script
from kbisect.model.trial import Status
from kbisect.process.jobs import Job
from kbisect.search.model import Plan


@dataclass(frozen=True)
class Locator(Analysis):
    locate: bool = option(False, "Name the lowering, pattern or pass of torch.compile that is at fault.")
    shrink: int | None = None  # the shrinker's option

    def check(self, workload: Workload) -> None:
        if self.locate and not workload.is_steerable:
            raise UsageError("--locate is for a hunt file or a command, as in `kbisect run --locate hunt.py`.")

    def amend(self, view: JournalView, job: Job[Any]) -> None:
        if STATIC_SHAPES in job.on:
            job.steering = replace(job.steering, lines=[*job.steering.lines, *STATIC_SHAPES_LINES])

    def explain(self, view: JournalView, plan: Plan, result: Result) -> None:
        if (locating := self._locating(view, plan)) is None:
            if self.locate and not plan.request and (plan.baseline_failure or result.findings):
                result.notes.append("There is nothing to locate: no failing trial used torch.compile.")
            return
        result.location = locating.location
        locating.go()
        for cure in (finding for finding in result.findings if finding.kind == "cure" and locating.named):
            on = view.session.mask(cure.changes) | view.problem.pinned
            made = locating.listing("every decision with the cure", on).verdict.decisions
            assert locating.named is not None
            is_made = any((each.kind, each.name) == (locating.named.kind, locating.named.name) for each in made)
            # A flag that the workaround sets too is the fault's own switch.
            cure.only_covers = is_made and not set(cure.lines) <= set(locating.location["workaround"])

    def repro_scripts(self, context: ReproContext) -> Iterator[Script]:
        locating = self._locating(context.view, context.plan)
        if locating is None or locating.failure.on != context.failing:
            return
        with suppress(JobNeeded):
            locating.go()
        if locating.reduction:
            yield from locating.reduction.scripts(context)

    def _locating(self, view: JournalView, plan: Plan) -> Locating | None:
        options = view.session.state.options
        if plan.request or not (self.locate or options.cure) or options.manual:
            return None
        failure = _failure(view, plan) or failure_with_caches(view, plan)
        return Locating(failure, self.shrink) if failure else None


def _failure(view: JournalView, plan: Plan) -> Failure | None:
    """The baseline's, or else the first culprit's that compiles."""
    trials, pinned = view.session.history.trials, view.problem.pinned
    failures = [Failure(view, trials[plan.baseline_failure], pinned)] if plan.baseline_failure else []
    failures += [
        Failure(view, trials[found.witness], found.changes | pinned, found.rate or 1.0)
        for found in plan.discoveries
        if found.kind == "culprit"
    ]
    failures += [
        Failure(view, trials[doubt.trial], pinned, doubt.seen / doubt.runs)
        for doubt in plan.doubts
        if doubt.kind == "background"
    ]
    # One that died could not say whether it had compiled.
    died = (Status.CRASH, Status.TIMEOUT, Status.OUT_OF_MEMORY)
    verdicts = ((each, view.verdict(each.witness)) for each in failures)
    return next((each for each, verdict in verdicts if verdict.compile.get("compiles") or verdict.status in died), None)
