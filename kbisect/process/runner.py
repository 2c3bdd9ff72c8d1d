"""A task, which is one job in one process, and what the engine asks of the runner of tasks."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from kbisect.process.jobs import Job, JobState, Spec
from kbisect.process.messages import Notice

R = TypeVar("R")

THIS_MACHINE = "this machine"
SECONDS_A_POLL = 0.05


@dataclass
class Limit:
    """How long a job may take."""

    seconds: float  # from the end of loading
    loading: float
    compiling: float = 0.0  # more time, granted only while a compiler is at work
    stretch: float = 0.0  # if not 0, the most that one run of the user's code may take, compiling aside


@dataclass(eq=False)
class Task(JobState[R]):
    job: Job[R]
    limit: Limit
    on_output: Callable[[bytes], None] = lambda _: None
    variables: dict[str, str] = field(default_factory=dict)  # of the scheduler's choosing, such as which GPU

    __eq__, __hash__ = object.__eq__, object.__hash__


class Runner(ABC):
    machine = THIS_MACHINE  # what the workers are, in words. Results from two kinds are never mixed
    warms_up = False

    def __init__(
        self, spec: Spec, notify: Callable[[Notice], None] = lambda _: None, waiting: Callable[[], None] = lambda: None
    ) -> None:
        self.spec, self.notify = spec, notify
        self.waiting = waiting  # is called during every wait, and may raise to abandon it

    @property
    def slots(self) -> int:
        """How many trials run side by side unless the user says."""
        return 1

    @property
    def room(self) -> int:
        """How many trials the machine has so far shown room for, without one slowing the others much."""
        return 1

    def run(self, task: Task[R]) -> Task[R]:
        self.start(task)
        self.wait_for(task)
        return task

    def wait_for(self, task: Task[Any]) -> None:
        while not task.ended:
            self.waiting()
            self.pump(SECONDS_A_POLL)

    @abstractmethod
    def start(self, task: Task[Any]) -> None: ...

    @abstractmethod
    def cancel(self, task: Task[Any]) -> None: ...

    @abstractmethod
    def pump(self, seconds: float) -> None:
        """Waits at most this long for something to happen, and deals with it."""

    @abstractmethod
    def has(self, name: str) -> bool:
        """Returns whether a file that a job left in the scratch folder is still there."""

    @abstractmethod
    def discard(self, name: str) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
