"""The answer to a hunt. `Result.to_json()` is the document that `--json` prints."""

import dataclasses
import math
import shlex
from dataclasses import dataclass, field
from enum import Enum, StrEnum
from typing import Any

from kbisect import wire
from kbisect.errors import UsageError
from kbisect.model.divergence import Divergence, FirstDivergence
from kbisect.model.sections import (
    Alarm,
    Contributor,
    Correctness,
    Coverage,
    HuntedStep,
    KernelDiagnosis,
    Location,
    Monitored,
    Rechecked,
    RecheckSummary,
    RunDifference,
    Scores,
    StuckSwap,
    Variant,
)
from kbisect.model.trial import ConfigRow, Quantised, SiteRow, Status, Verdict

SCHEMA_VERSION = 1


class Outcome(StrEnum):
    """How a hunt ended. Only `no_failure` says that nothing is wrong."""

    FOUND = "found"
    NO_FAILURE = "no_failure"
    BASELINE_FAILS = "baseline_fails"
    INCONCLUSIVE = "inconclusive"
    STOPPED = "stopped"

    @property
    def exit_code(self) -> int:
        return {Outcome.NO_FAILURE: 0, Outcome.FOUND: 1}.get(self, 3)


class FindingKind(StrEnum):
    CULPRIT = "culprit"
    CURE = "cure"
    CUMULATIVE = "cumulative"
    RANGE = "range"
    LOCATION = "location"  # a failure in the compiler that no change causes


@dataclass
class Finding:
    """A smallest set of changes that makes the workload fail, or that makes it pass."""

    kind: FindingKind  # culprit, cure, cumulative, range or location
    changes: list[str]  # their ids
    status: Status  # of the failure that these changes cause or cure
    detail: str  # the failure, in a sentence
    failure_rate: float | None  # the share of its runs that failed
    confidence: float | None  # that every member is needed; null where trials did not prove it
    proof: list[int]  # the numbers of the trials that show it
    signature: str = ""  # equal for two failures of one kind
    witness: int | None = None  # a trial that shows the failure
    kernel_wide: list[str] = field(default_factory=list)  # kernels that failed at every site tried
    hidden_by: list[str] = field(default_factory=list)  # changes with which it no longer shows
    unproven: list[str] = field(default_factory=list)  # members without which it failed otherwise, or was invalid
    variants: list[Variant] = field(default_factory=list)  # other ways it fails with more changes on
    phase: str = ""  # in which the witness failed
    lines: list[str] = field(default_factory=list)  # Python to paste, for a cure or for another backend of an op
    minimal: bool = True  # False for an exact configuration that was only run, not searched
    contributors: list[Contributor] = field(default_factory=list)  # of a cumulative one: the largest
    sanitizer: dict[str, Any] | None = None  # with --sanitize: what compute-sanitizer said
    made_at: dict[str, str] = field(default_factory=dict)  # for each swap of a script: the file and line that made it
    configs: list[ConfigRow] = field(default_factory=list)  # of an autotuned Triton kernel: how each did
    like: list[str] | None = None  # an earlier finding's changes: the same kernels, failing alike at other sites
    is_hidden: bool = False  # wrong on its own call, although the workload's result does not show it
    check: str | None = None  # for a kernel with no original, the check that it failed
    backend: str | None = None  # for an op of torch's, the one that it ran on
    defined_at: str | None = None  # the file and line of the kernel's code
    is_in_backward: bool = False  # that is the code of its backward pass
    original_at: str | None = None  # the file and line of the code that it stands in for
    classes: dict[str, str] = field(default_factory=dict)  # for each change at a module, that module's class
    ranks: list[int] = field(default_factory=list)  # of a distributed job: those on which it shows
    companions: list[str] = field(default_factory=list)  # for a package, the others that had to come with it
    next_command: str = ""  # for a package, the command that looks for its first bad release
    sites: list[SiteRow] = field(default_factory=list)  # with --good: the kernels that it turns on, and that are wrong
    only_covers: bool = False  # a cure with which the faulty decision of the compiler is still made
    first_bad: str = ""  # in an ordered hunt, what the changes are: commit or value
    commits: list[dict[str, str]] = field(default_factory=list)  # each one's hash, subject, author and date
    stepped_round: list[str] = field(default_factory=list)  # of a range: why its other members gave no verdict
    now: str | None = None  # against today's sources: fixed, fails or changed
    rechecked: Rechecked | None = None  # the trials behind that, and the detail of the one that failed
    shrunk: dict[str, Any] | None = None  # the smallest sizes and the smallest call that still fail

    def __post_init__(self) -> None:
        self.kind, self.status = FindingKind(self.kind), Status(self.status)


@dataclass
class Result:
    """What a hunt found. `to_json()` gives what `--json` prints."""

    session: str  # its name
    outcome: Outcome  # read this first
    trials: int  # runs of the workload
    findings: list[Finding] = field(default_factory=list)  # one for each distinct failure
    reason: str = ""  # why there is no answer, or how little a pass shows
    never_ran: list[str] = field(default_factory=list)  # changes that were on but were never reached
    pinned: list[str] = field(default_factory=list)  # on in every trial
    excluded: list[str] = field(default_factory=list)  # on in none
    stage: str | None = None  # the backend that first has the location's stage: eager, aot_eager or inductor
    submodule: str | None = None  # with --cure: the smallest that fails when it alone is compiled; "" is the model
    location: Location | None = None  # with --locate
    first_divergence: FirstDivergence | None = None  # of `kbisect diff`
    divergence: Divergence | None = None  # its errors by module and by step
    earlier_findings: list[Finding] = field(default_factory=list)  # from before an edit, and not found again
    recheck: RecheckSummary | None = None  # while a recheck is the last word: `complete`, `all_on` and `baseline`
    missing_tools: list[Finding] = field(default_factory=list)  # of a fuzz: failures that are no bugs
    evaluations: list[dict[str, Any]] = field(default_factory=list)  # of `kbisect eval`: a row for each solution
    scores: Scores | None = None  # of those rows: `counts` by status, and `fast_p`
    sites: list[SiteRow] = field(default_factory=list)  # from the shadow run, the worst first
    first_bad_call: SiteRow | None = None  # the earliest of those that is wrong
    hidden_sites: list[str] = field(default_factory=list)  # wrong by themselves, though the model's output passes
    diagnosis: list[KernelDiagnosis] = field(default_factory=list)  # with --diagnose: each kernel alone
    verification: dict[str, Any] | None = None  # of `kbisect verify`
    validation: list[dict[str, Any]] = field(default_factory=list)  # of the gate: a row for each CUDA kernel
    mutation: dict[str, Any] | None = None  # of `kbisect mutate`: the scores
    steps: int | None = None  # after which each trial of a script was ended
    stuck: list[StuckSwap] = field(default_factory=list)  # swaps that could not be turned off, and why
    compared: int | None = None  # how many tensors a trial held against the reference's
    coverage: Coverage | None = None  # what was compared, and each kernel that ran
    differences: list[RunDifference] = field(default_factory=list)  # with --good: each one, and what it does
    quantised: Quantised | None = None  # each quantised layer's harm to the output
    diff_trials: int = 0  # how many of the trials were a diff's, which the headline does not count
    alarms: list[Alarm] = field(default_factory=list)  # of `kbisect monitor`
    monitored: Monitored | None = None  # how far that job came, and each kernel's worst error
    hunted_step: HuntedStep | None = None  # where trials ran one late step alone
    notes: list[str] = field(default_factory=list)  # what was assumed, or could not be judged
    schema_version: int = SCHEMA_VERSION  # keys are only ever added

    def __post_init__(self) -> None:
        self.outcome = Outcome(self.outcome)

    @property
    def exit_code(self) -> int:
        if self.outcome != Outcome.STOPPED and any(not row["passed"] for row in self.validation):
            return 1
        if not self.evaluations:
            return self.outcome.exit_code
        codes = [{"pass": 0, "slow": 1}.get(row["status"], 2) for row in self.evaluations]
        return 2 if self.outcome == Outcome.STOPPED else max(codes)

    @property
    def failures(self) -> list[Finding]:
        """The findings that a repro can be made of: `findings`, or else a located failure that no change causes."""
        if self.findings or not (location := self.location):
            return self.findings
        failure = (location["changes"], Status(location["status"]), location["detail"])
        return [Finding(FindingKind.LOCATION, *failure, None, None, location["proof"], witness=location["witness"])]

    def failure(self, number: int) -> Finding:
        """Returns one of `failures`, counting from 1."""
        if not 1 <= number <= len(self.failures):
            showing = f"`kbisect show {shlex.quote(self.session)}`"
            raise UsageError(f"{self.session} has no finding {number}. {showing} prints what it has.")
        return self.failures[number - 1]

    def to_json(self) -> dict[str, Any]:
        return {"schema_version": self.schema_version, **strict_json(dataclasses.asdict(self))}

    @classmethod
    def from_json(cls, document: dict[str, Any]) -> "Result":
        return wire.convert(document, cls)


def correctness(verdict: Verdict) -> Correctness:
    """Returns a verdict in AutoKernel's words."""
    is_wrong = verdict.status in (Status.WRONG_RESULT, Status.WRONG_GRADIENT, Status.SLOW)
    return {
        "correctness": "PASS" if verdict.status == Status.PASS else "FAIL" if is_wrong else "ERROR",
        "max_abs_error": verdict.report.get("max_diff"),
        "mean_abs_error": verdict.report.get("mean_diff"),
        "reason": verdict.detail,
    }


def strict_json(value: Any) -> Any:
    """Returns the same value in JSON's own types, with null for each number that is not finite."""
    if isinstance(value, Enum):
        return value.value
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, dict):
        return {key: strict_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [strict_json(item) for item in value]
    return value
