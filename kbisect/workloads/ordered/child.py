"""The workload at one commit or value. Each job loads it anew, since no two of them need have the same source."""

import dataclasses
import importlib
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path

from kbisect.execution.loader import load_hunt
from kbisect.model.options import Options
from kbisect.process.jobs import LoadedWorkload, Preloaded, Worker
from kbisect.process.messages import Note
from kbisect.workloads.ordered.checkouts import Checkout, Course
from kbisect.workloads.script.child import LoadedCommand


@dataclass
class CommandAt(Preloaded):
    course: Course
    cwd: str
    command: LoadedCommand

    def warm_up(self, worker: Worker) -> bool:
        return self.command.warm_up(worker)

    def for_job(self, worker: Worker) -> LoadedWorkload:
        command, has_torch = self.command, "torch" in sys.modules
        checkout = _entered(self.course, self.cwd, worker, [os.path.join(self.cwd, word) for word in command.argv])
        words = map(checkout.filled, command.argv)
        argv = [checkout.counterpart(word) if os.path.isabs(word) else word for word in words]
        if os.sep in argv[0] and not os.path.exists(argv[0]):  # such as the Python of an ignored environment
            argv[0] = os.path.join(self.cwd, argv[0])
        if has_torch:  # as in the probe, within the command's process
            _match_calls_by_shape()
        reset = command.reset and checkout.filled(command.reset, shlex.quote)
        return _CommandAt(**vars(dataclasses.replace(command, argv=argv, reset=reset)))


class _CommandAt(LoadedCommand):
    _has_given_changes = True  # so its own swaps and flags stay as they are
    _keeps_swaps = True

    @property
    def _may_compare(self) -> bool:
        return bool(self.compare)


@dataclass
class OrderedHunt(Preloaded):
    course: Course
    cwd: str
    path: str
    options: Options

    def __post_init__(self) -> None:
        if not self.course.build:  # a build may install another torch, so none is imported before it
            importlib.import_module("kbisect.workloads.ordered.hunt_at")

    def warm_up(self, worker: Worker) -> bool:
        return bool(self.course.build)

    def for_job(self, worker: Worker) -> LoadedWorkload:
        job, checkout = worker.job, _entered(self.course, self.cwd, worker, [self.path])
        hunt = load_hunt(path := Path(checkout.counterpart(self.path)))
        from kbisect.workloads.ordered.hunt_at import HuntAt

        _match_calls_by_shape()
        worker.was_loaded = job.at in ("", job.subject)  # or else a baseline to time it against is another version
        return HuntAt(hunt, path, self.options).for_job(worker)


def _entered(course: Course, cwd: str, worker: Worker, named: list[str]) -> Checkout:
    value, before = worker.job.at or worker.job.subject or course.good, os.environ.get("PYTHONPATH", "")
    checkout = Checkout(course, value, worker.scratch, cwd, lambda text: worker.reporter.send(Note(text)))
    checkout.enter(named)
    # This interpreter has read PYTHONPATH already, so the same entries are moved in sys.path.
    entries = zip(before.split(os.pathsep), os.environ.get("PYTHONPATH", "").split(os.pathsep), strict=False)
    moved = {os.path.normpath(os.path.join(cwd, old)): new for old, new in entries if before and old != new}
    sys.path[:] = [moved.get(entry, entry) for entry in sys.path]
    return checkout


def _match_calls_by_shape() -> None:
    from kbisect.execution.lockstep import Lockstep

    Lockstep.spans_versions = True
