"""A run of CUDA kernels or mutants in one process, which is recorded as a trial for each that it reached."""

from dataclasses import dataclass, replace
from typing import Self

from kbisect.model.trial import Cause, Status, SuiteRow, Verdict
from kbisect.process.jobs import JobState, RunTrial, Worker

SURPRISE = "invalid: surprise"


@dataclass(kw_only=True)
class RunSuites(RunTrial):
    first_suite: int = 0
    are_mutants: bool = False

    def perform(self, worker: Worker) -> Verdict:
        from kbisect.workloads.cuda.child import LoadedKernels

        return worker.workload_as(LoadedKernels).trial(self, worker, self.first_suite)

    @property
    def is_retried(self) -> bool:
        return not self.are_mutants  # many of them hang

    @property
    def trial_count(self) -> int:
        return max(1, len(self.on))

    def cut_to(self, trials: int) -> Self:
        return replace(self, on=self.on[:trials])

    def trials(self, state: JobState[Verdict]) -> list[tuple[list[str], JobState[Verdict]]]:
        death = state.verdict if state.verdict and state.verdict.status.failed else None
        parts: list[tuple[list[str], JobState[Verdict]]] = []
        for order, progress in enumerate(state.progress.values()):
            verdict, suite = progress.verdict, progress.running
            if suite and not death:
                continue  # cancelled, or its worker was lost
            if suite and death:
                last = SuiteRow(suite=suite, status=death.status, detail=death.detail, kernelbench=True)
                detail = f"on the suite '{suite}': {death.detail}"
                verdict = replace(death, detail=detail, suites=[*verdict.suites, last])
            if order and is_fatal(verdict):  # an earlier mutant in this process may be to blame
                detail = f"{verdict.status.words} in a shared worker, so it runs again in a clean one"
                verdict = Verdict(Status.INVALID, detail, SURPRISE)
            seconds = progress.seconds or max(0, state.seconds - sum(own.seconds for _, own in parts))
            parts.append(([progress.key], JobState(verdict=verdict, phase="run", clean=not order, seconds=seconds)))
        if death and not parts:  # it died before any kernel ran, which says nothing about the kernels
            state.verdict = replace(death, status=Status.INVALID, signature="invalid: reference")
        return parts or [(self.on[:1], state)]


def is_fatal(verdict: Verdict) -> bool:
    return verdict.status in (Status.CRASH, Status.TIMEOUT, Status.OUT_OF_MEMORY) or verdict.cause == Cause.DEVICE_FAULT
