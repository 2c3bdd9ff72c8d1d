"""The jobs that work on a single call. A step is no trial, since the workload does not run."""

from dataclasses import dataclass, replace

from kbisect.analyses.shadow.parent import JudgeSites
from kbisect.model.scripts import Framing, Script
from kbisect.model.trial import Status, Verdict
from kbisect.process.jobs import Interposition, Job, JobState, Worker
from kbisect.search.shrink import Variation


@dataclass(kw_only=True)
class CaptureCall(JudgeSites):
    status: Status

    def interposition(self, worker: Worker) -> Interposition:
        from kbisect.analyses.shrink import child

        return child.capture(worker, self.status, self.has_backward)


@dataclass(kw_only=True)
class Step(Job[Verdict]):
    variation: Variation

    is_trial, is_instrumented = False, True

    def perform(self, worker: Worker) -> Verdict:
        from kbisect.analyses.shrink import child

        return child.step(worker, self.variation)

    def trials(self, state: JobState[Verdict]) -> list[tuple[list[str], JobState[Verdict]]]:
        if verdict := state.verdict:
            call = state.progress.get("call")
            if not call or not (state.reply or state.phase == "run"):  # it failed outside the replacement
                verdict = Verdict(Status.INVALID, verdict.detail)
            report = call.verdict.report if call else {}
            state.verdict = replace(verdict, report=report, traceback="", frames=[], mismatch={})
        return super().trials(state)


@dataclass(kw_only=True)
class WriteCallScripts(Job[list[Script]]):
    variation: Variation
    signature: str
    framing: Framing

    is_trial = False

    def perform(self, worker: Worker) -> list[Script]:
        from kbisect.analyses.shrink import child

        return child.scripts(worker, self.variation, self.signature, self.framing)
