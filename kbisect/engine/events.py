"""What the engine tells its views."""

from dataclasses import dataclass

from kbisect.model.result import Result
from kbisect.model.trial import Trial
from kbisect.process.task import Task
from kbisect.search.model import Plan, Request


@dataclass(eq=False)
class RunningTrial:
    """A trial in flight."""

    number: int
    request: Request
    task: Task
    speculative: bool = False
    alone: bool = True  # nothing else has run beside it
    killed: bool = False

    @property
    def on(self) -> int:
        return self.request.on

    @property
    def purpose(self) -> str:
        return self.request.purpose

    def answers(self, request: Request) -> bool:
        mine = self.request
        return (mine.on, mine.variant) == (request.on, request.variant) and mine.clean >= request.clean


@dataclass
class Note:
    text: str


@dataclass
class Preparing:
    """Slow work before a trial. Empty text means that it is over."""

    text: str


@dataclass
class Planned:
    plan: Plan
    result: Result


@dataclass
class Started:
    attempt: RunningTrial


@dataclass
class Output:
    trial: int | None  # None for loading and the reference
    data: bytes


@dataclass
class Finished:
    trial: Trial


@dataclass
class Halted:
    """Bad input stopped the hunt. It can go on once that is mended."""

    message: str


Event = Note | Preparing | Planned | Started | Output | Finished | Halted
