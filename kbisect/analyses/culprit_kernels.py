"""Going on from a difference between two commands to the kernels that it turns on, and to their sites."""

from dataclasses import dataclass
from typing import Any

from kbisect.analyses.kernels.parent import CheckKernels
from kbisect.analyses.shadow.parent import JudgeSites, is_bad
from kbisect.engine.parts import Analysis
from kbisect.engine.view import JobNeeded, JournalView
from kbisect.model.result import FindingKind, Result
from kbisect.model.trial import SiteRow
from kbisect.process.jobs import Job
from kbisect.search.model import Plan, Request
from kbisect.workloads.script.discovery import CHECKS, CommandTraits

_ACTIVITY = "Judging the kernels that the culprit turns on"


@dataclass(frozen=True)
class KernelsOfACulprit(Analysis):
    shadow: bool = True  # the shadow run's option, which turns this off too

    is_optional = True

    def explain(self, view: JournalView, plan: Plan, result: Result) -> None:
        options = view.session.state.options
        if not (self.shadow and view.source.has_two_sources) or plan.request or options.only or options.manual:
            return
        for finding in result.findings:
            if finding.kind == FindingKind.CULPRIT and finding.status.is_wrong and view.traits.has_reference:
                wrong = _wrong_sites(view, view.session.mask(finding.changes) | view.problem.pinned)
                usual = {row["change"] for row in _wrong_sites(view, view.problem.pinned)} if wrong else set()
                finding.sites = [row for row in wrong if row["change"] not in usual]
                result.sites += finding.sites


def _wrong_sites(view: JournalView, on: int) -> list[SiteRow]:
    """Returns the sites that are wrong on their own calls with these changes on, with or without an original."""
    jobs: dict[str, Job[Any]] = {CHECKS: CheckKernels()}
    if view.traits_as(CommandTraits).kept:
        jobs["sites"] = JudgeSites(has_backward=view.has_backward)
    trials = [view.require(JobNeeded(Request(on, CHECKS, variant=name), job, _ACTIVITY)) for name, job in jobs.items()]
    return [row for trial in trials for row in trial.verdict.sites if is_bad(row)]
