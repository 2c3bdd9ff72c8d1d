"""What a worker can be asked to do, and what it needs of a workload: its source and its loaded half.

The parent makes a job, and the worker calls its `perform`, whose return annotation is the type of the reply.
"""

import copy
import functools
import hashlib
import typing
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, Self, TypeVar, cast

from kbisect import wire
from kbisect.instrument.steering.decisions import Decision, Steering
from kbisect.model import secrets
from kbisect.model.changes import ChangeInfo
from kbisect.model.divergence import Focus
from kbisect.model.options import Options
from kbisect.model.places import CAUGHT, python_calling
from kbisect.model.traits import Traits
from kbisect.model.trial import Verdict
from kbisect.process.messages import Progress, Reporter
from kbisect.wire import Tagged

R = TypeVar("R")
T = TypeVar("T")
_Scope = Callable[[], AbstractContextManager[Any]]


@dataclass(kw_only=True)
class JobState(Generic[R]):
    """How far a job has come, or how it ended."""

    clean: bool = False  # a clean process is asked for; once the job has ended, whether it had one
    phase: str = "load"
    seconds: float = 0.0  # since loading ended
    loading_seconds: float = 0.0
    progress: dict[str, Progress] = field(default_factory=dict)
    decisions: dict[str, Decision] = field(default_factory=dict)  # the compiler's, by key
    reply: R | None = None
    verdict: Verdict | None = None  # the reply if that is one, or else how the job failed
    refusal: str = ""
    trouble: str = ""  # what went wrong in kbisect's own work, which says nothing about the job
    is_fault: bool = False  # that trouble is a bug in kbisect
    files: dict[str, bytes] = field(default_factory=dict)  # what a command wrote
    ended: bool = False
    cancelled: bool = False
    lost: bool = False  # its template died, which says nothing about the job


@dataclass(frozen=True)
class Replay:
    """A step that has been caught, which a job runs in the place of the script's first."""

    step: int
    session: str  # the folder
    samples: list[int] | None = None  # the rows of its batch to keep, or None for all

    @property
    def folder(self) -> Path:
        return Path(self.session, CAUGHT, f"step-{self.step}")

    def file(self, rank: int) -> Path:
        return self.folder / f"rank-{rank}.pt"


@dataclass(kw_only=True)
class Job(ABC, Generic[R]):
    on: list[str] = field(default_factory=list)  # the ids of the changes
    environment: dict[str, str] = field(default_factory=dict)  # their variables
    subject: str = ""  # which model, where a workload has several
    at: str = ""  # which commit or value, in an ordered hunt
    sizes: dict[str, int] = field(default_factory=dict)  # in the place of the hunt's own
    leaves: str = ""  # a file that it leaves in the scratch folder for later jobs
    needs: str = ""  # one that an earlier job left
    steering: Steering = field(default_factory=Steering)
    focus: Focus | None = None  # of a diff, which has a reference of its own
    replay: Replay | None = None
    until: int | None = None  # it ends after this many steps, although the workload makes more
    is_followed: bool = False  # a template imports libraries as this job does, and so is ready when it ends

    is_trial: ClassVar[bool] = True  # runs the whole workload, and so gets a number and a log
    is_instrumented: ClassVar[bool] = False
    compiles: ClassVar[bool] = False  # it may use torch.compile
    slowdown: ClassVar[float] = 1.0
    reads_reference: ClassVar[bool] = False
    writes_reference: ClassVar[bool] = False

    @abstractmethod
    def perform(self, worker: "Worker") -> R:
        """Does the job, in the worker. Import what needs torch here, and not at the top of the module."""

    def trials(self, state: JobState[R]) -> list[tuple[list[str], JobState[R]]]:
        """Returns the trials that the parent records for the ended job, each with the changes that were on."""
        return [(self.on, state)]

    @property
    def is_retried(self) -> bool:
        """Whether the job runs again after running out of time or memory, for which it may not be to blame."""
        return not self.is_instrumented

    @property
    def trial_count(self) -> int:
        return int(self.is_trial)

    def tracer(self, worker: "Worker", process: str) -> Callable[..., Any] | None:
        """Returns a function that makes the job's head from a tape, criteria and the usual head's class, or None."""
        return None

    @property
    def is_shrunk(self) -> bool:
        """Whether it runs on less than the workload's own inputs."""
        return bool(self.sizes or (self.replay and self.replay.samples))

    def cut_to(self, trials: int) -> Self:
        return self

    @property
    def reference(self) -> str:
        """The file name of the reference that judges this job."""
        about = [self.subject, self.sizes, self.focus and [self.focus.suite, self.focus.steps], self.replay]
        return f"reference-{hashlib.sha256(ascii(about).encode()).hexdigest()[:12]}"

    @classmethod
    @functools.cache
    def reply_type(cls) -> Any:
        return typing.get_type_hints(cls.perform)["return"]


@dataclass
class Description:
    changes: list[ChangeInfo]
    traits: Tagged[Traits]
    watch: list[str]  # files that results depend on although they are never imported


@dataclass(kw_only=True)
class Describe(Job[Description]):
    def perform(self, worker: "Worker") -> Description:
        return worker.workload.describe(worker)


@dataclass(kw_only=True)
class RunTrial(Job[Verdict]):
    parts: list[str] | None = None  # compile these modules, and not the whole
    binds_pieces: bool = True  # or only call the patch functions
    is_timed: bool = False
    warm_up: int | None = None  # calls before it is timed
    rounds: int | None = None  # of timing, in the place of as many as it takes
    measures: bool = False  # report the absolute errors
    counts_steps: bool = False
    keeps_step: bool = False  # it is kept in step with a reference, although the workload has none as a rule

    reads_reference = compiles = True

    def perform(self, worker: "Worker") -> Verdict:
        return worker.workload.trial(self, worker)


@dataclass(kw_only=True)
class ComputeReference(Job[str]):
    writes_reference = True

    def perform(self, worker: "Worker") -> str:
        return worker.workload.reference(worker)


@dataclass
class Calibration:
    failed: list[str] = field(default_factory=list)  # the tensors for which float64 gave another result
    has_ties: bool = False  # rounding could flip some choice


@dataclass(kw_only=True)
class Calibrate(Job[Calibration]):
    whole: bool = False  # widen all weights first, for layers that check types in Python
    nudges: bool = False  # no run in float64, but one in which each op rounds otherwise
    flip: int = 0  # 1 or -1: no run in float64, but one with the near-ties pushed this way

    writes_reference = True

    def perform(self, worker: "Worker") -> Calibration:
        return worker.workload.calibrate(self, worker)


class Interposition(Protocol):
    """What stands at each swap for one run, in the place of the replacement."""

    model: Any  # the whole model, if the hunt says how that is judged

    @property
    def verdict(self) -> Verdict: ...

    def interpose(
        self, change_id: str, original: Callable[..., Any], replacement: Callable[..., Any]
    ) -> Callable[..., Any]: ...

    def running(self, lifted: _Scope, aside: _Scope) -> AbstractContextManager[Any]:
        """Returns the context that is held round the workload.

        Within `lifted`, no function is swapped. What runs within `aside` is no step of the workload's, and no
        checkpoint sees it.
        """


@dataclass(kw_only=True)
class Interposed(Job[Verdict]):
    """An eager run of the workload with something at each swap that is on."""

    has_backward: bool = False  # the workload has been seen to make backward passes

    is_instrumented = True

    @abstractmethod
    def interposition(self, worker: "Worker") -> Interposition:
        """Returns what stands at each swap. It is called in the process that runs the user's code."""

    def perform(self, worker: "Worker") -> Verdict:
        return worker.workload.interposed(self, worker)


class Preloaded(ABC):
    """What a template loads once, and each job inherits."""

    @abstractmethod
    def for_job(self, worker: "Worker") -> "LoadedWorkload": ...

    def warm_up(self, worker: "Worker") -> bool:
        """Does a template's slow work, once. Returns False to ask for the usual instead: one small compile."""
        return False

    def import_along(self, worker: "Worker") -> None:  # noqa: B027
        """Does as much of that as a run in progress has shown to be needed. `worker.job.needs` tells of that run."""


class LoadedWorkload(Preloaded):
    """The child's half of a workload."""

    def for_job(self, worker: "Worker") -> "LoadedWorkload":
        self.adapt(worker)
        return self

    def adapt(self, worker: "Worker") -> None:
        """Gets the workload ready for the worker's job."""

    @abstractmethod
    def describe(self, worker: "Worker") -> Description: ...

    @abstractmethod
    def trial(self, job: RunTrial, worker: "Worker") -> Verdict: ...

    def interposed(self, job: Interposed, worker: "Worker") -> Verdict:
        """Runs the workload with the job's interposition. Only a workload with swaps is asked."""
        raise NotImplementedError

    def reference(self, worker: "Worker") -> str:
        """Saves the reference in `worker.reference` and returns its device's type, if `Traits.has_reference`."""
        raise NotImplementedError

    def calibrate(self, job: Calibrate, worker: "Worker") -> Calibration:
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class Source(ABC):
    """Where a workload comes from: all that a worker needs in order to load it."""

    cwd: str | None = None

    starts_interpreter: ClassVar[bool] = False  # in each trial, so that variables need no template of their own
    has_two_sources: ClassVar[bool] = False  # a trial may run other code than its reference, and not only swaps
    is_checked: ClassVar[bool] = False  # its kernels that have no original can be checked
    is_steerable: ClassVar[bool] = False  # a plain `RunTrial` runs it, and so can steer its compiler

    @property
    @abstractmethod
    def folder(self) -> Path:
        """Where the session's relative paths start."""

    @property
    def files(self) -> list[Path]:
        """The files and folders that the source names, the main one first."""
        return []

    @property
    def shipped(self) -> list[Path]:
        """The folders that another machine needs."""
        return [self.folder, *(path if path.is_dir() else path.parent for path in self.files)]

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables of the templates, for a source that `starts_interpreter`."""
        return {}

    @abstractmethod
    def load(self, options: Options) -> Preloaded:
        """Loads the workload, in the worker. Import the child's half here."""


@dataclass
class Spec:
    """The hunt that a runner's jobs are about."""

    source: Tagged[Source]
    options: Options
    traits: Tagged[Traits]

    @classmethod
    def of(cls, source: Source, options: Options, traits: Traits) -> Self:
        # A spec is sent with every job, so `only` is cut down from perhaps thousands of sets to the names in them.
        names = list(dict.fromkeys(typed for exact in options.only for typed in exact))
        return cls(Tagged(source), replace(options, only=[names] if options.only else []), Tagged(traits))


@dataclass
class Order:
    """All that a newly forked process is told."""

    job: Tagged[Job[Any]]
    spec: Spec
    folder: str  # its own, within the scratch folder
    cache: str
    toolchain: str
    variables: dict[str, str]  # to set before the job
    ambient: dict[str, str | None]  # what the job's variables would be with no change on


class Worker:
    """A job's view of the process that it runs in."""

    _loaded: ClassVar[Preloaded | None] = None  # inherited from the template

    def __init__(self, order: Order, reporter: Reporter) -> None:
        self.order, self.reporter, self.job = order, reporter, order.job.value
        self.folder = Path(order.folder)
        self.scratch = self.folder.parent
        self.reference = self.scratch / self.job.reference
        self.was_loaded = Worker._loaded is not None

    def load(self) -> Preloaded:
        if Worker._loaded is None:
            spec = self.order.spec
            secrets.learn_changes(spec.options.env)
            secrets.learn(wire.to_builtins(spec.source.value))  # or a message might quote half of a secret
            Worker._loaded = spec.source.value.load(spec.options)
        return Worker._loaded

    @functools.cached_property
    def workload(self) -> LoadedWorkload:
        return self.load().for_job(self)

    def workload_as(self, kind: Callable[..., T]) -> T:
        """Returns the workload, which must be a `kind`. That class is typed as a callable, so it may be abstract."""
        assert isinstance(self.workload, cast(type, kind))
        return cast(T, self.workload)

    def traits_as(self, kind: type[T]) -> T:
        traits = self.order.spec.traits.value
        assert isinstance(traits, kind)
        return traits

    def standalone(self, job: Job[Any]) -> list[str]:
        """Returns the command that does another job, with this one's changes and model, in a new interpreter."""
        order, own = copy.copy(self.order), self.job
        order.job = Tagged(replace(job, on=own.on, subject=own.subject, sizes=own.sizes))
        (path := self.folder / "order").write_bytes(wire.pack(order))
        return python_calling("kbisect.process.child.standalone", str(path))
