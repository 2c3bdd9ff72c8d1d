"""What the Python processes of a command report, a line of JSON each. `kbisect.instrument` writes them."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from kbisect import wire
from kbisect.model.ranks import RankWeights
from kbisect.model.trial import CompileStats, Verdict
from kbisect.process.messages import Decided, Interpreter, Note, Phase, Progress


class ProcessEvent(Struct):
    pid: int
    time: float
    rank: str | None


class ProcessStarted(ProcessEvent, tag="start"):
    pass


class Joined(ProcessEvent, tag="joined"):
    """The process has become a rank of a process group."""

    size: int


class OwnOutput(ProcessEvent, tag="output"):
    """A rank waits to write its output to this pipe, in the trial's folder."""

    name: str


class PhaseEntered(ProcessEvent, tag="phase"):
    phase: str


class FlagSet(ProcessEvent, tag="flag"):
    module: str
    key: str
    entry: str | int | None
    value: str
    default: str


class FlagArrived(ProcessEvent, tag="arrived"):
    name: str


class Uncaught(ProcessEvent, tag="error"):
    chain: list[dict[str, Any]]
    test: str = ""  # under pytest
    tracker: str = ""  # the package in which it arose, if kbisect has switched that off
    is_own: bool = False  # it is a fault in kbisect


class Unprobed(ProcessEvent, tag="unprobed"):
    why: str


class RunEnded(ProcessEvent, tag="ended"):
    """How the first run ended. kbisect itself writes this last line."""

    passed: bool
    detail: str = ""
    signature: str = ""


class Trouble(ProcessEvent, tag="trouble"):
    why: str
    is_fault: bool = False


class VariableSet(ProcessEvent, tag="variable"):
    """The first environment variable that the user's own code sets. A library that is imported later may read it."""

    imported: list[str]


class Importable(ProcessEvent, tag="importable"):
    """A library that a template may import now: torch once the first run begins to, and any other once it has done so.

    Such a library may build or fetch something at its first import, which two processes must not do at once.
    """

    name: str


class Said(ProcessEvent, tag="said"):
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
    is_reference: bool = False
    is_stock: bool = False
    is_site: bool = False  # it is a module's forward
    class_name: str = ""  # dotted, of a class that is no module


class SwapRan(ProcessEvent, tag="swap"):
    """A swap that the first run uses. It is sent before the swap's first call, which may kill the run."""

    swap: FoundSwap


class StepReached(ProcessEvent, tag="step"):
    """A step of the first run, sent now and then so that it is known how far a run that was killed had come."""

    step: int
    is_training: bool
    is_finite: bool = True


class Probed(ProcessEvent, tag="probed"):
    """What the probe found in one process, sent as it ends."""

    verdict: Verdict
    ran: list[str] = []
    was_cut: bool = False  # by --steps
    has_ties: bool = False
    was_ended: bool = False  # kbisect ended the process, which other ranks may take for a failure
    process: str = ""  # the name of its tape
    is_in_another_layout: bool = False  # it has been judged by the tapes of all the reference's ranks
    loss: float | None = None  # of a step that is replayed
    gradient_norm: float | None = None
    weights: RankWeights | None = None  # in the run of the checks
    # Only the first run fills in the rest.
    idle: list[FoundSwap] = []  # the patches that never ran
    watched: list[str] = []  # the libraries' modules in which a class that is no module has been rebound
    libraries: list[str] = []
    is_library_aliased: bool = False  # a library imports what has been rebound, so no template may import it
    draws: bool = False  # random numbers, inside a call of a model


class Summary(ProcessEvent, tag="summary"):
    compile: CompileStats
    reads: list[str]
    files: list[str]
    packages: list[str]
    python: Interpreter
    trackers: list[str]


AnyEvent = (
    ProcessStarted
    | Joined
    | OwnOutput
    | PhaseEntered
    | FlagSet
    | FlagArrived
    | Uncaught
    | Summary
    | Unprobed
    | Trouble
    | RunEnded
    | VariableSet
    | Importable
    | Said
    | SwapRan
    | StepReached
    | Probed
)


def read_events(path: Path, start: int = 0) -> tuple[list[ProcessEvent], int]:
    """Returns the events from this offset on, and the offset of the next."""
    events: list[ProcessEvent] = []
    with suppress(OSError), path.open("rb") as file:
        file.seek(start)
        for line in file:
            if not line.endswith(b"\n"):  # it is still being written
                break
            start += len(line)
            with suppress(ValueError):
                events += wire.convert([json.loads(line)], list[AnyEvent])
    return events, start
