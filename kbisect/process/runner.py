"""What the engine asks of a runner, on this machine or on a cluster."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from kbisect.process.task import Task


def _ignore(*_: object) -> None:
    pass


@dataclass
class Hooks:
    note: Callable[[str], None] = _ignore  # something that the user should be told
    status: Callable[[str], None] = _ignore  # what is being waited for
    output: Callable[[bytes], None] = _ignore  # from templates
    source: Callable[[str, str], None] = _ignore  # a local file that was imported, and its hash
    packages: Callable[[list[str]], None] = _ignore
    waiting: Callable[[], None] = _ignore  # called during every wait; may raise to abandon it


class Runner(Protocol):
    scratch: Path  # jobs may leave things under it for later jobs
    warms_up: bool

    @property
    def slots(self) -> int:
        """How many trials run side by side unless the user says."""

    @property
    def machine(self) -> str:
        """What the workers are, in words. Results from two kinds are never mixed."""

    def start(self, task: Task) -> None: ...

    def run(self, task: Task) -> Task:
        """Start it, and wait for its end."""

    def cancel(self, task: Task) -> None: ...

    def pump(self, seconds: float) -> None:
        """Wait at most this long for something to happen, and deal with it."""

    def has(self, path: Path) -> bool:
        """Whether a job has left this in the scratch folder, and it is still there."""

    def discard(self, path: Path) -> None: ...

    def close(self) -> None: ...
