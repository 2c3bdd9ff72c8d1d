"""The two ways to extend kbisect: the parent's half of a workload, and of an analysis.

Neither imports torch, and neither keeps state. A hook that lacks a trial raises `JobNeeded`, as the search raises
`Need`, and is called again once the trial has run.
"""

import functools
import operator
import os
import re
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

from kbisect import wire
from kbisect.engine import timeouts
from kbisect.engine.view import JournalView
from kbisect.errors import UsageError
from kbisect.model.changes import ChangeInfo, settings_as_lines
from kbisect.model.options import Options
from kbisect.model.result import Finding, FindingKind, Result
from kbisect.model.sections import ORIGINAL, Coverage, CoveredKernel
from kbisect.model.traits import Traits
from kbisect.model.trial import Status, Verdict
from kbisect.process.jobs import ComputeReference, Description, Job, JobState, Replay, RunTrial, Source
from kbisect.process.local import LocalRunner
from kbisect.process.messages import Imported, Note
from kbisect.process.runner import Limit, Task
from kbisect.repro.script import Framing, Script
from kbisect.search.model import PASS, Discovery, Plan, Request
from kbisect.search.planner import Planner

R = TypeVar("R")


class ReproContext:
    def __init__(self, view: JournalView, plan: Plan, finding: Finding, runner: LocalRunner) -> None:
        self.view, self.plan, self.finding, self.runner = view, plan, finding, runner
        self.witness = view.session.history.trials[finding.witness or 0]
        self.changes = view.session.mask(finding.changes)
        self.failing = view.problem.pinned | (0 if finding.kind == FindingKind.CURE else self.changes)
        self._limit = timeouts.trial_limit(self.witness.timeout)

    def run(self, job: Job[R], on: int) -> JobState[R]:
        limit = self._limit if job.is_trial else timeouts.preparation_limit(None)
        if (step := self.witness.replayed) is not None:
            job.replay = Replay(step, str(self.view.session.folder.absolute()))
        if job.reads_reference and self.view.traits.has_reference and not self.runner.has(job.reference):
            self.run(ComputeReference(subject=job.subject, sizes=job.sizes, replay=job.replay), 0)
        job = self.view.with_changes(job, on)
        return job.trials(self.runner.run(Task(job, limit)))[0][1]

    def path_of(self, name: str) -> str:
        """Returns the path of a file that a job has left."""
        return str(self.runner.scratch / name)

    def framing(self, on: int) -> Framing:
        lines = settings_as_lines(self.view.changes(on))
        variables = [line for line in lines if line == "import os" or line.startswith("os.environ")]
        hang = [f"faulthandler.dump_traceback_later({self._limit.seconds:.0f} + 1, exit=True)"]
        flags = [line for line in lines if line not in variables]
        return Framing(variables, flags, hang if self.finding.status == Status.TIMEOUT else [])


class Part:
    """What a workload and an analysis can both do. Its fields that are made with `option` are its options."""

    is_optional: ClassVar[bool] = False  # the result stands without the trials that it still needs

    def amend(self, view: JournalView, job: Job[Any]) -> None:
        """Alters a job before it starts."""

    def explain(self, view: JournalView, plan: Plan, result: Result) -> None:
        """Adds to the result all that is known so far. The search has ended once `plan.request` is None."""

    def repro_scripts(self, context: ReproContext) -> Iterator[Script]:
        """Yields candidate repros, the leanest first. The first that fails as it should is the repro."""
        return iter(())


class Rerun(NamedTuple):
    """A kbisect command that runs one set of changes, and exits with `failure_code` if that fails."""

    command: str
    words: list[str]
    failure_code: int = 1


@dataclass(frozen=True, kw_only=True)
class Workload(Source, Part):
    """What trials run. Its fields are saved in the session."""

    kind: ClassVar[str]  # its name there
    traits_type: ClassVar[type[Traits]] = Traits
    takes_default_steps: ClassVar[bool] = False  # from the project's pyproject.toml

    @property
    def title(self) -> str:
        return self.files[0].name

    @property
    def stem(self) -> str:
        """The word that its sessions are named after."""
        return self.files[0].stem

    @property
    def settings(self) -> dict[str, str]:
        """What results depend on besides files, packages and options."""
        return {}

    @abstractmethod
    def rerun(self, changes: list[str]) -> Rerun: ...

    def rerun_trial(self, view: JournalView, on: int) -> Rerun | None:
        """Returns the command that repeats a trial of the session, or None if no command does just that."""
        return self.rerun(view.session.ids(on))

    @property
    def usual_jobs(self) -> int:
        return 1

    def may_run_ahead(self, view: JournalView) -> bool:
        """Tells whether idle cores may run search trials beside each other, although the user has not asked for it."""
        return False

    @property
    def unseen_sources(self) -> list[Path]:
        """The user's files that a recheck runs, although no fingerprint holds them."""
        return []

    def moved(self, old: Path | str, new: Path | str) -> Self:
        """Returns a copy with each path under the folder `old` moved to `new`."""
        pattern = re.compile(rf"(?<![^=:\s]){re.escape(str(old).rstrip('/'))}(?:(?=/)|(?<=[^=:\s])(?![^:\s]))")
        fields = wire.map_strings(wire.to_builtins(self), lambda text: pattern.sub(lambda _: str(new), text))
        return wire.convert(fields, type(self))

    def found_at(self, path: Path, sessions: Path) -> Self:
        """Returns a copy for `--hunt`, which says that its main file or its folder is now at `path`."""
        return self.moved(self.folder, path if path.is_dir() else path.parent)

    def bundled(self, root: Path, project: str) -> Self:
        """Returns a copy for the session in a bundle, where `root` has become `project`."""
        return self.moved(root, project)

    def described(self, description: Description) -> Description:
        return description

    def heard(self, imported: Imported) -> list[Imported | Note]:
        """Returns what a worker's imports mean for the session: imports to fingerprint, and notes."""
        return [imported]

    def as_of_today(self, view: JournalView, on: int) -> int:
        """Returns the set whose trial shows whether the failure of this set has been mended."""
        return on

    def cover(self, view: JournalView, coverage: Coverage) -> str:
        """Adds its kernels and its rule to the coverage. Returns why that is too little for a pass, or ""."""
        if not (coverage["compared"] or coverage["judged_by"] or view.traits.has_reference):
            coverage["judged_by"] = "its test alone"
        rows = (row for trials in view.session.history.side_trials.values() for row in trials[-1].verdict.sites)
        calls = {row["change"]: row.get("calls") for row in rows}
        passes = [seen for seen in view.observations if seen.judged]
        ran = view.swaps & functools.reduce(operator.or_, (seen.on & ~seen.idle for seen in passes), 0)
        against = ORIGINAL if coverage["compared"] else None
        coverage["kernels"] = [
            CoveredKernel(id=each, calls=calls.get(each), against=against) for each in view.session.ids(ran)
        ]
        return ""

    def why_no_baseline(self, view: JournalView, baseline: Verdict) -> str:
        """Returns why a baseline that fails so is no fault of the workload's, if it is none."""
        return ""

    def beyond_a_pass(self, view: JournalView) -> str:
        """Returns a sentence on what the user may take a pass to cover although it does not, if there is any."""
        return ""

    def check(self, options: Options) -> None:
        """Refuses the options that it would ignore."""

    def check_references(self, options: Options) -> None:
        if options.reference and not self.is_checked:
            raise UsageError("--reference is for a plain command. In a hunt file, put the kernel in with Replace.")

    def located(self, session_folder: Path) -> Self:
        """Returns the workload with the paths that hold on this machine now."""
        for path in self.files:
            if not path.exists():
                raise gone(str(path))
        if self.cwd is None or os.path.isdir(self.cwd):
            return self
        if not self.folder.is_dir():
            raise gone(f"The command's working folder {self.cwd}")
        return replace(self, cwd=str(self.folder))

    def discovery(self, view: JournalView) -> Job[Any] | None:
        """Returns the run that must come before the changes can be listed, if any. It counts as the all-on trial."""
        return None

    def planner(self, view: JournalView) -> Planner | None:
        """Returns a planner to take the search's place, if it has one."""
        return None

    def trial_job(self, view: JournalView, request: Request) -> Job[Any]:
        """Returns a trial's job. A control that has passed before need only get past the step of the failure."""
        passes = (seen.outcome == PASS for seen in view.observations if seen.on == request.on)
        return RunTrial(until=view.steps_to_fail if request.purpose == "proof" and any(passes) else None)

    def limit(self, view: JournalView, job: Job[Any], usual: Limit) -> Limit:
        return usual

    def kernels(self, view: JournalView) -> list[dict[str, Any]]:
        """Returns each kernel's `name`, `kernel_type`, `rank` and `path`. A change without sites is its own kernel."""
        paths: dict[str, str | None] = {}
        for change in view.changes(view.allowed):
            path = change.defined_at and os.path.normpath(self.folder / change.defined_at[0])
            paths.setdefault(change.kernel or change.id, path)
        return [
            {"name": name, "kernel_type": name, "rank": rank, "path": paths[name]} for rank, name in enumerate(paths, 1)
        ]

    def is_editable(self, view: JournalView, flag: ChangeInfo) -> bool:
        return True


@dataclass(frozen=True)
class Analysis(Part):
    """A question about a hunt or its findings."""

    def check(self, workload: Workload) -> None:
        """Refuses a workload that it was asked for and cannot work on."""

    def suspects(self, view: JournalView) -> dict[str, float]:
        """Returns changes for the search to try first, each with its share of the suspicion."""
        return {}

    def recheck_job(self, view: JournalView, finding: Finding) -> Job[Any] | None:
        """Returns the job that shows a finding of this analysis, where a plain trial would not."""
        return None

    def prepare_coverage(self, view: JournalView, plan: Plan) -> None:
        """Raises `JobNeeded` for a trial of its own from which the workload tells what a result covers."""

    def objection(self, view: JournalView, plan: Plan, discovery: Discovery) -> str:
        """Returns why this discovery is no finding, or "" if it is one."""
        return ""


def gone(what: str) -> UsageError:
    return UsageError(f"{what} is gone. Put it back, or say where it is with --hunt; `kbisect show` works without it.")


def only(changes: list[str]) -> list[str]:
    return [f"--only={change}" for change in changes or [""]]
