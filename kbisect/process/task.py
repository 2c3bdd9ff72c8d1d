"""One job in one process, as the parent sees it."""

from collections.abc import Callable
from dataclasses import dataclass, field

from kbisect.model.trial import Verdict
from kbisect.wire import Message


@dataclass
class Limit:
    seconds: float  # from the end of loading
    loading: float
    compiling: float = 0.0  # more time, granted only while a compiler is at work


@dataclass(eq=False)
class Task:
    job: Message
    limit: Limit
    on_output: Callable[[bytes], None]
    environment: dict[str, str] = field(default_factory=dict)  # set before the interpreter starts
    clean: bool = False  # asked for; once ended, whether it was so

    phase: str = "load"
    seconds: float = 0.0  # since loading ended
    loading_seconds: float = 0.0
    answer: Message = field(default_factory=dict)
    progress: dict[str, Message] = field(default_factory=dict)
    verdict: Verdict | None = None
    ended: bool = False
    cancelled: bool = False
    lost: bool = False  # its template died, which says nothing about the job
