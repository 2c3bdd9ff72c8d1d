"""Workers for the parts that write a finding's repro. Nothing is written to the session."""

from typing import TypeVar

from kbisect.engine import timeouts
from kbisect.engine.view import JournalView
from kbisect.model.changes import settings_as_lines
from kbisect.model.result import Finding
from kbisect.model.scripts import Framing
from kbisect.model.trial import Status
from kbisect.process.jobs import ComputeReference, Job, JobState
from kbisect.process.local import LocalRunner
from kbisect.process.task import Task
from kbisect.search.model import Plan

R = TypeVar("R")


class ReproContext:
    def __init__(self, view: JournalView, plan: Plan, finding: Finding, runner: LocalRunner) -> None:
        self.view, self.plan, self.finding, self.runner = view, plan, finding, runner
        self.witness = view.session.history.trials[finding.witness or 0]
        self.changes = view.session.mask(finding.changes)
        self.failing = view.problem.pinned | (0 if finding.kind == "cure" else self.changes)
        self._limit = timeouts.trial_limit(self.witness.timeout)

    def run(self, job: Job[R], on: int) -> JobState[R]:
        limit = self._limit if job.is_trial else timeouts.preparation_limit(None)
        if job.reads_reference and self.view.traits.has_reference and not self.runner.has(job.reference):
            self.run(ComputeReference(subject=job.subject, sizes=job.sizes), 0)
        job = self.view.with_changes(job, on)
        return job.trials(self.runner.run(Task(job, limit)))[0][1]

    def path_of(self, name: str) -> str:
        """Of a file that a job has left."""
        return str(self.runner.scratch / name)

    def framing(self, on: int) -> Framing:
        lines = settings_as_lines(self.view.changes(on))
        variables = [line for line in lines if line == "import os" or line.startswith("os.environ")]
        hang = ["import faulthandler", f"faulthandler.dump_traceback_later({self._limit.seconds:.0f} + 1, exit=True)"]
        flags = [line for line in lines if line not in variables]
        return Framing(variables, flags, hang if self.finding.status == Status.TIMEOUT else [])
