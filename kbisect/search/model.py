"""The search's inputs and outputs. Every set of changes is a bit mask."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

PASS = "pass"
TRIES_WHEN_INVALID = 2


def is_mostly_invalid(runs: int, judged: int) -> bool:
    """Tells whether so few of a set's runs could be judged that it is not worth another."""
    return runs - judged >= TRIES_WHEN_INVALID + judged


class Observation(NamedTuple):
    trial: int
    on: int
    outcome: str  # PASS, or a signature
    judged: bool = True  # False for an invalid trial
    margin: float | None = None
    clean: bool = True
    idle: int = 0  # on, but never ran
    family: str = ""
    in_turn: bool | None = True  # see `Request`. None in format 1, whose proofs did not alternate and still stand
    may_follow: str = ""  # an outcome of which this may be a later sign, as a wrong gradient is of a wrong result


@dataclass(frozen=True)
class Problem:
    size: int
    kernels: Sequence[str] = ()  # for each change, the kernel that it is a site of, or ""
    prior: Mapping[int, float] = field(default_factory=dict)  # weight by index; 1 where not given
    pinned: int = 0
    excluded: int = 0
    focus: int = 0  # failures within this set are hunted first
    repeat: int = 3
    cure: bool = False  # when the baseline fails, look for a cure even if all-on fails too
    remedies: int = 0  # tried only when the baseline fails
    sets: Sequence[int] | None = None  # for a fuzz: tried in the place of all-on
    trusting: bool = False  # a person gives the verdicts: do not ask twice


class Request(NamedTuple):
    on: int
    purpose: str  # such as baseline, all, search, repeat, proof, probe or rest
    clean: bool = False
    variant: str = ""  # never set by the search
    in_turn: bool = False  # when it runs is part of the evidence, so it is never run ahead


@dataclass
class Discovery:
    kind: str  # culprit, cure, cumulative, range or unjudged
    outcome: str
    changes: int
    witness: int
    proof: list[int]
    rate: float | None = None
    confidence: float | None = None
    wide: dict[int, int] = field(default_factory=dict)  # witness site -> every site of its kernel
    hidden_by: int = 0
    unproven: int = 0
    minimal: bool = True
    contributors: list[tuple[int, float]] = field(default_factory=list)  # change, its margin alone


class Doubt(NamedTuple):
    """Something that the search saw and could not pin on any change."""

    kind: str  # baseline_invalid, background, too_rare, changed or unjudged; in an order, bad_end_invalid or older
    trial: int
    seen: int = 0
    runs: int = 0


@dataclass
class Plan:
    request: Request | None = None  # None once the search has ended
    in_any_order: list[Request] = field(default_factory=list)  # `request` and others, if all are needed anyway
    onward: list[Request] = field(default_factory=list)  # what follows `request`, for as long as each one passes
    activity: str = ""
    guess: tuple[str, str, float] = (PASS, PASS, 1.0)  # two outcomes of the request, and the chance of the first
    expected: int = 0  # trials still to run, roughly
    suspects: int = 0
    discoveries: list[Discovery] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)
    baseline_failure: int | None = None  # a trial, when the baseline always fails
    never_ran: int = 0
