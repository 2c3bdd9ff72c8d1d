"""`--sanitize`: each finding again under compute-sanitizer, which knows the kernel and the line of a device fault."""

from dataclasses import dataclass

from kbisect.analyses.sanitize.child import sanitize
from kbisect.engine.parts import Analysis, Workload
from kbisect.engine.view import JobNeeded, JournalView
from kbisect.errors import UsageError
from kbisect.model.options import JUDGING, option
from kbisect.model.result import FindingKind, Result
from kbisect.model.trial import Status, Verdict
from kbisect.process.jobs import Job, Worker
from kbisect.search.model import Plan, Request

_NOT_RERUN = (Status.COMPILE_ERROR, Status.TIMEOUT, Status.SLOW)


class Sanitize(Job[Verdict]):
    is_instrumented = reads_reference = True
    slowdown = 30.0

    def perform(self, worker: Worker) -> Verdict:
        return sanitize(worker)


@dataclass(frozen=True)
class Sanitizer(Analysis):
    sanitize: bool = option(False, "Rerun each finding under compute-sanitizer.", panel=JUDGING)

    is_optional = True

    def check(self, workload: Workload) -> None:
        if self.sanitize and workload.starts_interpreter:
            raise UsageError("--sanitize needs a hunt file. For a command, put compute-sanitizer in front of it.")

    def explain(self, view: JournalView, plan: Plan, result: Result) -> None:
        for finding in result.findings if self.sanitize and not plan.request else []:
            if finding.kind == FindingKind.CULPRIT and finding.status not in _NOT_RERUN:
                on = view.session.mask(finding.changes) | view.problem.pinned
                activity = f"Running {finding.changes[-1]} under compute-sanitizer"
                run = view.require(JobNeeded(Request(on, "sanitize", variant="sanitize"), Sanitize(), activity))
                finding.sanitizer = {"detail": run.verdict.detail, "trial": run.number, **run.verdict.report}
