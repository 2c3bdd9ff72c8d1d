"""What the engine asks of a runner, on this machine or on a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, TypeVar

from kbisect.process.jobs import Spec
from kbisect.process.messages import Notice
from kbisect.process.task import Task

R = TypeVar("R")

THIS_MACHINE = "this machine"
_SECONDS_A_POLL = 0.05


class Runner(ABC):
    machine = THIS_MACHINE  # what the workers are, in words. Results from two kinds are never mixed
    warms_up = False

    def __init__(
        self, spec: Spec, notify: Callable[[Notice], None] = lambda _: None, waiting: Callable[[], None] = lambda: None
    ) -> None:
        """`waiting` is called during every wait, and may raise to abandon it."""
        self.spec, self.notify, self.waiting = spec, notify, waiting

    @property
    def slots(self) -> int:
        """How many trials run side by side unless the user says."""
        return 1

    def run(self, task: Task[R]) -> Task[R]:
        self.start(task)
        self.wait_for(task)
        return task

    def wait_for(self, task: Task[Any]) -> None:
        while not task.ended:
            self.waiting()
            self.pump(_SECONDS_A_POLL)

    @abstractmethod
    def start(self, task: Task[Any]) -> None: ...

    @abstractmethod
    def cancel(self, task: Task[Any]) -> None: ...

    @abstractmethod
    def pump(self, seconds: float) -> None:
        """Wait at most this long for something to happen, and deal with it."""

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether a job has left this in the scratch folder, and it is still there."""

    @abstractmethod
    def discard(self, name: str) -> None: ...

    @abstractmethod
    def close(self) -> None: ...
