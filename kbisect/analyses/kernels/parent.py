"""The checks of kernels with no original: one run in which each is judged on its real calls, and one that proves it."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from kbisect.engine.parts import Analysis
from kbisect.engine.view import JobNeeded, JournalView
from kbisect.errors import name_some
from kbisect.model.changes import kernel_name
from kbisect.model.result import Finding, FindingKind, Result
from kbisect.model.trial import SiteRow, Status, Trial, Verdict
from kbisect.process.jobs import Job, JobState, Worker
from kbisect.search.model import Discovery, Plan, Request
from kbisect.workloads.script.discovery import CHECKS, CommandTraits, TakeCensus


@dataclass(kw_only=True)
class CheckKernels(TakeCensus):
    only: list[str] = field(default_factory=list)

    is_trial = True

    def judge(self, worker: Worker, step: Callable[[], int]) -> Any:
        from kbisect.analyses.kernels.child import KernelJudge

        return KernelJudge(worker, step, self.only)

    def trials(self, state: JobState[Verdict]) -> list[tuple[list[str], JobState[Verdict]]]:
        """Records a row for each site. A run that dies is no failure, since a check may have been too much for it."""
        if verdict := state.verdict:
            reports = [each.verdict for each in state.progress.values()]
            rows = [row for each in reports for row in each.sites]
            outcome = Verdict(Status.PASS, f"no kernel fails a check, of {len(rows)} judged")
            if verdict.status != Status.PASS:
                outcome = Verdict(Status.INVALID, f"the run of the checks fails: {verdict.detail}")
            elif bad := _bad(rows):
                outcome = Verdict(
                    Status(bad[0]["status"]), f"{bad[0]['change']}: {bad[0]['detail']}", bad[0]["signature"]
                )
            quantised = next((each.quantised for each in reports if each.quantised), None)
            state.verdict = replace(
                outcome, sites=rows, quantised=quantised, kernels=verdict.kernels, judged=verdict.judged
            )
        return super().trials(state)


@dataclass(frozen=True)
class KernelChecker(Analysis):
    shadow: bool = True  # the shadow run's option, which turns this off too

    def explain(self, view: JournalView, plan: Plan, result: Result) -> None:
        if plan.request or (trial := self._checked(view, plan)) is None:
            return
        result.quantised = trial.verdict.quantised
        if bad := _wrong(view, trial):
            result.findings += _confirmed(view, trial, bad)

    def prepare_coverage(self, view: JournalView, plan: Plan) -> None:
        self._checked(view, plan)

    def objection(self, view: JournalView, plan: Plan, discovery: Discovery) -> str:
        """Keeps a change from being blamed for differing from a reference in which an op of torch's is wrong."""
        if plan.request or discovery.kind == "cure" or not view.verdict_of(discovery.witness).status.is_wrong:
            return ""
        trial, changes = self._checked(view, plan), view.session.ids(discovery.changes)
        ops = [row["change"] for row in (_wrong(view, trial) if trial else []) if "backend" in row]
        own_rows = (row for trials in view.session.history.side_trials.values() for row in trials[-1].verdict.sites)
        if not ops or any(row["change"] in changes for row in _bad(list(own_rows))):
            return ""
        return f"With {name_some(changes)} the results differ, but float64 shows that {ops[0]} is wrong without."

    def recheck_job(self, view: JournalView, finding: Finding) -> Job[Any] | None:
        return CheckKernels() if finding.check else None

    def _checked(self, view: JournalView, plan: Plan) -> Trial | None:
        """Returns the run of the checks, or None if this hunt has none. It raises `JobNeeded` while that is due."""
        options, traits = view.session.state.options, view.traits
        if not (self.shadow and view.source.is_checked and isinstance(traits, CommandTraits) and traits.has_reference):
            return None
        if options.manual or options.only or options.fuzz is not None or "*" in options.trust:
            return None
        failure = plan.baseline_failure
        if failure is not None and not (view.verdict_of(failure).status.is_wrong or traits.compiles):
            return None
        need = JobNeeded(Request(0, CHECKS, variant=CHECKS), CheckKernels(), "Checking each kernel on its real calls")
        return view.require(need)


def _bad(rows: list[SiteRow]) -> list[SiteRow]:
    return [row for row in rows if Status(row["status"]).is_wrong]


def _wrong(view: JournalView, trial: Trial) -> list[SiteRow]:
    return [row for row in _bad(trial.verdict.sites) if not view.session.state.options.trusts(row["change"])]


def _confirmed(view: JournalView, first: Trial, bad: list[SiteRow]) -> list[Finding]:
    """Returns findings for the sites that fail again in a clean process. One that fails at all its sites has one."""
    request = Request(0, CHECKS, clean=True, variant=f"{CHECKS}=those that failed, again")
    job = CheckKernels(only=[row["change"] for row in _bad(first.verdict.sites)])
    again = view.require(JobNeeded(request, job, "Proving: the kernels that fail a check"))
    failed = {row["change"] for row in _bad(again.verdict.sites)}
    by_name: dict[str, list[SiteRow]] = {}
    for row in (row for row in bad if row["change"] in failed):
        by_name.setdefault(kernel_name(row["change"]), []).append(row)
    findings = []
    for name, rows in by_name.items():
        sites = sum(row["change"].startswith(f"{name}@") for row in first.verdict.sites)
        is_wide = len(rows) == sites > 1
        findings += [
            _finding(view, row, [first, again], [name] if is_wide else []) for row in rows[: 1 if is_wide else None]
        ]
    return findings


def _finding(view: JournalView, row: SiteRow, proof: list[Trial], kernel_wide: list[str]) -> Finding:
    place, cures = row.get("defined_at"), row.get("cures", [])
    return Finding(
        FindingKind.CULPRIT,
        [row["change"]],
        Status(row["status"]),
        row["detail"],
        failure_rate=1.0,
        confidence=None,
        proof=[each.number for each in proof],
        signature=row["signature"],
        witness=proof[-1].number,
        kernel_wide=kernel_wide,
        lines=[f"with {cures[0]}:", "    ...  # the call of this op"] if cures else [],
        configs=row.get("configs", []),
        check=row["check"],
        ranks=row.get("ranks", []),
        backend=row.get("backend") or None,
        defined_at=view.place_in_words(place) if place else None,
        is_in_backward=bool(place) and row["status"] == Status.WRONG_GRADIENT,
    )
