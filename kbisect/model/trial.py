"""What one run of the workload showed."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from kbisect.model.plain import from_plain, to_plain

# What a right replacement may well do, so long as the model does not mind: write to an input, or return another type.
SIDE_EFFECT = "wrong_result: side effect"


class Status(StrEnum):
    PASS = "pass"
    WRONG_RESULT = "wrong_result"
    WRONG_GRADIENT = "wrong_gradient"
    EXCEPTION = "exception"
    COMPILE_ERROR = "compile_error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out_of_memory"
    SLOW = "slow"
    INVALID = "invalid"

    @property
    def failed(self) -> bool:
        return self not in (Status.PASS, Status.INVALID)

    @property
    def words(self) -> str:
        return self.replace("_", " ")


class Frame(NamedTuple):
    path: str
    line: int
    function: str
    source: str
    mine: bool  # in the user's code, not in a library


@dataclass
class Verdict:
    status: Status
    detail: str = ""
    signature: str = ""
    family: str = ""  # the signature without the message
    margin: float | None = None  # error or time over what is allowed; above 1 fails
    traceback: str = ""
    frames: list[Frame] = field(default_factory=list)  # outermost first
    mismatch: dict[str, Any] = field(default_factory=dict)  # which tensor, how wrong, and where
    idle: list[str] = field(default_factory=list)  # changes that were on and never ran
    values: list[float] | None = None  # numbers to judge against the baseline's
    reads: list[str] | None = None  # of a failing trial: the flags that torch read, on or off
    suites: list[dict[str, Any]] = field(default_factory=list)  # how each input suite went
    sites: list[dict[str, Any]] = field(default_factory=list)  # of a shadow run: how each change did by itself
    report: dict[str, Any] = field(default_factory=dict)  # differences, times and the profile, where asked for
    compile: dict[str, Any] = field(default_factory=dict)  # compiles, graphs, breaks and fallbacks

    def __post_init__(self) -> None:
        self.status = Status(self.status)
        self.frames = [Frame(*frame) for frame in self.frames]
        if self.status != Status.PASS:
            self.signature = self.signature or self.status.value


@dataclass
class Trial:
    number: int
    on: int  # a bit for each change in the session's list
    verdict: Verdict
    phase: str = ""
    purpose: str = ""
    seconds: float = 0.0
    timeout: float | None = None
    fingerprint: str = ""
    clean: bool = True  # no warm-up and no shared cache stood behind it
    speculative: bool = False  # run ahead of the search; counts only once adopted
    variant: str = ""  # run otherwise than the hunt says, to answer a side question
    set_aside: str = ""  # why this result is no evidence, if it is none

    def to_record(self) -> dict[str, Any]:
        on = self.on.to_bytes((self.on.bit_length() + 7) // 8, "little")
        return {**to_plain(self), "on": on, "verdict": to_plain(self.verdict)}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Trial":
        on = int.from_bytes(record["on"], "little")
        return from_plain(cls, {**record, "on": on, "verdict": from_plain(Verdict, record["verdict"])})
