"""The sections of a result, each filled in by one analysis or workload. What trials did not prove is null."""

from dataclasses import dataclass, field
from typing import Any, NotRequired, TypedDict

ORIGINAL, REFERENCE, AUTOGRAD, FLOAT64 = "original", "reference", "autograd", "float64"
PROPERTIES = "properties"  # it agrees with itself, which a kernel that computes the wrong thing does too


class CoveredKernel(TypedDict):
    """Code that computed in the place of stock PyTorch, and what it was held against."""

    id: str
    calls: int | None  # in one run, where they were counted
    against: str | None  # null if it was not judged
    why: NotRequired[str]  # it was not judged, or by no more than its properties
    trusted: NotRequired[bool]  # --trust lets it go unjudged


class Coverage(TypedDict):
    """What a result covers. The counts are of the passes that were compared, the fewest in any trial that passed."""

    compared: bool  # with a reference's tensors
    judged_by: str  # the rule that the user chose, where they were not
    forward: int
    backward: int
    update: int
    kernels: list[CoveredKernel]
    never_ran: list[str]  # patches that a script made, and that nothing called
    not_finite: str | None  # the reference's first loss, gradient or weight that is not finite


def unjudged(coverage: Coverage) -> list[CoveredKernel]:
    """Returns the kernels that keep a result from being a pass."""
    kernels = coverage["kernels"] if coverage["compared"] else []
    return [each for each in kernels if each["against"] in (None, PROPERTIES) and not each.get("trusted")]


class RunDifference(TypedDict):
    """One thing in which a bad command differs from a good one."""

    id: str
    effect: str | None  # none, rounding, data, weights, settings, forward, backward, update or fails. Null if unknown
    good: str
    bad: str


class SourceLine(TypedDict):
    file: str
    line: int
    module: str | None
    text: str


class Named(TypedDict):
    kind: str | None
    name: str | None
    graph: str | None
    source: SourceLine | None


class ShrunkGraph(TypedDict, total=False):
    ops: int
    captured_ops: int
    steps: int
    function: str
    script: str  # empty if it needs a file of tensors
    code: str  # what Inductor generates for it
    out_of_budget: bool


Location = TypedDict(
    "Location",
    {
        "stage": str | None,
        "kind": str | None,
        "name": str | None,
        "graph": str | None,
        "source": SourceLine | None,
        "proof": list[int],
        "with": list[Named],  # further decisions that are needed together
        "workaround": list[str],
        "changes": list[str],  # the culprit that was on
        "status": str,
        "detail": str,
        "witness": int,
        "remarks": list[str],
        "complete": bool,
        "suspects": NotRequired[int],  # while it is being narrowed
        "shrunk": NotRequired[ShrunkGraph | None],
    },
)


@dataclass(frozen=True)
class GraphForm:
    """A smaller or simpler form of a captured graph."""

    ops: list[int]
    sizes: list[tuple[int, int]] = field(default_factory=list)  # pairs of a captured size and its stand-in
    real: list[str] | None = None  # the inputs that keep their values; None for all
    calls: str = "all"  # or only the "last", or the last with "dynamic" shapes
    is_dynamic: bool = False
    flags: list[str] = field(default_factory=list)
    has_backward: bool = False
    has_layouts: bool = True  # strides and aliasing
    is_strict: bool = False  # a tighter tolerance
    workaround: list[str] = field(default_factory=list)


Variant = TypedDict("Variant", {"with": list[str], "status": str, "detail": str, "witness": int | None})


class Contributor(TypedDict):
    change: str
    margin: float | None


class StuckSwap(TypedDict):
    change: str
    why: str


class Rechecked(TypedDict):
    trials: list[int]
    gone: list[str]  # the finding's changes that the hunt no longer has
    detail: str


class RecheckSummary(TypedDict):
    complete: bool
    all_on: dict[str, Any] | None  # that trial's number, status and detail
    baseline: dict[str, Any] | None


class Correctness(TypedDict):
    correctness: str  # PASS, FAIL or ERROR
    max_abs_error: float | None
    mean_abs_error: float | None
    reason: str


class KernelDiagnosis(Correctness):
    kernel_type: str
    rank: int
    path: str | None


class Scores(TypedDict):
    counts: dict[str, int]
    fast_p: dict[str, float]


class Alarm(TypedDict):
    """Something that went wrong in a job that was being monitored."""

    step: int
    reason: str
    site: str | None  # the kernel's id, where one is known
    kind: str  # not_finite, spike, kernel, exception or crash
    caught: str  # how much of the step was kept: step, batch or nothing
    ranks: list[int]  # of a distributed job: those that raised it
    loss: float | None
    gradient_norm: float | None
    spike_above: NotRequired[tuple[float | None, float | None]]  # halfway from the usual loss and norm to their spikes


class WatchedKernel(TypedDict):
    id: str
    calls: int  # that were checked
    margin: float | None  # its worst error, over the limit
    status: str


class Monitored(TypedDict):
    """How far a monitored job has come."""

    steps: int
    status: int | None  # the job's exit status, once it has ended
    kernels: list[WatchedKernel]
    remarks: list[str]  # what was not watched, and why


class HuntedStep(TypedDict):
    """The one step that trials ran, from the state in which it was caught."""

    step: int
    batch: int | None  # how many samples it has
    samples: list[int] | None  # the fewest of them with which it still fails, counting from 0
    others_fail: bool | None  # it also fails without those
