"""What the engine tells its views."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from kbisect.model.result import Result
from kbisect.model.trial import Trial
from kbisect.process.messages import Note, Output, Preparing
from kbisect.process.runner import Task
from kbisect.search.model import Plan, Request


@dataclass(eq=False)
class RunningTrial:
    number: int  # 0 for a step of an analysis
    request: Request
    task: Task[Any]
    speculative: bool = False
    alone: bool = True  # nothing else has run beside it
    is_unasked: bool = False  # any trial beside it is kbisect's own choice
    killed: bool = False

    @property
    def on(self) -> int:
        return self.request.on

    @property
    def clock(self) -> "TrialClock":
        task, purpose = self.task, self.request.purpose
        return TrialClock(self.number, self.on, purpose, task.phase, round(task.seconds, 1), task.limit.seconds)

    def answers(self, request: Request) -> bool:
        mine = self.request
        is_alike = (mine.on, mine.variant, mine.in_turn) == (request.on, request.variant, request.in_turn)
        return is_alike and mine.clean >= request.clean


class TrialClock(NamedTuple):
    """How far a running trial has come."""

    number: int
    on: int
    purpose: str
    phase: str
    seconds: float
    limit: float


class Activity(NamedTuple):
    """What the engine is doing at this moment."""

    is_searching: bool = False
    awaiting: Trial | None = None  # needs a verdict from a person
    running: tuple[TrialClock, ...] = ()


@dataclass
class Planned:
    plan: Plan
    result: Result


@dataclass
class Started:
    number: int


@dataclass
class Finished:
    trial: Trial


@dataclass
class Halted:
    """Bad input has stopped the hunt, which can go on once that is mended."""

    message: str


Event = Activity | Note | Preparing | Planned | Started | Output | Finished | Halted
