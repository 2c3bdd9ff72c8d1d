"""Raw CUDA kernels as a workload: the gate of `kbisect validate`, and the mutants of `kbisect mutate`."""

import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from kbisect.engine.parts import Rerun, Workload, only
from kbisect.engine.view import JobNeeded, JournalView
from kbisect.model.options import Options
from kbisect.model.result import Result
from kbisect.model.trial import Status
from kbisect.process.jobs import Job, LoadedWorkload
from kbisect.process.task import Limit
from kbisect.search.model import Plan, Request
from kbisect.workloads.cuda import scores
from kbisect.workloads.cuda.jobs import RunSuites
from kbisect.workloads.cuda.planner import MUTANTS, Mutation
from kbisect.workloads.cuda.traits import CudaTraits

_LEAST_SECONDS_FOR_A_MUTANT = 2.0


@dataclass(frozen=True, kw_only=True)
class CudaKernels(Workload):
    name: str  # of the command
    targets: list[str]
    trials: int  # seeds for each suite
    compile_only: bool = False
    mutates: bool = False

    kind = "cuda"
    traits_type = CudaTraits

    @property
    def folder(self) -> Path:
        return Path(self.cwd or "")

    @property
    def files(self) -> list[Path]:
        return [Path(target) for target in self.targets if os.path.isabs(target)]

    @property
    def title(self) -> str:
        return shlex.join([self.name, *map(os.path.basename, self.targets)])

    @property
    def stem(self) -> str:
        return self.name

    def load(self, options: Options) -> LoadedWorkload:
        from kbisect.workloads.cuda.child import LoadedKernels

        return LoadedKernels(self.targets, options, self.trials, self.compile_only, self.mutates)

    def rerun(self, changes: list[str]) -> Rerun:
        words = [f"--trials={self.trials}", *only(changes), *self.targets]
        return Rerun("validate", words + ["--compile-only"] * self.compile_only)

    def planner(self, view: JournalView) -> Mutation:
        session, changes = view.session, view.changes(view.present)
        kernels = [change.id for change in changes if change.kind == "cuda"]
        mutants = {name: session.mask(each.id for each in changes if each.kernel == name) for name in kernels}
        return Mutation({session.mask([name]): its & view.allowed for name, its in mutants.items()})

    def trial_job(self, view: JournalView, request: Request) -> RunSuites:
        return RunSuites(are_mutants=request.purpose == MUTANTS)

    def limit(self, view: JournalView, job: Job[Any], usual: Limit) -> Limit:
        """For each suite. Many mutants hang, so theirs is short."""
        if not (isinstance(job, RunSuites) and job.are_mutants):
            return usual
        times = [trial.seconds for _, trial in scores.judged(view, "cuda") if trial.verdict.status == Status.PASS]
        derived = max(_LEAST_SECONDS_FOR_A_MUTANT, 2 * max(times, default=0))
        return replace(usual, seconds=view.session.state.options.timeout or derived)

    def explain(self, view: JournalView, plan: Plan, result: Result) -> None:
        traits, gated = view.traits_as(CudaTraits), list(scores.judged(view, "cuda"))
        result.validation = [scores.validation(*each) for each in gated]
        result.mutation = scores.mutation(view, traits) if self.mutates and traits.suites else None
        for (kernel, trial), row in zip(gated, result.validation, strict=True) if not plan.request else ():
            # A crash or a hang ends its process, and the suites after it need another.
            more = trial.verdict.suites
            while more and (done := len(row["suites"])) < len(traits.suites[kernel.id]):
                request = Request(trial.on, "gate", variant=f"suites={done}")
                activity = "Running the suites after the one that ended its process"
                more = view.require(JobNeeded(request, RunSuites(first_suite=done), activity)).verdict.suites
                row["suites"] += map(scores.shown, more)
