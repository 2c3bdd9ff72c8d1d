"""The runs of a diff. Each is a trial with a tracer beside it."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from kbisect.analyses.divergence.focus import FOLDER, Focus
from kbisect.model.trial import Verdict
from kbisect.process.jobs import JobState, Onlooking, RunTrial, Worker


@dataclass(frozen=True, kw_only=True)
class Tracing(Focus, Onlooking):
    @property
    def reference(self) -> object:
        return [self.suite, self.steps]

    @property
    def calibrations(self) -> list[Self]:
        return [replace(self, mode="own"), replace(self, mode="free")]

    def make_folders(self) -> list[str]:
        if not (self.keep_in and Path(self.keep_in).is_dir()):  # as on a cluster's node
            return []
        (folder := Path(self.keep_in, FOLDER)).mkdir(exist_ok=True)
        return [str(folder)]

    def start(self, worker: Worker, process: str) -> object:
        from kbisect.analyses.divergence.child import Tracer

        return Tracer(self, worker, process)


@dataclass(kw_only=True)
class TracedTrial(RunTrial):
    is_instrumented = True
    slowdown = 20.0

    def trials(self, state: JobState[Verdict]) -> list[tuple[list[str], JobState[Verdict]]]:
        if state.verdict:
            traces = [trace for _, each in sorted(state.progress.items()) for trace in each.verdict.traces]
            state.verdict = replace(state.verdict, traces=traces)
        return super().trials(state)
