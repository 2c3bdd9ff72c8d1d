"""What one run of the workload showed. Its measurements are dicts, since most go into the JSON result as they are."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, NotRequired, Required, TypedDict

from kbisect import wire
from kbisect.instrument.steering.decisions import Decision
from kbisect.model.divergence import Trace

# What a right replacement may well do, so long as the model does not mind: write to an input, or return another type.
SIDE_EFFECT = "wrong_result: side effect"
UNSTABLE_REFERENCE = "invalid: unstable reference"  # a run with no change on did not repeat it
UNMET = "invalid: unmet events"  # it lacks a call, a backward pass or an update that the reference made
BY_DESIGN = "invalid: by design"  # it was given other batches or settings than the reference
REJECTED = "invalid: rejected"  # a mix of two commands fails as neither of them does
COMPILATION_LOST = "invalid: compilation lost"
SPREAD_UNKNOWN = "the baseline's spread was not known yet"
ILLEGAL_ACCESS = "illegal access"  # ends the signature of such a device fault
OTHER_DRAWS = "invalid: other random numbers"


class Mismatch(TypedDict, total=False):
    """Which tensor is wrong, how wrong, and where."""

    tensor: str
    shape: list[int]
    dtype: str
    wrong: int
    total: int
    index: list[int]
    actual: float
    expected: float
    max_abs_error: float
    pattern: str
    heat: list[str]  # a digit for each cell
    step: int  # of a training run or a generation
    suite: str  # unless it is the given inputs


class Steps(TypedDict, total=False):
    """How many calls, backward passes and updates a run made."""

    calls: int  # of models, and not of their parts
    backwards: int
    updates: int


class CompileStats(TypedDict, total=False):
    compiles: int
    graphs: int
    breaks: int
    fallbacks: list[str]  # why some of it ran eagerly
    is_cacheable: bool  # Inductor ran


class SuiteRow(TypedDict, total=False):
    """How one suite of inputs went."""

    suite: Required[str]
    status: Required[str]  # a Status, or dropped or warning
    detail: str
    margin: float | None
    trials: int
    max_diff: float | None
    kernelbench: bool  # whether that tool's rule would have failed the same runs


class SavedCall(TypedDict):
    """What there is to shrink in a captured call."""

    axes: list[tuple[str, int]]
    layout: str  # in words, of the first tensor that is not contiguous
    incoming: NotRequired[str]  # the same of an incoming gradient, with its strides
    unshared: NotRequired[str]  # an argument that only one side reads, so that the call must stay as it is
    has_indices: bool
    has_values: bool
    has_parameters: bool
    elements: int


class ConfigRow(TypedDict):
    """How a call went under one config of an autotuned Triton kernel."""

    kernel: str
    config: str
    status: str
    detail: str


class SiteRow(TypedDict, total=False):
    """How one change did by itself, on its worst call."""

    change: Required[str]
    calls: int
    status: Required[str]
    margin: float | None
    detail: str
    signature: str
    call: int  # its place among all the calls of the run
    inputs: dict[str, list[int]]
    kept: SavedCall | None
    configs: list[ConfigRow]
    ranks: list[int]  # on which it is wrong
    defined_at: tuple[str, int] | None  # of a wrong one: its code, or that of its backward pass where that is wrong
    original_at: tuple[str, int] | None
    # Of a kernel with no original
    check: str  # the one that it failed
    against: str  # what it was held against
    backend: str  # of an op of torch's
    cures: list[str]  # contexts, as Python, in which that op is right


class TensorRow(TypedDict):
    name: NotRequired[str]  # from the function's signature
    shape: list[int]
    dtype: str
    layout: str


class KernelRow(TypedDict):
    """The launches of one GPU kernel in one call."""

    name: str
    calls: float
    time_ms: float
    share: float
    grid: list[int] | None
    block: list[int] | None
    shared_memory_bytes: int | None
    registers: int | None
    hints: list[str]


class RocprofRow(TypedDict):
    kernel_name: str
    duration_ms: float
    l2_cache_hit_rate: float | None
    mfma_utilization_pct: float | None
    optimization_hints: list[str]
    raw_metrics: dict[str, int | float | str | None]


class GraphReport(TypedDict, total=False):
    """A captured graph, or a smaller form of it that was tried."""

    # Of the whole graph
    places: list[list[str | int]]  # for each op: file, line and module
    reads: list[list[int]]  # and the ops whose results it takes
    calls: int
    flags: list[str]
    # Of one form
    sizes: list[int]
    inputs: list[str]
    has_layouts: bool
    function: str
    script: str
    needs_file: bool
    code: str  # what Inductor generated


class Report(TypedDict, total=False):
    """What a job measured besides right and wrong."""

    max_diff: float | None
    mean_diff: float | None
    has_nan: bool
    has_inf: bool
    compile_success: bool
    inputs_type: str
    notes: list[str]
    # Timing and profiling
    speedup: float
    ref_time_ms: float
    new_time_ms: float
    ref_spread_ms: float
    new_spread_ms: float
    peak_device_bytes: int
    kernels: list[KernelRow]
    hints: list[str]
    rocprof_metrics: list[RocprofRow]
    # A single call
    inputs: dict[str, TensorRow]
    elements: int
    # A fault that compute-sanitizer saw
    tool: str
    error: str
    kernel: str
    file: str | None
    line: int | None


class KernelUse(TypedDict):
    """A kernel that a census saw run."""

    id: str
    kind: str  # in words, such as "an autograd function"
    calls: int
    within: list[str]  # the swaps in whose replacements it ran. "" stands for none
    is_relay: bool  # a swap that only ever handed its calls on to the original


class QuantisedLayer(TypedDict):
    id: str
    error: float  # of its own output, as a share of that output's size
    harm: float  # the same of the model's output, with this layer alone quantised


class Quantised(TypedDict):
    """What quantising does to a model's output."""

    layers: list[QuantisedLayer]  # the most harmful first
    harm: float  # with all of them quantised
    leave: list[str]  # the fewest to leave unquantised, so that none stands out
    harm_without: float  # with those left


class WrittenFile(TypedDict):
    """A file that a command made or changed in its private view."""

    path: str  # from the working folder, if it lies within that
    bytes: int
    kept: bool  # there was room for it in the session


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
    def is_wrong(self) -> bool:
        return self in (Status.WRONG_RESULT, Status.WRONG_GRADIENT)

    @property
    def words(self) -> str:
        return self.replace("_", " ")


class Cause(StrEnum):
    """What kind of failure a signature stands for, where kbisect acts on that. It is the signature's second field."""

    DEVICE_FAULT = "device fault"
    NAN = "NaN"
    VALUES = "values"
    OTHER = ""

    @classmethod
    def of(cls, signature: str) -> "Cause":
        return next((each for each in cls if signature.split(": ")[1:2] == [each]), cls.OTHER)


class Effect(StrEnum):
    """What a change does to a run."""

    NONE = "none"
    ROUNDING = "rounding"
    DATA = "data"
    WEIGHTS = "weights"  # the initial ones
    SETTINGS = "settings"  # the optimizer's hyperparameters, the precision or the dropout
    FORWARD = "forward"
    BACKWARD = "backward"
    UPDATE = "update"
    FAILS = "fails"

    @property
    def is_fault(self) -> bool:
        return self in (Effect.FORWARD, Effect.BACKWARD, Effect.UPDATE, Effect.FAILS)


BY_DESIGN_EFFECTS = (Effect.DATA, Effect.WEIGHTS, Effect.SETTINGS)


class Check(StrEnum):
    """A way to judge one call of a kernel that has no original."""

    MEMORY = "memory"
    REPEAT = "repeat"
    FINITE = "finite"
    LAYOUT = "layout"
    CONFIG = "config"
    GRADIENT = "gradient"
    REFERENCE = "reference"
    FLOAT64 = "float64"
    REPLICAS = "replicas"  # of no one call: weights that should be equal across ranks are so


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
    effect: Effect | None = None  # where it parted from the reference, or what it was given otherwise
    quantised: Quantised | None = None  # of the checks of kernels
    processes: int = 0  # of a command: how many were compared
    batch: int | None = None  # how many samples a caught step has
    ranks: list[int] = field(default_factory=list)  # on which a distributed job's failure shows
    traces: list[Trace] = field(default_factory=list)  # of a diff: one for each process

    def __post_init__(self) -> None:
        if self.status != Status.PASS:
            self.signature = self.signature or self.status.value

    @property
    def cause(self) -> Cause:
        return Cause.of(self.signature)

    def of_the_reference_again(self, subject: str = "reference") -> "Verdict":
        """Returns this verdict for a run with no change on: a failure means that the reference is unstable."""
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
    replayed: int | None = None  # the step that it ran alone, from the state in which that was caught
    until: int | None = None  # it was ended after this many steps, since the failure shows by then
    instrumented: bool = False  # its time and its graphs say nothing about the workload's
    set_aside: str = ""  # why this result is no evidence, if it is none
    in_turn: bool | None = None  # it began after the trial before it had ended, as a proof asks. Unknown in format 1

    def to_record(self) -> dict[str, Any]:
        on = self.on.to_bytes((self.on.bit_length() + 7) // 8, "little")
        return {**wire.to_builtins(self), "on": on}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Trial":
        return wire.convert(record | {"on": int.from_bytes(record["on"], "little")}, cls)
