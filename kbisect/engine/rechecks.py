"""What has become of each finding, against today's sources."""

import math
from dataclasses import dataclass, replace
from typing import Any

from kbisect import wire
from kbisect.engine.coverage import counted, cover, why_not_finite
from kbisect.engine.planning import SessionPlanner
from kbisect.engine.view import JobNeeded
from kbisect.errors import resume_command
from kbisect.model.result import Finding, Outcome, Result
from kbisect.model.trial import Status, Trial
from kbisect.process.jobs import Job
from kbisect.search.model import Request
from kbisect.session.history import RECHECK

# A flaky finding is fixed once it would have shown with this chance, at somewhat under the rate that was seen.
_POWER, _LOWER_RATE = 0.99, 0.7
_TRIES_WHEN_INVALID = 2


def runs_to_settle(finding: Finding) -> int:
    rate = finding.failure_rate or 1.0
    return 1 if rate == 1 else math.ceil(math.log(1 - _POWER) / math.log(1 - _LOWER_RATE * rate))


@dataclass
class Recheck:
    planner: SessionPlanner
    result: Result

    def __post_init__(self) -> None:
        self.view, self.history = self.planner.view, self.planner.session.history
        self._needs: list[JobNeeded] = []

    @property
    def is_last_word(self) -> bool:
        """A recheck was asked for, and the search has not gone on since it ended."""
        if (after := self.history.recheck_after) is None:
            return False
        own = [trial.number for trial in self.history.side_trials.get(RECHECK, []) if trial.number > after]
        later = (
            self.history.trials[number]
            for number in reversed(self.history.sequence)
            if number > max(own, default=after)
        )
        return not (own and any(trial.on for trial in later))

    def explain(self, has_search_ended: bool) -> JobNeeded | None:
        """Without being asked, it settles what was found before an edit, once the search has ended."""
        result, is_asked = self.result, self.is_last_word
        if not (self.history.earlier or is_asked):
            return None
        current = {(each.kind, *sorted(each.changes)): each for each in result.failures}
        known = {key: wire.convert(each, Finding) for key, each in self.history.earlier.items()}
        earlier = [each for key, each in known.items() if key not in current and self._is_due(each)]
        for finding in [*earlier, *current.values()] if is_asked else earlier:
            self._settle(finding, is_asked)
        if not is_asked:
            result.earlier_findings = earlier
            return next(iter(self._needs), None) if has_search_ended else None
        result.findings = [
            current.get(key, each) for key, each in (known | current).items() if key in current or each in earlier
        ]
        if result.divergence and not result.divergence["trials"]:  # it was of the sources as they were
            result.divergence = None
        self._conclude()
        return next(iter(self._needs), None)

    def _is_due(self, finding: Finding) -> bool:
        """And not one that a mark, a pin or more trials have withdrawn."""
        witness = self.history.trials.get(finding.witness or 0)
        return self.is_last_word or witness is None or not self.view.is_current(witness)

    def _settle(self, finding: Finding, is_asked: bool) -> None:
        view, session = self.view, self.planner.session
        own = 0 if finding.kind == "cure" else session.mask(finding.changes) & view.present
        on = self.planner.workload.as_of_today(view, own | view.problem.pinned)
        signature = finding.signature or session.history.trials[finding.witness or 0].verdict.signature
        finding.now = finding.rechecked = None
        job = next(filter(None, (each.recheck_job(view, finding) for each in self.planner.analyses)), None)
        if (runs := self._runs(on, runs_to_settle(finding), signature, is_asked, job)) is None:
            return
        verdicts = [view.verdict(trial) for trial in runs]
        failed = sorted((each for each in verdicts if each.status.failed), key=lambda each: each.signature != signature)
        passes = [each for each in verdicts if each.status == Status.PASS]
        idle = [change for change in finding.changes if passes and all(change in each.idle for each in passes)]
        if failed:
            finding.now, detail = "fails" if failed[0].signature == signature else "changed", failed[0].detail
        elif len(passes) < runs_to_settle(finding) or idle:
            detail = f"{idle[0]} never ran" if idle else verdicts[-1].detail
        elif (witness := session.history.trials.get(finding.witness or 0)) and self._is_unchanged(witness):
            detail = "it did not show again, although no source, package or option has changed"
        else:
            finding.now, detail = "fixed", ""
        gone = session.ids(session.mask(finding.changes) & ~view.present)
        finding.rechecked = {"trials": [trial.number for trial in runs], "detail": detail, "gone": gone}

    def _is_unchanged(self, witness: Trial) -> bool:
        """A commit's failure is rechecked in the work tree, which no fingerprint holds."""
        return self.view.is_current(witness) and not (witness.at or self.history.kept)

    def _runs(
        self, on: int, wanted: int, signature: str | None, is_asked: bool = True, job: Job[Any] | None = None
    ) -> list[Trial] | None:
        """Until it has failed so, or has had enough runs. None while it needs more."""
        view, history = self.view, self.history
        runs = [trial for trial in view.runs_of(RECHECK, on) if trial.instrumented == bool(job and job.is_instrumented)]
        if is_asked:
            runs = [trial for trial in runs if trial.number > (history.recheck_after or 0)]
        elif job is None:
            runs += [history.trials[seen.trial] for seen in view.observations if seen.on == on]
        judged = [verdict for verdict in map(view.verdict, runs) if verdict.status != Status.INVALID]
        has_failed = any(each.status.failed and signature in (None, each.signature) for each in judged)
        if has_failed or len(judged) >= wanted or len(runs) - len(judged) >= _TRIES_WHEN_INVALID + len(judged):
            return runs
        request = Request(on, RECHECK, clean=len(judged) == wanted - 1, variant=RECHECK)
        request, job = (Request(0, "baseline"), None) if history.baseline.needs_more_runs else (request, job)
        self._needs.append(JobNeeded(request, job, "Rechecking against today's sources"))
        return None

    def _conclude(self) -> None:
        view, result, workload = self.view, self.result, self.planner.workload
        all_on = baseline = None
        if view.session.state.options.fuzz is None:  # whose flags contradict each other
            wide = [runs_to_settle(each) for each in result.findings if each.kernel_wide and each.now == "fixed"]
            all_on = self._outcome(
                workload.as_of_today(view, view.allowed & ~view.problem.remedies), max(wide, default=1)
            )
        if any(each.now == "changed" for each in result.findings):  # perhaps nothing runs at all
            baseline = self._outcome(view.problem.pinned, 1)
        states = {each.now for each in result.findings} | {_now_of(all_on)}
        gap = self._gap(all_on["trial"]) if all_on and states == {"fixed"} and not self._needs else ""
        result.recheck = {"complete": not self._needs, "all_on": all_on, "baseline": baseline}
        result.reason = ""
        if self._needs:
            result.outcome, result.reason = Outcome.STOPPED, f"Go on with {resume_command(result.session)}."
        elif states == {"fixed"}:
            result.outcome, result.reason = Outcome.INCONCLUSIVE if gap else Outcome.NO_FAILURE, gap
        else:
            result.outcome = Outcome.FOUND if states & {"fails", "changed"} else Outcome.INCONCLUSIVE
            if baseline and baseline["status"] != Status.PASS:
                result.reason = f"It fails {view.traits.baseline} too: {baseline['detail']}"
            elif "fails" not in {each.now for each in result.findings}:
                result.reason = f"{resume_command(result.session)} searches today's sources."

    def _gap(self, all_on: int) -> str:
        """Returns why the trial with everything on is no pass. A crash is mended although nothing is compared."""
        self.result.coverage = coverage = counted(self.view, [self.view.verdict_of(all_on)])
        try:
            gap = cover(self.view, self.planner.workload, coverage)
        except JobNeeded as need:
            self._needs.append(need)
            return ""
        return why_not_finite(coverage) if coverage["not_finite"] else gap if coverage["compared"] else ""

    def _outcome(self, on: int, wanted: int) -> dict[str, Any] | None:
        if (runs := self._runs(on, wanted, None)) is None:
            return None
        trial = max(runs, key=lambda each: (each.verdict.status.failed, each.verdict.status == Status.PASS))
        return {"status": trial.verdict.status.value, "detail": trial.verdict.detail, "trial": trial.number}


def _now_of(outcome: dict[str, Any] | None) -> str | None:
    status = Status(outcome["status"]) if outcome else Status.PASS
    return "fails" if status.failed else "fixed" if status == Status.PASS else None


def as_recorded(findings: list[Finding]) -> list[dict[str, Any]]:
    return [wire.to_builtins(replace(each, now=None, rechecked=None)) for each in findings]
