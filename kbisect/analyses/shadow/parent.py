"""The shadow run: one run in which each site is judged by itself. It says which sites to try first."""

import math
from dataclasses import dataclass, replace
from typing import Any

from kbisect.engine.parts import Analysis
from kbisect.engine.view import JobNeeded, JournalView
from kbisect.model.changes import kernel_name
from kbisect.model.options import JUDGING, option
from kbisect.model.result import Finding, FindingKind, Result
from kbisect.model.trial import SIDE_EFFECT, SiteRow, Status, Trial, Verdict
from kbisect.process.jobs import Interposed, Interposition, Job, JobState, Worker
from kbisect.search.model import PASS, Plan, Request

_SHADOW, _EARLY, _CONFIRM = "shadow", "shadow=up to the failure", "shadow=hidden"
_SUSPICIOUS_MARGIN = 0.5


class JudgeSites(Interposed):
    def interposition(self, worker: Worker) -> Interposition:
        from kbisect.analyses.shadow.child import Shadow

        return Shadow(worker, self.has_backward)

    def trials(self, state: JobState[Verdict]) -> list[tuple[list[str], JobState[Verdict]]]:
        """Records a row for each site, the worst first. If the run died, the replacement that was running is blamed."""
        if verdict := state.verdict:
            rows = []
            for progress in state.progress.values():
                (row,) = progress.verdict.sites
                if progress.running and verdict.status.failed:
                    row |= {"status": verdict.status.value, "detail": verdict.detail, "signature": verdict.signature}
                    row["margin"] = None
                rows.append(row)
            rows.sort(key=lambda row: (-_rank(row), -(row.get("margin") or (math.inf if is_bad(row) else 0.0))))
            state.verdict = replace(verdict, sites=rows)
        return super().trials(state)


@dataclass(frozen=True)
class ShadowRun(Analysis):
    shadow: bool = option(True, "Judge each site by itself in one run. Default: on.", panel=JUDGING)

    def suspects(self, view: JournalView) -> dict[str, float]:
        return weights(trial.verdict.sites) if (trial := _latest(view)) else {}

    def explain(self, view: JournalView, plan: Plan, result: Result) -> None:
        """The search needs only the calls up to the failure. The others are judged once it has ended."""
        if trial := _latest(view):
            self._report(view, plan, result, trial)
        elif plan.discoveries and not plan.request:
            return
        until = view.steps_to_fail if plan.request else None
        is_lacking = trial is None or (trial.until and not until)
        if is_lacking and (on := self._due(view)):
            request = Request(on, _SHADOW, variant=_EARLY if until else _SHADOW)
            job = JudgeSites(has_backward=view.has_backward, until=until)
            raise JobNeeded(request, job, "Comparing each site with the original, in one run")

    def _report(self, view: JournalView, plan: Plan, result: Result, trial: Trial) -> None:
        result.sites = list(map(_as_shown, trial.verdict.sites))
        bad = list(filter(is_bad, trial.verdict.sites))
        result.first_bad_call = min(bad, key=lambda row: row["call"], default=None)
        wrong = [row["change"] for row in bad if Status(row["status"]).is_wrong]
        result.hidden_sites = _hidden(view, plan, wrong) if wrong and not (plan.request or trial.until) else []
        if result.hidden_sites:
            result.findings += _confirmed(view, trial, result.hidden_sites)
        swept = {kernel_name(row["change"]): row["configs"] for row in bad if row.get("configs")}
        for finding in result.findings:
            kernels = dict.fromkeys(kernel_name(change) for change in finding.changes)
            # A wrong gradient reaches every rank, and the kernel's own calls show where it arises.
            own = {rank for row in bad if row["change"] in finding.changes for rank in row.get("ranks", [])}
            finding.ranks = sorted(own) or finding.ranks
            _point_at_the_code(view, finding, bad)
            finding.configs = [row for kernel in kernels for row in swept.get(kernel, [])]

    def recheck_job(self, view: JournalView, finding: Finding) -> Job[Any] | None:
        return JudgeSites(has_backward=view.has_backward) if finding.is_hidden else None

    def _due(self, view: JournalView) -> int:
        """Returns the swaps to judge: none until the baseline has passed and something has been tried against it."""
        options = view.session.state.options
        if not self.shadow or options.manual or options.only or options.fuzz is not None:
            return 0
        at_base = [seen.outcome == PASS for seen in view.observations if seen.on == view.problem.pinned]
        return view.allowed & view.swaps if any(at_base) and len(at_base) < len(view.observations) else 0


def _latest(view: JournalView) -> Trial | None:
    return view.side_trial(_SHADOW) or view.side_trial(_EARLY)


def _hidden(view: JournalView, plan: Plan, wrong: list[str]) -> list[str]:
    """Returns those of the wrong sites that ran in a passing trial, and are part of no finding."""
    passed = found = 0
    for seen in view.observations:
        passed |= seen.on & ~seen.idle if seen.outcome == PASS else 0
    for discovery in plan.discoveries:
        found |= discovery.changes | sum(discovery.wide.values())
    hidden = set(view.session.ids(passed & ~found))
    return [change for change in wrong if change in hidden]


def _confirmed(view: JournalView, first: Trial, hidden: list[str]) -> list[Finding]:
    """Returns findings for the hidden sites that are wrong again in a new run. Other inputs may not hide them."""
    request = Request(view.session.mask(hidden) | view.problem.pinned, "proof", clean=True, variant=_CONFIRM)
    job = JudgeSites(has_backward=view.has_backward)
    again = view.require(JobNeeded(request, job, "Proving: the sites that the output hides"))
    rows = {row["change"]: row for row in again.verdict.sites if is_bad(row) and row["change"] in hidden}
    sites: dict[str, list[str]] = {}
    for change in view.changes(view.allowed & view.swaps):
        sites.setdefault(change.kernel or change.id, []).append(change.id)
    findings = []
    for kernel, changes in sites.items():
        wrong = [rows[change] for change in changes if change in rows]
        is_wide = len(wrong) == len(changes) > 1
        findings += [
            Finding(
                FindingKind.CULPRIT,
                [row["change"]],
                Status(row["status"]),
                f"wrong on its own call, although the workload's result hides it: {row['detail']}",
                failure_rate=1.0,
                confidence=None,
                proof=[first.number, again.number],
                signature=row["signature"],
                witness=again.number,
                is_hidden=True,
                kernel_wide=[kernel] if is_wide else [],
            )
            for row in (wrong[:1] if is_wide else wrong)
        ]
    return findings


def _point_at_the_code(view: JournalView, finding: Finding, bad: list[SiteRow]) -> None:
    """Has a finding name the one of its kernels that is wrong by itself, or that kernel's backward pass."""
    if (row := next((each for each in bad if each["change"] in finding.changes), None)) is None:
        return
    changes = view.changes(view.session.mask([row["change"]]))
    backward, original = row.get("defined_at"), row.get("original_at")
    if place := backward or next((each.defined_at for each in changes), None):
        finding.defined_at, finding.is_in_backward = view.place_in_words(place), bool(backward)
    finding.original_at = view.place_in_words(original) if original else None
    finding.classes |= {each.id: each.module_class for each in changes if each.module_class}


def _as_shown(row: SiteRow) -> SiteRow:
    """Returns a row in which a mere side effect is a pass. Whether that does harm is for the trials to say."""
    return row | {"status": Status.PASS.value} if row.get("signature") == SIDE_EFFECT else row


def is_bad(row: SiteRow) -> bool:
    return _rank(row) == 2


def weights(rows: list[SiteRow]) -> dict[str, float]:
    """Returns each suspect's share of the suspicion."""
    suspects = [row for row in rows if _rank(row) or (row.get("margin") or 0) > _SUSPICIOUS_MARGIN]
    shares = {row["change"]: (1 if is_bad(row) else 0.1) / math.sqrt(place) for place, row in enumerate(suspects, 1)}
    total = max(sum(shares.values()), 0.4)
    return {change: share / total for change, share in shares.items()}


def _rank(row: SiteRow) -> int:
    return 0 if not Status(row["status"]).failed else 1 if row["signature"] == SIDE_EFFECT else 2
