"""KernelBench solutions in a session: pairing them with their problems, and a row of results for each."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, Self, cast

import psutil

from kbisect.bits import members, singles
from kbisect.engine.parts import Rerun, Workload
from kbisect.engine.view import JobNeeded, JournalView
from kbisect.errors import UsageError
from kbisect.model.changes import ChangeInfo
from kbisect.model.options import Options, option
from kbisect.model.result import Result
from kbisect.model.sections import Scores
from kbisect.model.trial import Status, Trial
from kbisect.process.gpus import visible_gpus
from kbisect.process.headroom import usable_cores
from kbisect.process.jobs import Job, LoadedWorkload, RunTrial
from kbisect.process.runner import Limit
from kbisect.search.model import Plan, Request
from kbisect.search.planner import ExactSets
from kbisect.workloads.kernelbench.subjects import IN_FLOAT32, RUN_FILE, in_natural_order, problem_of

_MEASURES = (
    "max_diff",
    "mean_diff",
    "ref_time_ms",
    "new_time_ms",
    "ref_spread_ms",
    "new_spread_ms",
    "speedup",
    "peak_device_bytes",
)
_LONGEST_ERROR = 8000
_THRESHOLDS = (0, 0.5, 0.8, 1, 1.5, 2)
_OWN_TYPE = "It fails on inputs of the problem's own type."
# No other solution can be timed while one hangs on the device, so it does not get the time of a build.
_SECONDS_A_CALL = 60.0
_BYTES_A_BUILD = 6 << 30


@dataclass(frozen=True, kw_only=True)
class Solutions(Workload):
    """KernelBench solutions as a workload. Each solution is a change, and is tried alone."""

    path: str
    solutions: dict[str, list[str]]  # by name: the problem's file and its own
    profile: bool = option(False)

    kind = "solutions"

    @classmethod
    def at(cls, problem: Path, code: Path) -> Self:
        for flag, path in (("--problem", problem), ("--code", code)):
            if not path.exists():
                raise UsageError(f"{flag} names {path}, which does not exist.")
        problem, code = problem.absolute(), code.absolute()
        files = sorted(code.rglob("*.py"), key=in_natural_order) if code.is_dir() else [code]
        problems = sorted(problem.rglob("*.py")) if problem.is_dir() else [problem]
        if code.is_dir():
            files = [file for file in files if RUN_FILE.match(file.name) or b"ModelNew" in file.read_bytes()]
        if not files:
            raise UsageError(f"{code} holds no solution: no .py file there defines ModelNew.")
        pairs = [(problem_of(file, problems, problem) if problem.is_dir() else problem, file) for file in files]
        pairs.sort(key=lambda pair: in_natural_order(pair[0]))
        root = code if code.is_dir() else code.parent
        solutions = {str(file.relative_to(root)): [str(its_problem), str(file)] for its_problem, file in pairs}
        return cls(path=str(code), solutions=solutions, cwd=str(Path.cwd()))

    @property
    def folder(self) -> Path:
        path = Path(self.path)
        return path if path.is_dir() else path.parent

    @property
    def files(self) -> list[Path]:
        return [Path(path) for path in dict.fromkeys([self.path, *chain(*self.solutions.values())])]

    @property
    def usual_jobs(self) -> int:
        """How many to try at once. With a GPU that is several, since most of the time goes on builds on the host."""
        cores, room = usable_cores(), psutil.virtual_memory().available // _BYTES_A_BUILD
        return max(1, min(cores * 7 // 8, room)) if len(self.solutions) > 1 and visible_gpus() else 1

    def load(self, options: Options) -> LoadedWorkload:
        from kbisect.workloads.kernelbench.child import LoadedSolutions

        return LoadedSolutions(self.solutions, options, self.profile)

    def rerun(self, changes: list[str]) -> Rerun:
        problem, code = self.solutions[changes[0]]
        return Rerun("eval", [f"--problem={problem}", f"--code={code}"], failure_code=2)

    def planner(self, view: JournalView) -> ExactSets:
        return ExactSets(singles(view.allowed))

    def limit(self, view: JournalView, job: Job[Any], usual: Limit) -> Limit:
        return usual if view.session.state.options.timeout else replace(usual, stretch=_SECONDS_A_CALL)

    def amend(self, view: JournalView, job: Job[Any]) -> None:
        job.subject = job.subject or self.solutions[job.on[-1] if job.on else next(iter(self.solutions))][0]

    def explain(self, view: JournalView, plan: Plan, result: Result) -> None:
        latest = {seen.on: view.session.history.trials[seen.trial] for seen in view.observations}
        needs = []
        for place in (place for place in members(view.present) if 1 << place in latest):
            solution, trial = view.session.state.changes[place], latest[1 << place]
            result.evaluations.append(_row(solution, trial))
            try:
                if again := self._in_float32(view, solution, trial):
                    result.evaluations[-1] = row = _row(solution, again)
                    row["notes"] = [*row["notes"], f"It was judged in float32, as KernelBench does. {_OWN_TYPE}"]
                    result.findings = [each for each in result.findings if each.changes != [solution.id]]
            except JobNeeded as need:
                needs.append(need)
        result.scores = _scores(result.evaluations)
        if needs and not plan.request:
            raise needs[0]

    def _in_float32(self, view: JournalView, solution: ChangeInfo, trial: Trial) -> Trial | None:
        """Returns a passing trial in float32, KernelBench's type, of a solution that refused the problem's own type."""
        options, verdict = view.session.state.options, trial.verdict
        is_refused = verdict.status in (Status.EXCEPTION, Status.COMPILE_ERROR)
        if not is_refused or options.dtype or verdict.report.get("inputs_type") in (None, "None", "float32"):
            return None
        request = Request(trial.on, "float32", variant="float32")
        again = view.require(JobNeeded(request, RunTrial(subject=solution.target + IN_FLOAT32), "Trying it in float32"))
        return again if again.verdict.status == Status.PASS else None


def _scores(rows: list[dict[str, Any]]) -> Scores:
    """Returns each status's count, and KernelBench's fast_p: the share that are right and over p times as fast."""
    speedups = [row["speedup"] or 0 for row in rows if row["accuracy_pass"]]
    return {
        "counts": dict(Counter(Status(row["status"]).value for row in rows).most_common()),
        "fast_p": {f"{p:g}": sum(each > p for each in speedups) / len(rows) for p in _THRESHOLDS if rows},
    }


def _row(solution: ChangeInfo, trial: Trial) -> dict[str, Any]:
    verdict, report = trial.verdict, cast(dict[str, Any], trial.verdict.report)
    is_right = verdict.status == Status.PASS
    error = verdict.detail
    if verdict.status == Status.COMPILE_ERROR and "\n" in verdict.traceback:
        error += "\n" + verdict.traceback[-_LONGEST_ERROR:]
    row = {
        "problem": solution.target,
        "code_path": solution.value,
        "status": Status.SLOW if is_right and report.get("speedup", 1) < 1 else verdict.status,
        # One that crashed or hung left no report, but its phase tells how far it came.
        "compile_success": report.get("compile_success", trial.phase in ("run", "timing", "compare")),
        "accuracy_pass": is_right,
        "has_nan": report.get("has_nan", False),
        "has_inf": report.get("has_inf", False),
        **{name: report.get(name) for name in _MEASURES},
        "perf_analysis": _analysis(report),
        "error": None if is_right else error,
        "suites": verdict.suites,
        "notes": report.get("notes", []),
        "trial": trial.number,
    }
    return row | {name: report[name] for name in ("kernels", "hints", "rocprof_metrics") if name in report}


def _analysis(report: dict[str, Any]) -> str | None:
    if "speedup" not in report:
        return None
    times = [f"{report[f'{side}_time_ms']:.4g} ± {report[f'{side}_spread_ms'] / 2:.2g} ms" for side in ("new", "ref")]
    sentence = f"{report['speedup']:.2f} times the reference's speed: {times[0]} against {times[1]}."
    return " ".join([sentence, *(f"Hint: {hint}." for hint in report.get("hints", []))])
