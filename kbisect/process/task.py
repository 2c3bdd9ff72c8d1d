"""One job in one process, as the parent sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from kbisect.process.jobs import Job, JobState

R = TypeVar("R")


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
