"""The workloads of --commits and --along. Each commit or value is a change, and the good end is the baseline."""

import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast

from kbisect import wire
from kbisect.bits import highest, mask_of
from kbisect.engine.parts import Rerun, Workload
from kbisect.engine.view import JournalView
from kbisect.errors import UsageError, name_some
from kbisect.model.changes import ChangeInfo
from kbisect.model.options import Options, option
from kbisect.model.places import CHECKOUTS, SCRATCH
from kbisect.model.result import Result
from kbisect.model.sections import Coverage
from kbisect.process.jobs import Description, Job, Preloaded, RunTrial
from kbisect.process.messages import Imported, Note
from kbisect.search.model import Plan
from kbisect.search.ordered import GOOD, OrderedSearch
from kbisect.search.planner import Planner
from kbisect.workloads.hunt_file.parent import HuntFile
from kbisect.workloads.ordered import repository
from kbisect.workloads.ordered.checkouts import WORK_TREE, Course
from kbisect.workloads.script.discovery import CommandTraits
from kbisect.workloads.script.parent import Command, against_the_reference

ORDERING = ("commits", "along", "build")  # the options that make a hunt an ordered one
_SUSPECTS = ("commit", "value")
_NOT_THE_CHECKOUT = "It does not run the checkout's own copy of"


def ordered(workload: Workload, commits: str | None, along: Any, build: str | None) -> Workload:
    if commits is None and along is None:
        if build:
            raise UsageError("--build is for --commits or --along.")
        return workload
    if commits is not None and along is not None:
        raise UsageError("Give --commits or --along, not both.")
    kinds: dict[str, type[Workload]] = {Command.kind: OrderedCommand, HuntFile.kind: OrderedHuntFile}
    if (kind := kinds.get(workload.kind)) is None:
        raise UsageError("--commits and --along are for a command or a hunt file.")
    if commits is not None:
        root = repository.root_of(workload.cwd or ".")
        course = Course(repository.ends_of(root, commits), root, build or "")
    else:
        values = [each.strip() for each in along.split(",")] if isinstance(along, str) else list(map(str, along))
        if len(values) < 2 or len(set(values)) < len(values) or not all(values):
            raise UsageError(f"--along takes two or more different values, the good one first, not {along!r}.")
        course = Course(values, build=build or "")
    return wire.convert(wire.to_builtins(workload) | {"course": wire.to_builtins(course)}, kind)


@dataclass(frozen=True, kw_only=True)
class Ordered(Workload):
    course: Course

    @property
    def unseen_sources(self) -> list[Path]:
        root = self.course.repository
        return [Path(root, name) for name in repository.tracked(root)] if root else []

    @property
    def _has_one_environment(self) -> bool:
        return bool(self.course.repository and not self.course.build)

    @cached_property
    def _untracked(self) -> set[str]:
        return set(repository.untracked(self.course.repository))

    @cached_property
    def _in_checkouts(self) -> set[str]:
        """The names in the paths of all that has been imported within a checkout."""
        return set()

    def check(self, options: Options) -> None:
        given = {"--ray": options.ray, "--cure": options.cure, "--flag": options.flags, "--env": options.env}
        for flag in (flag for flag, value in given.items() if value):
            raise UsageError(f"{flag} does not go with --commits or --along, which search one thing, on this machine.")
        super().check(options)

    def located(self, session_folder: Path) -> Self:
        found = super().located(session_folder)
        root = self.course.repository and repository.root_of(found.cwd or ".")
        return replace(found, course=replace(self.course, repository=root))

    def described(self, description: Description) -> Description:
        course, traits = self.course, description.traits.value
        if course.repository:
            changes = [
                ChangeInfo(
                    each.hash,
                    "commit" if each.is_suspect else "base",
                    target=each.parents if each.is_suspect else "",
                    value=each.subject,
                    default=f"{each.date} {each.author}",
                )
                for each in repository.commits_between(course.repository, *course.values)
            ]
            changes.append(ChangeInfo(WORK_TREE, "today"))
            traits.uncommitted = repository.edited(course.repository)
        else:
            changes = [ChangeInfo(value, "value") for value in course.values[1:]]
        traits.baseline = f"at the good end, {course.good[:10] if course.repository else course.good},"
        traits.sizes, traits.patchers, traits.meanings = {}, [], {}
        traits.warms_up &= self._has_one_environment
        return Description(changes, description.traits, list(filter(None, map(self._original, description.watch))))

    def heard(self, imported: Imported) -> list[Imported | Note]:
        """Keeps of the imported files only those that came from no commit, since a commit never changes."""
        files = {own: content for path, content in imported.files.items() if (own := self._original(path))}
        kept = Imported(files, imported.modules, imported.interpreter) if self._has_one_environment else Imported(files)
        self._in_checkouts.update(*(Path(path).parts for path in imported.files if SCRATCH in path))
        if self.course.repository and (astray := self._astray(imported)):
            advice = "Put the checkout first with PYTHONPATH, such as PYTHONPATH=src, or install it with --build."
            return [kept, Note(f"{_NOT_THE_CHECKOUT} {astray}, but an installed one, at every commit. {advice}")]
        return [kept]

    def planner(self, view: JournalView) -> Planner | None:
        changes, problem = view.session.state.changes, view.problem
        if view.session.state.options.only or not changes:
            return None
        places = {change.id: place for place, change in enumerate(changes)}
        parents = [
            [place - 1] if change.kind == "value" else [places.get(each, GOOD) for each in change.target.split()]
            for place, change in enumerate(changes)
        ]
        suspects = mask_of(place for place, change in enumerate(changes) if change.kind in _SUSPECTS)
        return OrderedSearch(parents, suspects, problem.excluded, problem.repeat, problem.trusting)

    def amend(self, view: JournalView, job: Job[Any]) -> None:
        job.at = job.on[-1] if job.on else self.course.good
        super().amend(view, job)

    def as_of_today(self, view: JournalView, on: int) -> int:
        return view.session.mask([WORK_TREE]) if self.course.repository and on else highest(on)

    def rerun(self, changes: list[str]) -> Rerun:
        return self._rerun_at([WORK_TREE] if self.course.repository else changes[-1:])

    def rerun_trial(self, view: JournalView, on: int) -> Rerun:
        return self._rerun_at(view.session.ids(on)[-1:])

    def _rerun_at(self, place: list[str]) -> Rerun:
        course, rerun = self.course, super().rerun(place)  # type: ignore[safe-super]
        own = f"--commits={'..'.join(course.values)}" if course.repository else f"--along={','.join(course.values)}"
        return rerun._replace(words=[own, *([f"--build={course.build}"] if course.build else []), *rerun.words])

    def explain(self, view: JournalView, plan: Plan, result: Result) -> None:
        super().explain(view, plan, result)
        trials = view.session.history.trials
        for finding in (each for each in result.findings if each.minimal):
            changes = view.changes(on := view.session.mask(finding.changes))
            finding.first_bad = changes[0].kind
            finding.commits = [
                {"hash": each.id, "subject": each.value, "date": each.default[:10], "author": each.default[11:]}
                for each in changes
                if each.kind == "commit"
            ]
            skipped = (trials[number] for number in finding.proof if trials[number].on & on & ~highest(on))
            finding.stepped_round = list(dict.fromkeys(view.verdict(each).detail for each in skipped))
        if not result.findings:
            astray = [note for note in result.notes if note.startswith(_NOT_THE_CHECKOUT)]
            result.reason = " ".join(filter(None, [result.reason, *astray[:1]]))

    def beyond_a_pass(self, view: JournalView) -> str:
        if not view.traits.uncommitted:
            return ""
        return (
            f"Your uncommitted edits to {name_some(view.traits.uncommitted)} were not tried, since each trial runs a "
            "commit. Commit them and hunt again, or leave out --commits."
        )

    def _original(self, path: str) -> str | None:
        """Returns the user's file that a path stands for, or None if it came from a commit or a build."""
        if SCRATCH not in path:
            return path
        name = "/".join(path.partition(f"/{CHECKOUTS}/")[2].split("/")[2:])
        return os.path.join(root, name) if (root := self.course.repository) and name in self._untracked else None

    def _astray(self, imported: Imported) -> str:
        """Returns a file or a package of the project that was imported from outside the checkout, if there is one."""
        root = Path(self.course.repository)
        for inside in (self.course.inside(path) for path in imported.files if SCRATCH not in path):
            if inside and str(inside) not in self._untracked and inside.suffix == ".py":
                return str(inside)
        tops = (root, root / "src")
        own = (name for name in imported.modules if any((top / name / "__init__.py").exists() for top in tops))
        return next((name for name in own if not self.course.build and name not in self._in_checkouts), "")


@dataclass(frozen=True, kw_only=True)
class OrderedCommand(Ordered, Command):
    kind, is_checked = "ordered command", False

    def check(self, options: Options) -> None:
        if self.args:
            raise UsageError("--arg does not go with --commits or --along. Put it in the command.")
        if not (self.course.repository or any("{value}" in word for word in (*self.argv, self.course.build))):
            raise UsageError("With --along, put {value} in the command or in --build, where each value is to go.")
        super().check(options)

    def load(self, options: Options) -> Preloaded:
        from kbisect.workloads.ordered import child

        command = super().load(replace(options, may_lack_changes=True))
        return child.CommandAt(self.course, str(self.folder), cast(Any, command))

    def _cover_kernels(self, view: JournalView, coverage: Coverage) -> str:
        """Lists each of the command's kernels as held against the reference, which is the run at the good end."""
        coverage["kernels"] = against_the_reference(view.traits_as(CommandTraits))
        return ""

    def discovery(self, view: JournalView) -> RunTrial | None:
        job = super().discovery(view) if self.compare else None
        return job and replace(job, at=self.course.good)


@dataclass(frozen=True, kw_only=True)
class OrderedHuntFile(Ordered, HuntFile):
    compare: bool | None = option(None, in_repro=True, only_for="a command, or a hunt with --commits or --along")
    kind = "ordered file"

    def load(self, options: Options) -> Preloaded:
        from kbisect.workloads.ordered import child

        return child.OrderedHunt(self.course, self.cwd or ".", self.path, replace(options, may_lack_changes=True))

    def amend(self, view: JournalView, job: Job[Any]) -> None:
        super().amend(view, job)
        job.subject = job.at if view.traits.has_reference and not self.compare else self.course.good
