"""What one run of the workload showed."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from kbisect import wire
from kbisect.instrument.steering.decisions import Decision
from kbisect.model.divergence import Trace
from kbisect.model.rows import (
    CompileStats,
    GraphReport,
    KernelUse,
    Mismatch,
    Report,
    SiteRow,
    Steps,
    SuiteRow,
    WrittenFile,
)

# What a right replacement may well do, so long as the model does not mind: write to an input, or return another type.
SIDE_EFFECT = "wrong_result: side effect"
UNSTABLE_REFERENCE = "invalid: unstable reference"  # a run with no change on did not repeat it
UNMET = "invalid: unmet events"  # it lacks a call, a backward pass or an update that the reference made
BY_DESIGN = "invalid: by design"  # it was given other batches or settings than the reference
OTHER_DRAWS = "invalid: other random numbers"


class Status(StrEnum):
    """How a trial ended. `invalid` is neither a pass nor a failure."""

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
    """How a run ended, and all that shows it."""

    status: Status
    detail: str = ""
    signature: str = ""
    family: str = ""  # the signature without the message
    margin: float | None = None  # error or time over what is allowed; above 1 fails
    traceback: str = ""
    frames: list[Frame] = field(default_factory=list)  # outermost first
    mismatch: Mismatch = field(default_factory=Mismatch)
    idle: list[str] = field(default_factory=list)  # changes that were on and never ran
    values: list[int | float] | None = None  # numbers to judge against the baseline's
    reads: list[str] | None = None  # of a failing trial: the flags that torch read, on or off
    suites: list[SuiteRow] = field(default_factory=list)
    sites: list[SiteRow] = field(default_factory=list)  # of a shadow run
    report: Report = field(default_factory=Report)
    compile: CompileStats = field(default_factory=CompileStats)
    compared: int | None = None  # how many tensors were held against the reference's
    steps: Steps = field(default_factory=Steps)
    judged: Steps = field(default_factory=Steps)  # those of them that were held against the reference's
    not_finite: str = ""  # the first loss, gradient or weight that is not finite in the reference too
    kernels: list[KernelUse] = field(default_factory=list)  # of a census
    decisions: list[Decision] = field(default_factory=list)  # the compiler's, if they were asked for
    graph: GraphReport = field(default_factory=GraphReport)
    wrote: list[WrittenFile] = field(default_factory=list)  # by a command: the first few, the smallest first
    traces: list[Trace] = field(default_factory=list)  # of a diff: one for each process

    def __post_init__(self) -> None:
        if self.status != Status.PASS:
            self.signature = self.signature or self.status.value

    def of_the_reference_again(self, subject: str = "reference") -> "Verdict":
        """What it means when the run had no change on: nothing can be judged against such a reference."""
        if self.status == Status.PASS:
            return self
        reason = f"The {subject} disagrees with itself from run to run: {self.detail}"
        return Verdict(Status.INVALID, reason, UNSTABLE_REFERENCE, mismatch=self.mismatch)


@dataclass
class Trial:
    """A run, as the journal holds it."""

    number: int  # 0 for a step of an analysis, which runs less than the workload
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
    at: str = ""  # the commit or value, in an ordered hunt
    instrumented: bool = False  # its time and its graphs say nothing about the workload's
    set_aside: str = ""  # why this result is no evidence, if it is none
    in_turn: bool | None = None  # it began after the trial before it had ended, as a proof asks. Unknown in format 1

    def to_record(self) -> dict[str, Any]:
        on = self.on.to_bytes((self.on.bit_length() + 7) // 8, "little")
        return {**wire.to_builtins(self), "on": on}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Trial":
        return wire.convert(record | {"on": int.from_bytes(record["on"], "little")}, cls)
