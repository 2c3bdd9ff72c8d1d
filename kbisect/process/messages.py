"""What a worker says, and what a runner passes on."""

from typing import Generic, TypeVar

from msgspec import Struct

from kbisect.instrument.steering.decisions import Decision
from kbisect.model.trial import Verdict

R = TypeVar("R")


class Message(Struct, tag=True, omit_defaults=True):
    pass


class Note(Message):
    """Something that the user should be told."""

    text: str


class Preparing(Message):
    """Slow work before a trial. Empty text means that it is over."""

    text: str


class Output(Message):
    trial: int | None  # None for loading and the reference
    data: bytes


class Interpreter(Struct):
    """A Python other than kbisect's own."""

    version: str
    path: list[str]


class Imported(Message):
    """What a result depends on."""

    files: dict[str, str] = {}  # the user's own, each with its hash
    modules: list[str] = []
    interpreter: Interpreter | None = None


Notice = Note | Preparing | Output | Imported


class Phase(Message):
    name: str


class Stack(Message):
    places: list[tuple[str, int, str]]


class Progress(Message):
    """What is known so far of one part of a job. It stands even if the job dies, and the job's clock starts anew."""

    key: str
    verdict: Verdict
    running: str = ""  # what is under way, and so to blame if the job dies
    seconds: float | None = None


class Decided(Message):
    """The compiler is about to do this."""

    decision: Decision


class Wrote(Message):
    """The files that a command has written, by their paths."""

    files: dict[str, bytes]


class Fallback(Message):
    """The verdict that stands if the job dies in the checks that follow, which only warn."""

    verdict: Verdict


class Done(Message, Generic[R]):
    """A job's last word: its reply, or else its error."""

    reply: R | None = None
    error: Verdict | None = None
    refusal: str = ""  # the error is bad input, and this says so
    trouble: str = ""
    is_fault: bool = False  # the trouble is a bug in kbisect
    is_template: bool = False
    used_caches: bool = False
    would_gain_from_warm_up: bool = False
    libraries: list[str] = []  # what a reference imported, and its template had not


class Forked(Message):
    pid: int


class Exited(Message):
    pid: int
    code: int
