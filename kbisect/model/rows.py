"""The measurements that go with a verdict. They are dicts, since most go into the JSON result as they are."""

from typing import NotRequired, Required, TypedDict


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
    """What a run was made of."""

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
    layout: str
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


class WrittenFile(TypedDict):
    """A file that a command made or changed in its private view."""

    path: str  # from the working folder, if it lies within that
    bytes: int
    kept: bool  # there was room for it in the session
