"""What the Python processes of a command report, a line of JSON each. `kbisect.instrument` writes them."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from msgspec import Struct

from kbisect import wire
from kbisect.model.rows import CompileStats
from kbisect.process.messages import Interpreter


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


class Summary(Event, tag="summary"):
    compile: CompileStats
    reads: list[str]
    files: list[str]
    packages: list[str]
    python: Interpreter


def read_events(path: Path, start: int = 0) -> tuple[list[Event], int]:
    """Those from this offset on, and the offset of the next."""
    events: list[Event] = []
    with suppress(OSError), path.open("rb") as file:
        file.seek(start)
        for line in file:
            start += len(line) * line.endswith(b"\n")
            with suppress(ValueError):
                events += wire.convert(
                    [json.loads(line)], list[Start | PhaseEntered | FlagSet | FlagArrived | Uncaught | Summary]
                )
    return events, start
