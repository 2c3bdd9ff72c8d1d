"""What the Python processes of a command report, a line of JSON each. `kbisect.instrument` writes them."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from kbisect import wire
from kbisect.model.rows import CompileStats
from kbisect.model.trial import Verdict
from kbisect.process.messages import Decided, Interpreter, Note, Phase, Progress


class Event(Struct):
    pid: int
    time: float
    rank: str | None


class Start(Event, tag="start"):
    pass


class PhaseEntered(Event, tag="phase"):
    phase: str


class FlagSet(Event, tag="flag"):
    module: str
    key: str
    entry: str | int | None
    value: str
    default: str


class FlagArrived(Event, tag="arrived"):
    name: str


class Uncaught(Event, tag="error"):
    chain: list[dict[str, Any]]
    test: str = ""  # under pytest
    tracker: str = ""  # the package in which it arose, if kbisect has switched that off
    is_own: bool = False  # it is a fault in kbisect


class Unprobed(Event, tag="unprobed"):
    why: str


class Ended(Event, tag="ended"):
    """kbisect's own last line after the first run."""

    passed: bool
    detail: str = ""
    signature: str = ""


class Trouble(Event, tag="trouble"):
    why: str
    is_fault: bool = False


class VariableSet(Event, tag="variable"):
    """The first that the user's own code sets. A library that is imported later may read it."""

    imported: list[str]


class Said(Event, tag="said"):
    """A worker's message, from a process that has no channel of its own."""

    message: Phase | Progress | Note | Decided


class FoundSwap(Struct):
    kernel: str
    what: str
    original: str
    replacement: str
    watched: list[str]
    is_single_call: bool
    why_stuck: str
    defined_at: tuple[str, int] | None
    assigned: tuple[str, str]  # the name that was assigned to, and the package of what it was given
    is_users: bool = False
    made_at: tuple[str, int] | None = None


class SwapRan(Event, tag="swap"):
    """In the first run, just before a swap first runs, which it may not outlive."""

    swap: FoundSwap


class StepReached(Event, tag="step"):
    """In the first run, now and then, so that it is known how far one that was killed had come."""

    step: int
    is_training: bool
    is_finite: bool = True


class Probed(Event, tag="probed"):
    """The probe's last word."""

    verdict: Verdict
    ran: list[str] = []
    was_cut: bool = False  # by --steps
    has_ties: bool = False
    was_ended: bool = False  # kbisect ended the process, which other ranks may take for a failure
    process: str = ""  # the name of its tape
    idle: list[FoundSwap] = []  # the patches that never ran. Of the first run, like all that follows
    watched: list[str] = []  # the libraries' modules in which a class that is no module has been rebound
    libraries: list[str] = []
    is_library_aliased: bool = False  # a library imports what has been rebound, so no template may import it
    is_sharded: bool = False  # it trains weights of which each rank holds a part
    draws: bool = False  # random numbers, inside a call of a model


class Summary(Event, tag="summary"):
    compile: CompileStats
    reads: list[str]
    files: list[str]
    packages: list[str]
    python: Interpreter
    trackers: list[str]


AnyEvent = (
    Start
    | PhaseEntered
    | FlagSet
    | FlagArrived
    | Uncaught
    | Summary
    | Unprobed
    | Trouble
    | Ended
    | VariableSet
    | Said
    | SwapRan
    | StepReached
    | Probed
)


def read_events(path: Path, start: int = 0) -> tuple[list[Event], int]:
    """Those from this offset on, and the offset of the next."""
    events: list[Event] = []
    with suppress(OSError), path.open("rb") as file:
        file.seek(start)
        for line in file:
            start += len(line) * line.endswith(b"\n")
            with suppress(ValueError):
                events += wire.convert([json.loads(line)], list[AnyEvent])
    return events, start
