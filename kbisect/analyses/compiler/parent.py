"""`--locate`: which failure to follow into the compiler, and what that says of the cures; and the graph caches."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from kbisect.analyses.compiler.descent import Failure
from kbisect.analyses.compiler.localisation import Localisation
from kbisect.engine.parts import Analysis, ReproContext, Workload
from kbisect.engine.view import JobNeeded, JournalView
from kbisect.errors import UsageError
from kbisect.instrument.steering.caches import CACHES
from kbisect.instrument.steering.decisions import Steering
from kbisect.model.changes import STATIC_SHAPES, STATIC_SHAPES_LINES
from kbisect.model.options import option
from kbisect.model.result import FindingKind, Result
from kbisect.model.trial import Status, Trial
from kbisect.process.jobs import Job, RunTrial
from kbisect.repro.script import Script
from kbisect.search.model import Plan, Request

_BACKENDS = {"dynamo": "eager", "aot": "aot_eager", "inductor": "inductor"}  # the least backend that runs each stage
_FOLDER = "graph-caches"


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
        if (localisation := self._localisation(view, plan)) is None:
            if self.locate and not plan.request and (plan.baseline_failure or result.findings):
                result.notes.append("There is nothing to locate: no failing trial used torch.compile.")
            return
        result.location = localisation.location
        localisation.go()
        if view.session.state.options.cure and plan.baseline_failure and localisation.failure.on == view.problem.pinned:
            result.stage = _BACKENDS.get(localisation.location["stage"] or "")
            result.submodule = _smallest_submodule(view, localisation.failure.witness)
        if (named := localisation.named) is None:
            return
        for cure in (finding for finding in result.findings if finding.kind == FindingKind.CURE):
            on = view.session.mask(cure.changes) | view.problem.pinned
            made = localisation.listing("every decision with the cure", on).verdict.decisions
            is_made = any((each.kind, each.name) == (named.kind, named.name) for each in made)
            # A flag that the workaround sets too is the fault's own switch.
            cure.only_covers = is_made and not set(cure.lines) <= set(localisation.location["workaround"])

    def repro_scripts(self, context: ReproContext) -> Iterator[Script]:
        localisation = self._localisation(context.view, context.plan)
        if localisation is None or localisation.failure.on != context.failing:
            return
        with suppress(JobNeeded):
            localisation.go()
        if localisation.reduction:
            yield from localisation.reduction.scripts(context)

    def _localisation(self, view: JournalView, plan: Plan) -> Localisation | None:
        options = view.session.state.options
        if plan.request or not (self.locate or options.cure) or options.manual:
            return None
        failure = _failure(view, plan) or failure_with_caches(view, plan)
        return Localisation(failure, self.shrink) if failure else None


def _failure(view: JournalView, plan: Plan) -> Failure | None:
    """Returns the failure to locate: the baseline's, or else the first culprit's that compiles."""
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


def _smallest_submodule(view: JournalView, baseline: Trial) -> str | None:
    """Returns the smallest module that fails when it alone is compiled. Those trials are no evidence for the search."""

    def fails_compiling(parts: list[str]) -> bool:
        request = Request(baseline.on, "parts", variant=f"parts={' '.join(parts)}")
        need = JobNeeded(request, RunTrial(parts=parts), "Looking for the smallest submodule that fails")
        if (trial := view.require(need)).set_aside:
            raise need  # one that was killed shows nothing
        return trial.verdict.signature == baseline.verdict.signature

    children, module = view.traits.children if baseline.verdict.compile.get("compiles") else {}, ""
    while (parts := children.get(module)) and fails_compiling(parts):
        while len(parts) > 1:
            half = parts[: len(parts) // 2]
            parts = half if fails_compiling(half) else parts[len(half) :]
        if not fails_compiling(parts):
            break
        module = parts[0]
    return module if children else None


class GraphCaches(Analysis):
    """The last check of a hunt that passes: a cold and a warm run with the graph caches on, as trials have them off."""

    def explain(self, view: JournalView, plan: Plan, result: Result) -> None:
        if failure := failure_with_caches(view, plan):
            verdict, state = failure.witness.verdict, "warm" if failure.first else "cold"
            result.reason = (
                f"It passes with the compiler's graph caches off, but not with them on and {state} "
                f"({verdict.status.words}, trial {failure.witness.number}): {verdict.detail}. {result.reason}"
            ).strip()


def failure_with_caches(view: JournalView, plan: Plan) -> Failure | None:
    options, on = view.session.state.options, view.allowed | view.problem.pinned
    on &= ~view.problem.remedies | view.problem.pinned
    is_clean = not (plan.request or plan.discoveries or plan.doubts or plan.baseline_failure)
    is_searched = view.source.is_steerable and not (options.only or options.manual or options.fuzz is not None)
    verdict = view.worst_at(on) if is_clean and is_searched else None
    caches = [name for name, cache in CACHES.items() if os.environ.get(cache.variable) != "0"]
    if not (verdict and verdict.compile.get("is_cacheable") and caches):
        return None

    def need(state: str, job: RunTrial, first: JobNeeded | None = None) -> JobNeeded:
        job.steering = Steering(caches=caches, cache_folder=_FOLDER)
        request = Request(on, "caches", variant=f"caches={state}")
        return JobNeeded(request, job, f"Trying with the graph caches on, and {state}", first)

    cold = need("cold", RunTrial(leaves=_FOLDER))
    if (trial := view.require(cold)).verdict.status.failed:
        return Failure(view, trial, on, steering=Steering(caches=caches))
    if (trial := view.require(need("warm", RunTrial(needs=_FOLDER), cold))).verdict.status.failed:
        return Failure(view, trial, on, steering=Steering(caches=caches, cache_folder=_FOLDER), first=cold)
    return None
