"""`--diagnose`: a trial of each kernel alone, at all its sites."""

from dataclasses import dataclass
from typing import Any

from kbisect.engine.parts import Analysis, Workload
from kbisect.engine.view import JobNeeded, JournalView
from kbisect.model.options import JUDGING, option
from kbisect.model.result import Result, correctness
from kbisect.model.trial import Status, Verdict
from kbisect.process.jobs import Job, RunTrial
from kbisect.search.model import Plan, Request


@dataclass(frozen=True)
class EachKernelAlone(Analysis):
    diagnose: bool = option(False, "Try each kernel alone as well.", panel=JUDGING)

    def amend(self, view: JournalView, job: Job[Any]) -> None:
        if self.diagnose and isinstance(job, RunTrial):
            job.measures = True

    def explain(self, view: JournalView, plan: Plan, result: Result) -> None:
        assert isinstance(view.source, Workload)
        for kernel in view.source.kernels(view) if self.diagnose else []:
            own = [each.id for each in view.changes(view.allowed) if (each.kernel or each.id) == kernel["name"]]
            if not (on := view.session.mask(own)):
                continue
            if (verdict := view.worst_at(on)) is None:
                if plan.request or plan.baseline_failure is not None:
                    continue
                raise JobNeeded(Request(on | view.problem.pinned, "diagnose"), None, f"Trying {kernel['name']} alone")
            if verdict.status == Status.PASS and kernel.get("sites") == 0:
                verdict = Verdict(Status.INVALID, "it matched nothing in the model")
            elif verdict.status == Status.PASS and len(verdict.idle) >= len(own):
                verdict = Verdict(Status.INVALID, "it never ran")
            kind, rank, path = kernel["kernel_type"], kernel["rank"], kernel["path"]
            result.diagnosis.append({"kernel_type": kind, "rank": rank, "path": path, **correctness(verdict)})
