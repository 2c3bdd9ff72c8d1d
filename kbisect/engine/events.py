"""What the engine tells its views."""

from dataclasses import dataclass
from typing import Any

from kbisect.model.result import Result
from kbisect.model.trial import Trial
from kbisect.process.messages import Note, Output, Preparing
from kbisect.process.task import Task
from kbisect.search.model import Plan, Request


@dataclass(eq=False)
class RunningTrial:
    number: int  # 0 for a step of an analysis
    request: Request
    task: Task[Any]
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
        is_alike = (mine.on, mine.variant, mine.in_turn) == (request.on, request.variant, request.in_turn)
        return is_alike and mine.clean >= request.clean


@dataclass
class Planned:
    plan: Plan
    result: Result


@dataclass
class Started:
    trial: RunningTrial


@dataclass
class Finished:
    trial: Trial


@dataclass
class Halted:
    """Bad input stopped the hunt. It can go on once that is mended."""

    message: str


__all__ = ["Event", "Finished", "Halted", "Note", "Output", "Planned", "Preparing", "RunningTrial", "Started"]

Event = Note | Preparing | Planned | Started | Output | Finished | Halted
