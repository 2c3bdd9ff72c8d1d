"""Where two runs part: what a worker reports of one run, and what the JSON result makes of several.

Each error is a margin: the error over its calibrated limit, so that above 1 is wrong. Null is not known.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import NotRequired, TypedDict

FORWARD, BACKWARD, UPDATE = PASSES = ("forward", "backward", "update")
OUTSIDE = "(outside the model)"
BEYOND_MEASURE = 1e12  # the margin of a NaN, an Inf, another shape or an exception


class TraceMode(StrEnum):
    FREE = "free"  # errors flow on, as in any trial
    OWN = "own"  # each module is handed the reference's tensors, so that an error is its own
    COMPILED = "compiled"  # no module is hooked
    OPS = "ops"  # each op of one module's call is listed
    FINITE = "finite"  # each op of one step is watched for NaN and Inf


@dataclass(frozen=True, kw_only=True)
class Focus:
    """What one run of a diff looks at."""

    suite: str
    steps: list[int]  # in which each module is compared. A few, so that the disk holds no more for a longer run
    mode: TraceMode = TraceMode.FREE
    agreeing: list[str] = field(default_factory=list)  # the calls whose results were right in the free run
    watched_step: int = 0
    watched_site: str = ""  # the module whose ops are listed, by its name in the reference
    keep_in: str = ""  # the session's folder
    keep_as: str = ""

    def make_folder(self) -> Path | None:
        """Makes the folder for the tensors that it keeps, unless the session is out of reach, as on a cluster."""
        if not (self.keep_in and Path(self.keep_in).is_dir()):
            return None
        (folder := Path(self.keep_in, "divergence")).mkdir(exist_ok=True)
        return folder


class KeptTensor(TypedDict):
    """A wrong tensor that a diff has saved. Paths are from the session's folder."""

    name: str
    file: str  # for torch.load: expected, actual, and the reference's inputs of the site
    view: str  # for numpy.load: expected, actual and each element's margin, stacked
    shape: list[int]
    dtype: str
    origin: list[int]  # where the view starts, if the tensor is too large for one


class FirstOp(TypedDict):
    """The first op in a module whose result the reference never has, and from which the two do not meet again."""

    name: str
    source: str  # file:line
    text: str


class OpRow(FirstOp):
    sketch: list[float]  # sums of its result, which are the same in any layout
    rounding: float
    reads: list[int]  # the ops whose results it takes


FirstDivergence = TypedDict(
    "FirstDivergence",
    {
        "step": int,
        "pass": str,
        "site": str,
        "tensor": str,
        "margin": float,
        "detail": str,
        "kernels": list[str],  # the changes that ran in the site itself
        "kept": list[KeptTensor],
        "op": NotRequired[FirstOp],  # with --good
    },
)
ModuleRow = TypedDict(
    "ModuleRow",
    {
        "step": int,
        "pass": str,
        "site": str,
        "call": int,  # of that module, in that step
        "own": float | None,  # given the reference's inputs
        "inherited": float | None,  # in its inputs
        "total": float | None,  # in its results
        "kernels": list[str],
    },
)
NotFinite = TypedDict(
    "NotFinite",
    {
        "kind": str,  # NaN or Inf
        "step": int,
        "pass": str,
        "site": str,
        "op": str,
        "source": str,  # file:line
        "text": str,
        "reaches": str,  # the tensor in which it came to light
        "cause": NotRequired[str],  # where the Inf came from, if one made the NaN
    },
)


class StepRow(TypedDict, total=False):
    """The worst error in the model's outputs, its gradients and its weights."""

    step: int
    forward: float
    backward: float
    update: float
    expected_loss: float | None
    actual_loss: float | None


class Texts(TypedDict):
    """The tokens that a generation fed back, for the sequence that parts first."""

    row: int
    prompt: list[str]
    expected: list[str]
    actual: list[str]
    first: int | None


class CallRow(TypedDict):
    """The calls of one change with inputs of one kind."""

    inputs: list[str]  # each with its type and shape
    calls: int
    launches: list[str]  # Triton kernels and custom ops
    fallback: str


class RanRow(TypedDict):
    change: str
    calls: int
    by_inputs: list[CallRow]


class Divergence(TypedDict):
    changes: list[str]
    complete: bool
    compared: bool  # False if the runs could not be held against each other; `remarks` says why
    suite: str
    module_steps: list[int]  # those in which each module was compared
    modules: list[ModuleRow]
    steps: list[StepRow]
    texts: Texts | None
    not_finite: NotFinite | None
    ran: list[RanRow]
    remarks: list[str]  # above all, what could not be seen
    trials: list[int]
    classes: NotRequired[dict[str, str]]  # of the modules, by their names


@dataclass
class Trace:
    """One process's account of one run."""

    is_followed: bool = False  # there was something to hold it against
    modules: list[ModuleRow] = field(default_factory=list)
    steps: list[StepRow] = field(default_factory=list)
    first: FirstDivergence | None = None  # among the modules
    doubted: FirstDivergence | None = None  # an earlier one that a right kernel might show too
    parted: FirstDivergence | None = None  # among the model's outputs, gradients and weights
    raised: FirstDivergence | None = None  # where the run was at its last exception
    texts: Texts | None = None
    not_finite_at: int | None = None  # a step
    not_finite: NotFinite | None = None
    ran: list[RanRow] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    ops: list[OpRow] = field(default_factory=list)
    is_in_another_layout: bool = False  # than the reference, so that each op has other operands
    classes: dict[str, str] = field(default_factory=dict)  # of the modules, by their names
    renamed: dict[str, str] = field(default_factory=dict)  # modules' names in the reference, by their own


def row_key(step: int, direction: str, site: str, call: int) -> str:
    return f"{step} {direction} {site} {call}"


def order_of(first: FirstDivergence) -> tuple[int, int]:
    return first["step"], PASSES.index(first["pass"])
