"""An AutoKernel workspace as a workload, and the verdict of `kbisect verify`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kbisect.engine.parts import Rerun, Workload, only
from kbisect.engine.view import JobNeeded, JournalView
from kbisect.model.options import Options, option
from kbisect.model.result import Result, correctness
from kbisect.model.trial import Status, Verdict
from kbisect.process.jobs import Job, LoadedWorkload, RunTrial
from kbisect.search.model import Plan, Request
from kbisect.workloads.autokernel.workspace import ModelSpec, WorkspaceTraits


@dataclass(kw_only=True)
class TimeModel(RunTrial):
    is_timed: bool = True

    is_instrumented = True
    slowdown = 30.0  # it runs the model dozens of times


@dataclass(frozen=True, kw_only=True)
class Workspace(Workload):
    path: str
    model: ModelSpec
    warmup: int | None = option(None)
    timed: int | None = option(None)

    kind = "workspace"
    traits_type = WorkspaceTraits

    @property
    def folder(self) -> Path:
        return Path(self.path)

    @property
    def files(self) -> list[Path]:
        return [self.folder, *([Path(self.model["model"])] if "model" in self.model else [])]

    @property
    def shipped(self) -> list[Path]:
        return [*super().shipped, *filter(Path.is_dir, [self.folder.parent / "kernels"])]

    def load(self, options: Options) -> LoadedWorkload:
        from kbisect.workloads.autokernel.child import LoadedWorkspace

        return LoadedWorkspace(self.folder, self.model, options)

    def rerun(self, changes: list[str]) -> Rerun:
        given = [f"--{name.replace('_', '-')}={value}" for name, value in self.model.items()]
        return Rerun("verify", [*only(changes), f"--workspace={self.path}", *given])

    def kernels(self, view: JournalView) -> list[dict[str, Any]]:
        return list(map(dict, view.traits_as(WorkspaceTraits).kernels))

    def amend(self, view: JournalView, job: Job[Any]) -> None:
        if isinstance(job, RunTrial):
            job.measures = True

    def explain(self, view: JournalView, plan: Plan, result: Result) -> None:
        if not (traits := view.traits_as(WorkspaceTraits)).kernels:
            return
        verdict = view.worst_at(view.allowed) if view.allowed else None
        result.verification = {
            **correctness(verdict or Verdict(Status.INVALID, "no kernel has been tried")),
            **{name: bool(verdict and verdict.report.get(name)) for name in ("has_nan", "has_inf")},
            **dict.fromkeys(("end_to_end_speedup", "ref_time_ms", "new_time_ms")),
            "kernels": traits.kernels,
            "unmatched": [kernel["name"] for kernel in traits.kernels if not kernel["sites"]],
            "missing": traits.missing,
        }
        if verdict and verdict.status == Status.PASS and not plan.request and plan.baseline_failure is None:
            request = Request(view.allowed, "speed", variant="speed")
            job = TimeModel(warm_up=self.warmup, rounds=self.timed)
            times = view.require(JobNeeded(request, job, "Timing the model with and without them")).verdict.report
            result.verification |= {"end_to_end_speedup": times.get("speedup")}
            result.verification |= {name: times.get(name) for name in ("ref_time_ms", "new_time_ms")}
