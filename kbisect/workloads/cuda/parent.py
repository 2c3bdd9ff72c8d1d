"""Raw CUDA kernels as a workload: the gate of `kbisect validate`, and the mutants of `kbisect mutate`."""

import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from pathlib import Path
from typing import Any

from kbisect.bits import singles
from kbisect.engine.parts import Rerun, Workload, only
from kbisect.engine.view import JobNeeded, JournalView
from kbisect.model.changes import ChangeInfo
from kbisect.model.options import Options
from kbisect.model.result import Result
from kbisect.model.traits import CudaTraits
from kbisect.model.trial import Status, SuiteRow, Trial
from kbisect.process.jobs import Job, LoadedWorkload
from kbisect.process.runner import Limit
from kbisect.search.model import PASS, Observation, Plan, Request
from kbisect.search.planner import ExactSets
from kbisect.workloads.cuda.jobs import SURPRISE, RunSuites, is_fatal

_LEAST_SECONDS_FOR_A_MUTANT = 2.0
MUTANTS = "mutants"  # the purpose of a request whose changes run one after another, in one process
_BATCH = 48
Row = dict[str, Any]
_MOST_SUITES_TO_TRY_EVERY_CHOICE = 16


class Mutation:
    def __init__(self, mutants: Mapping[int, int]) -> None:
        """Plans a trial of each kernel, then of the mutants of those that pass. `mutants` is a mask for each kernel."""
        self._gate = ExactSets(list(mutants))
        # Fixed, so that a batch which is running is still the one that is wanted.
        self._batches = {kernel: _in_batches(singles(its)) for kernel, its in mutants.items()}

    def plan(self, observations: Sequence[Observation]) -> Plan:
        plan, latest = self._gate.plan(observations), {seen.on: seen for seen in observations}
        if plan.request:
            plan.in_any_order = [request._replace(purpose="gate", clean=False) for request in plan.in_any_order]
            plan.request, plan.activity = plan.in_any_order[0], "Running each kernel on its suites"
            return plan
        done = sum(on for on in latest if on.bit_count() == 1)
        passed = [batches for kernel, batches in self._batches.items() if latest[kernel].outcome == PASS]
        waiting = [batch & ~done for batches in passed for batch in batches]
        waiting += [on for on, seen in latest.items() if seen.outcome == SURPRISE]
        if waiting := list(filter(None, waiting)):
            plan.in_any_order = [Request(on, MUTANTS) for on in waiting]
            plan.request, plan.suspects = plan.in_any_order[0], sum(waiting)
            plan.activity, plan.expected = "Running the mutants", plan.suspects.bit_count()
        return plan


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
        return Rerun("validate", words + (["--compile-only"] if self.compile_only else []))

    def rerun_trial(self, view: JournalView, on: int) -> Rerun | None:
        has_mutants = any(each.kind != "cuda" for each in view.changes(on))
        return None if has_mutants else super().rerun_trial(view, on)

    def planner(self, view: JournalView) -> Mutation:
        session, changes = view.session, view.changes(view.present)
        kernels = [change.id for change in changes if change.kind == "cuda"]
        mutants = {name: session.mask(each.id for each in changes if each.kernel == name) for name in kernels}
        return Mutation({session.mask([name]): its & view.allowed for name, its in mutants.items()})

    def trial_job(self, view: JournalView, request: Request) -> RunSuites:
        return RunSuites(are_mutants=request.purpose == MUTANTS)

    def limit(self, view: JournalView, job: Job[Any], usual: Limit) -> Limit:
        """Returns the time limit for one suite. Many mutants hang, so theirs is short."""
        if not (isinstance(job, RunSuites) and job.are_mutants):
            return usual
        times = [trial.seconds for _, trial in judged(view, "cuda") if trial.verdict.status == Status.PASS]
        derived = max(_LEAST_SECONDS_FOR_A_MUTANT, 2 * max(times, default=0))
        return replace(usual, seconds=view.session.state.options.timeout or derived)

    def explain(self, view: JournalView, plan: Plan, result: Result) -> None:
        traits, gated = view.traits_as(CudaTraits), list(judged(view, "cuda"))
        result.validation = [validation(*each) for each in gated]
        result.mutation = mutation(view, traits) if self.mutates and traits.suites else None
        if plan.request:
            return
        for (kernel, trial), row in zip(gated, result.validation, strict=True):
            # A crash or a hang ends its process, and the suites after it need another.
            more = trial.verdict.suites
            while more and (done := len(row["suites"])) < len(traits.suites[kernel.id]):
                request = Request(trial.on, "gate", variant=f"suites={done}")
                activity = "Running the suites after the one that ended its process"
                more = view.require(JobNeeded(request, RunSuites(first_suite=done), activity)).verdict.suites
                row["suites"] += map(shown, more)


def _in_batches(mutants: list[int]) -> list[int]:
    return [sum(mutants[start : start + _BATCH]) for start in range(0, len(mutants), _BATCH)]


def validation(kernel: ChangeInfo, trial: Trial) -> Row:
    verdict = trial.verdict
    return {
        "kernel": kernel.id,
        "passed": verdict.status == Status.PASS,
        "status": verdict.status,
        "detail": verdict.traceback if verdict.status == Status.COMPILE_ERROR else verdict.detail,
        "suites": list(map(shown, verdict.suites)),
        "trial": trial.number,
    }


def mutation(view: JournalView, traits: CudaTraits) -> Row:
    # Where KernelBench's rule fails the right kernel too, its failing a mutant shows nothing.
    alarms = {
        change.id: [row["suite"] for row in trial.verdict.suites if row["kernelbench"]]
        for change, trial in judged(view, "cuda")
    }
    mutants = [_mutant(change, trial, alarms.get(change.kernel, [])) for change, trial in judged(view, "mutant")]
    suites = traits.suites
    counted = [mutant for mutant in mutants if mutant["status"] != Status.INVALID]
    kernels = {name: own for name in suites if (own := [each for each in counted if each["kernel"] == name])}
    families = dict.fromkeys(mutant["family"] for mutant in counted)
    calm = [mutant["seconds"] for mutant in counted if not mutant["crashed_or_hung"]]
    return {
        **_tally(counted),
        "unjudged": len(mutants) - len(counted),
        "crashed_or_hung": len(counted) - len(calm),
        "per_second": len(calm) / sum(calm) if sum(calm) else None,
        "by_family": {name: _tally([each for each in counted if each["family"] == name]) for name in sorted(families)},
        "by_kernel": {
            name: _tally(own)
            | {
                "by_suite": {suite: sum(suite in each["killed_by"] for each in own) for suite in suites[name]},
                "fewest_suites": fewest_suites(suites[name], [set(each["killed_by"]) for each in own]),
            }
            for name, own in kernels.items()
        },
        "survivors": [
            {key: each[key] for key in ("id", "family", "diff")} for each in counted if not each["killed_by"]
        ],
        "mutants": mutants,
        "dropped": {"not_compiling": 0, "same_code": 0} | traits.dropped,
        "kernelbench_false_alarms": sum(map(len, alarms.values())),
    }


def fewest_suites(suites: list[str], killers: list[set[str]]) -> list[str]:
    """Returns the fewest suites that kill every killed mutant: exactly for a usual number of suites, else greedily."""
    left = {frozenset(each) for each in killers if each}
    if len(suites) <= _MOST_SUITES_TO_TRY_EVERY_CHOICE:
        choices = (choice for size in range(len(suites) + 1) for choice in combinations(suites, size))
        return list(next(choice for choice in choices if all(each.intersection(choice) for each in left)))
    chosen = []
    while left:
        chosen.append(max(suites, key=lambda suite: sum(suite in each for each in left)))
        left = {each for each in left if chosen[-1] not in each}
    return chosen


def _tally(mutants: list[Row]) -> Row:
    killed = sum(bool(mutant["killed_by"]) for mutant in mutants)
    return {
        "total": len(mutants),
        "killed": killed,
        "kill_rate": killed / len(mutants) if mutants else None,
        "killed_by_kernelbench_rule": sum(bool(mutant["kernelbench_killed_by"]) for mutant in mutants),
    }


def _mutant(change: ChangeInfo, trial: Trial, alarms: list[str]) -> Row:
    path, line = change.defined_at or ("", 0)
    rows, name = trial.verdict.suites, os.path.basename(path)
    before, after = change.default.split("\n"), change.value.split("\n")
    diff = [f"--- {name}", f"+++ {name}", f"@@ -{line},{len(before)} +{line},{len(after)} @@"]
    return {
        "id": change.id,
        "kernel": change.kernel,
        "family": change.target,
        "status": trial.verdict.status if rows else Status.INVALID,
        "killed_by": [row["suite"] for row in rows if row["status"] != Status.PASS],
        "kernelbench_killed_by": [row["suite"] for row in rows if row["kernelbench"] and row["suite"] not in alarms],
        "crashed_or_hung": is_fatal(trial.verdict),
        "seconds": trial.seconds,
        "diff": "\n".join([*diff, *(f"-{each}" for each in before), *(f"+{each}" for each in after)]),
        "trial": trial.number,
    }


def judged(view: JournalView, kind: str) -> Iterator[tuple[ChangeInfo, Trial]]:
    session = view.session
    latest = {seen.on: seen.trial for seen in view.observations}
    for place, change in enumerate(session.state.changes if latest else []):
        if change.kind == kind and change.present and 1 << place in latest:
            yield change, session.history.trials[latest[1 << place]]


def shown(row: SuiteRow) -> Row:
    return {key: row.get(key) for key in ("suite", "status", "trials", "margin", "max_diff", "detail")}
