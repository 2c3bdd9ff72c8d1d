"""What the cluster's runner and a slot say to each other. Both speak of the user's own paths."""

from typing import Any, Generic, TypeVar

from kbisect.process.jobs import Job, JobState, Spec
from kbisect.process.messages import Message
from kbisect.process.runner import Limit
from kbisect.wire import Tagged

R = TypeVar("R")

Recipe = list[tuple[Tagged[Job[Any]], Limit]]  # the jobs that make a reference


class Setup(Message):
    spec: Spec
    roots: list[str]
    search_path: list[str]
    environment: dict[str, str]


class Start(Message):
    job: Tagged[Job[Any]]
    spec: Spec
    limit: Limit
    clean: bool
    warms_up: bool
    first: Recipe  # what another slot has computed for itself already


class Update(Message):
    cancelled: bool
    limit: Limit


class Discard(Message):
    name: str


class Clock(Message):
    phase: str
    seconds: float


class Printed(Message):
    data: bytes


class Ended(Message, Generic[R]):
    state: JobState[R]
    warms_up: bool


class Broken(Message):
    reason: str
