"""KernelBench solutions in a session: pairing them with their problems, and a row of results for each."""

import re
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Self, cast

from kbisect.bits import members, singles
from kbisect.engine.parts import Rerun, Workload
from kbisect.engine.view import JournalView
from kbisect.errors import UsageError
from kbisect.model.changes import ChangeInfo
from kbisect.model.options import Options, option
from kbisect.model.result import Result
from kbisect.model.trial import Status, Trial
from kbisect.process.jobs import Job, LoadedWorkload
from kbisect.search.model import Plan
from kbisect.search.replay import Replay

_RUN_FILE = re.compile(r"level_(\d+)_problem_(\d+)_sample_\d+")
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


@dataclass(frozen=True, kw_only=True)
class Solutions(Workload):
    """Each solution is a change, and is tried alone."""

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
        files = sorted(code.rglob("*.py"), key=_in_natural_order) if code.is_dir() else [code]
        problems = sorted(problem.rglob("*.py")) if problem.is_dir() else [problem]
        if code.is_dir():
            files = [file for file in files if _RUN_FILE.match(file.name) or b"ModelNew" in file.read_bytes()]
        if not files:
            raise UsageError(f"{code} holds no solution: no .py file there defines ModelNew.")
        pairs = [(_problem_of(file, problems, problem) if problem.is_dir() else problem, file) for file in files]
        pairs.sort(key=lambda pair: _in_natural_order(pair[0]))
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

    def load(self, options: Options) -> LoadedWorkload:
        from kbisect.workloads.kernelbench.child import LoadedSolutions

        return LoadedSolutions(self.solutions, options, self.profile)

    def rerun(self, changes: list[str]) -> Rerun:
        problem, code = self.solutions[changes[0]]
        return Rerun("eval", [f"--problem={problem}", f"--code={code}"], failure_code=2)

    def planner(self, view: JournalView) -> Replay:
        return Replay(singles(view.allowed))

    def amend(self, view: JournalView, job: Job[Any]) -> None:
        job.subject = self.solutions[job.on[-1] if job.on else next(iter(self.solutions))][0]

    def explain(self, view: JournalView, plan: Plan, result: Result) -> None:
        latest = {seen.on: view.session.history.trials[seen.trial] for seen in view.observations}
        changes, places = view.session.state.changes, members(view.present)
        result.evaluations = [_row(changes[place], latest[1 << place]) for place in places if 1 << place in latest]


def _in_natural_order(path: Path) -> list[str]:
    return [part.zfill(12) for part in re.split(r"(\d+)", str(path))]


def _problem_of(solution: Path, problems: list[Path], folder: Path) -> Path:
    if run := _RUN_FILE.match(solution.name):
        level, number = map(int, run.groups())
        found = [path for path in problems if re.match(rf"0*{number}(_|\.py$)", path.name)]
        levelled = [path for path in found if re.fullmatch(r"level_?\d+", path.parent.name)]
        found = [path for path in found if path not in levelled or re.fullmatch(rf"level_?{level}", path.parent.name)]
    else:
        found = [path for path in problems if solution.stem == path.stem or solution.stem.startswith(f"{path.stem}_")]
        found = [path for path in found if len(path.stem) == max(len(each.stem) for each in found)]
    if len(found) != 1:
        many = f"matches both {found[0]} and {found[1]}" if found else f"matches no problem in {folder}"
        raise UsageError(
            f"{solution.name} {many}. Name it level_L_problem_P_sample_S_kernel.py, or after its problem's file."
        )
    return found[0]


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
        "compile_success": report.get("compile_success", trial.phase in ("run", "compare")),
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
