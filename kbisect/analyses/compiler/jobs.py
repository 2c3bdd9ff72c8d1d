"""The jobs that work on a captured graph. Neither is a trial, since the workload does not run."""

from dataclasses import dataclass, replace

from kbisect.analyses.compiler.form import GraphForm
from kbisect.model.trial import Status, Verdict
from kbisect.process.jobs import Job, JobState, Worker


@dataclass(kw_only=True)
class OutlineGraph(Job[Verdict]):
    is_trial, is_instrumented, compiles = False, True, True

    def perform(self, worker: Worker) -> Verdict:
        from kbisect.analyses.compiler import child

        return child.outline(worker)


@dataclass(kw_only=True)
class TryGraph(Job[Verdict]):
    form: GraphForm
    keeps_text: bool = False
    is_trial, is_instrumented, compiles = False, True, True

    def perform(self, worker: Worker) -> Verdict:
        from kbisect.analyses.compiler import child

        return child.try_form(worker, self.form, self.keeps_text)

    def trials(self, state: JobState[Verdict]) -> list[tuple[list[str], JobState[Verdict]]]:
        if verdict := state.verdict:
            reached = state.progress.get("graph")
            if reached is None:  # it failed in eager
                verdict = Verdict(Status.INVALID, verdict.detail)
            report = reached.verdict.graph if reached else {}
            state.verdict = replace(verdict, graph=report, traceback="", frames=[], compile={})
        return super().trials(state)
