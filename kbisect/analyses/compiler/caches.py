"""Trials run with the graph caches off. So before a hunt is called clean, it runs with them on: cold, then warm."""

import os

from kbisect.analyses.compiler.failure import Failure
from kbisect.engine.parts import Analysis
from kbisect.engine.view import JobNeeded, JournalView
from kbisect.instrument.steering.caches import CACHES
from kbisect.instrument.steering.decisions import Steering
from kbisect.model.result import Result
from kbisect.process.jobs import RunTrial
from kbisect.search.model import Plan, Request

_FOLDER = "graph-caches"


class GraphCaches(Analysis):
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
