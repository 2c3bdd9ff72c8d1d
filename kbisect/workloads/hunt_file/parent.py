"""A hunt file as a workload, be it the user's or one of the demos."""

import ast
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from kbisect.demos import find_demo
from kbisect.engine.parts import ReproContext, Rerun, Workload, gone, only
from kbisect.engine.view import JournalView
from kbisect.errors import UsageError, resume_command
from kbisect.model import spread
from kbisect.model.options import Options
from kbisect.model.places import DEMOS
from kbisect.model.trial import Status
from kbisect.process.jobs import Job, Preloaded, RunTrial, Worker
from kbisect.repro.script import Framing, Script
from kbisect.session.store import Store, is_session

# Plain PyTorch has one tolerance for all outputs. It is put this far under the error seen, and over the oracle's limit.
_ROOM = 5.0


@dataclass(kw_only=True)
class WriteModelScript(Job[Script | None]):
    framing: Framing
    cwd: str | None
    atol: float

    is_trial = False

    def perform(self, worker: Worker) -> Script | None:
        from kbisect.workloads.hunt_file.child import LoadedHunt

        return worker.workload_as(LoadedHunt).model_script(self.framing, self.cwd, self.atol)


class _DeclaredHunt(Workload):
    is_steerable = True

    @property
    def folder(self) -> Path:
        return self.files[0].parent

    def load(self, options: Options) -> Preloaded:
        from kbisect.execution.loader import load_hunt

        hunt = load_hunt(self.files[0])
        # Only now: the hunt file may set variables that torch reads as it is imported.
        from kbisect.workloads.hunt_file.child import LoadedHunt

        return LoadedHunt(hunt, self.files[0], options)

    def may_run_ahead(self, view: JournalView) -> bool:
        # Its files are not private, so each trial must run the same code of the user's. A test may measure time, too.
        present = (each for each in view.session.state.changes if each.present)
        return view.traits.has_reference and all(each.kind == "flag" for each in present)

    def amend(self, view: JournalView, job: Job[Any]) -> None:
        if not isinstance(job, RunTrial) or job.focus:
            return
        baseline, traits = view.session.history.baseline, view.traits
        # A test's numbers drift as honest rounding grows, so a test that computes with torch is kept in step instead.
        if baseline.values_are_judged and traits.calibrates and not traits.has_reference:
            runs = spread.sample(baseline.values)
            job.counts_steps = runs is None and not job.on
            is_steady = runs is not None and all(run == runs[0] for run in runs)
            computes = any(baseline.steps.values()) or view.swaps
            job.keeps_step = bool((is_steady and computes) or (runs and baseline.steps.get("backwards")))

    def rerun(self, changes: list[str]) -> Rerun:
        return Rerun("run", [*only(changes), str(self.files[0])])

    def repro_scripts(self, context: ReproContext) -> Iterator[Script]:
        """Yields a script in plain PyTorch on the hunt's own model, if the finding is all flags and variables."""
        verdict, changes = context.witness.verdict, context.view.changes(context.failing | context.changes)
        are_literal = all(each.kind == "env" or (each.kind == "flag" and _is_literal(each.value)) for each in changes)
        if not are_literal or verdict.status in (Status.SLOW, Status.OUT_OF_MEMORY, Status.WRONG_GRADIENT):
            return
        error = verdict.mismatch.get("max_abs_error", 0)
        if verdict.status == Status.WRONG_RESULT and not (error and _ROOM**2 < (verdict.margin or 0) < math.inf):
            return
        atol, sizes = (error / _ROOM, {}) if error else (math.inf, (context.finding.shrunk or {}).get("sizes", {}))
        # What must pass: the same script without a culprit's flags, or with a cure's.
        script, control = (
            context.run(WriteModelScript(framing=context.framing(on), cwd=self.cwd, atol=atol, sizes=sizes), on).reply
            for on in (context.failing, context.failing ^ context.changes)
        )
        if script and control:
            yield replace(script, failure=verdict, control=control)


@dataclass(frozen=True, kw_only=True)
class HuntFile(_DeclaredHunt):
    path: str
    from_sessions: str  # the way to it from the folder of sessions

    kind = "file"

    @classmethod
    def at(cls, path: str | os.PathLike[str], store: Store) -> Self:
        file = Path(path).expanduser().absolute()
        if is_session(file):
            raise UsageError(f"{path} is a session, not a hunt file. Go on with {resume_command(path)}.")
        if not file.is_file():
            problem = "is a folder" if file.is_dir() else "does not exist"
            raise UsageError(f"The hunt file {path} {problem}. Check the path, or write one with `kbisect init`.")
        file = file.parent.resolve() / file.name
        return cls(path=str(file), from_sessions=os.path.relpath(file, store.root.resolve()), cwd=os.getcwd())

    @property
    def files(self) -> list[Path]:
        return [Path(self.path)]

    def located(self, session_folder: Path) -> Self:
        # A copy of the whole project should run its own files, not the original's.
        for path in (Path(os.path.normpath(session_folder.resolve().parent / self.from_sessions)), Path(self.path)):
            if path.is_file():
                cwd = os.path.normpath(path.parent / os.path.relpath(self.cwd or self.folder, self.folder))
                return replace(self, path=str(path), cwd=cwd if os.path.isdir(cwd) else str(path.parent))
        raise gone(f"The hunt file {self.path}")

    def bundled(self, root: Path, project: str) -> Self:
        way = os.path.join(os.pardir, os.path.basename(project), os.path.relpath(self.path, root))
        return replace(self.moved(root, project), from_sessions=way)

    def found_at(self, path: Path, sessions: Path) -> Self:
        there = HuntFile.at(path / Path(self.path).name if path.is_dir() else path, Store(sessions))
        return replace(self.moved(self.folder, there.folder), path=there.path, from_sessions=there.from_sessions)


@dataclass(frozen=True, kw_only=True)
class DemoHunt(_DeclaredHunt):
    name: str

    kind = "demo"

    @property
    def files(self) -> list[Path]:
        return [DEMOS / find_demo(self.name).file]

    @property
    def title(self) -> str:
        return f"demo {self.name}"

    @property
    def stem(self) -> str:
        return self.name


def _is_literal(text: str) -> bool:
    try:
        ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return False
    return True
