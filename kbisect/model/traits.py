"""What a worker says of a hunt once it has loaded it."""

from dataclasses import dataclass, field


@dataclass(kw_only=True)
class Traits:
    """The facts about a loaded hunt, saved in the session by name. A workload that learns more has a subclass."""

    device: str = ""  # in words
    baseline: str = "with no change on"  # in words
    compiles: bool = False
    warms_up: bool = False  # trials gain from a template in which the compiler has run
    can_end_early: bool = False  # a trial may be ended after any of its steps
    has_reference: bool = False  # trials are judged against saved tensors
    may_lack_reference: bool = False  # if none can be had, they are still judged by how they end
    # Which trial the run that listed the changes counts as: all, baseline, discovery (a side trial), or "" for none.
    discovery_counts_as: str = "all"
    discovery_seconds: float = 0.0  # how long that run took in a new interpreter, for trials that also start in one
    calibrates: bool = False
    timeout: float | None = None
    atol: float | None = None
    rtol: float | None = None
    slower_than: float | None = None
    sizes: dict[str, int] = field(default_factory=dict)
    children: dict[str, list[str]] = field(default_factory=dict)  # for each module, the parts that compile alone
    meanings: dict[str, list[str]] = field(default_factory=dict)  # what the user typed -> the ids that it stands for
    remedies: list[str] = field(default_factory=list)  # changes that are tried only when the baseline fails
    always_on: list[str] = field(default_factory=list)
    uncommitted: list[str] = field(default_factory=list)  # of a hunt over commits: the files with edits that none has
    patchers: list[str] = field(default_factory=list)
    variables: list[str] = field(default_factory=list)  # the Env changes in their order, since the later wins

    def ids_of(self, typed: list[str]) -> list[str]:
        """Returns the ids of the changes that the user means by these words."""
        return [each for words in typed for each in self.meanings.get(words, [words])]


@dataclass(kw_only=True)
class CudaTraits(Traits):
    """What the description of a CUDA workload adds: the suites of inputs, and the mutants that were not made."""

    suites: dict[str, list[str]] = field(default_factory=dict)  # by kernel
    dropped: dict[str, int] = field(default_factory=dict)  # mutants, by the reason
