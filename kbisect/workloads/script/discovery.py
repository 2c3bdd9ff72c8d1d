"""What a command's first run has shown: its flags, its swaps, and how its trials are to be run."""

import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kbisect.model.changes import ChangeInfo
from kbisect.model.traits import Traits
from kbisect.model.trial import Verdict
from kbisect.process.jobs import Job, JobState, Order, Replay, Worker
from kbisect.workloads.script.events import (
    FlagSet,
    FoundSwap,
    Importable,
    Probed,
    ProcessEvent,
    RunEnded,
    StepReached,
    Summary,
    SwapRan,
    Unprobed,
    VariableSet,
    read_events,
)

DISCOVERY = "discovery"  # the file of the first run's events
OWN_HASH_SEED = "KBISECT_SET_HASH_SEED"
STEPS_BY_DEFAULT = 10
CHECKS = "kernels"  # the side trial in which kernels with no original are checked
_SECONDS_A_LOOK = 0.02


@dataclass
class FlagPlan:
    name: str  # module:key
    entry: str | int | None = None  # the key within a dict
    value: str = ""  # as a literal
    discovered: bool = False  # the script sets it, so that off means dropping that assignment


@dataclass
class ClassPlan:
    """How to turn off a class that was put in the place of a library's: by dropping its assignments."""

    name: str  # dotted
    homes: list[str]  # the modules that it is assigned in


@dataclass(kw_only=True)
class CommandTraits(Traits):
    plans: dict[str, FlagPlan] = field(default_factory=dict)
    steps: int | None = None  # after which a trial is ended
    was_cut: bool = False  # so the script would have gone on
    watched: list[str] = field(default_factory=list)  # the libraries' modules in which it makes swaps
    swaps: list[str] = field(default_factory=list)
    stuck: dict[str, str] = field(default_factory=dict)  # swaps that cannot be turned off, and why
    kept: list[str] = field(default_factory=list)  # swaps that are on in every run, and are no changes
    idle: list[str] = field(default_factory=list)  # patches that never ran
    given: list[str] = field(default_factory=list)  # the changes that options gave
    first_failure: tuple[str, str] | None = None  # the signature and the detail, if the first run failed
    must_be_compared: bool = False  # it uses torch, and the user has chosen no other rule
    trains: bool = False
    is_distributed: bool = False  # its processes are ranks
    spans_layouts: bool = False  # a trial's ranks may be others than the reference's
    libraries: list[str] = field(default_factory=list)  # for a template to import
    why_not_compared: str = ""  # although it should have been
    is_probed: bool = False
    draws: bool = False
    trouble_at: int | None = None  # how many steps a trial must make to meet the first run's failure or NaN
    first_loss: float | None = None  # of a step that is replayed, with the gradient's norm
    first_norm: float | None = None
    first_nan: int | None = None  # the step at which the first run's loss was NaN
    referenced: list[str] = field(default_factory=list)  # the swaps whose original is a reference or a plain path
    classes: dict[str, ClassPlan] = field(default_factory=dict)  # the swaps of classes that are no modules


@dataclass
class ProbeOrder:
    """What the probe in each of a command's processes is told."""

    order: Order
    steps: int | None
    are_steps_given: bool
    is_first: bool  # its swaps are listed
    keeps_swaps: bool  # they are all on, and no changes of this hunt
    seeds: bool
    grace_until: float  # the time after which the first run does not go on past its last step, or 0 if it never does
    runs_on: bool  # once its steps have been compared, it goes on to its end


def wants_comparing(compare: bool | None, metric: str | None, fail_regex: str | None) -> bool:
    """Whether the options ask for tensors to be compared. By default they do, unless they give another rule."""
    return (metric is None and fail_regex is None) if compare is None else compare


def discovered_flags(events: list[ProcessEvent]) -> list[tuple[ChangeInfo, FlagPlan]]:
    """Returns each flag that the command set, with the last value that it gave it."""
    found = {}
    for event in events:
        if isinstance(event, FlagSet):
            target = f"{event.module}.{event.key}" + ("" if event.entry is None else f"[{event.entry!r}]")
            change = f"{target}={event.value}"
            info = ChangeInfo(change, "flag", target=target, value=event.value, default=event.default)
            found[target] = (info, FlagPlan(f"{event.module}:{event.key}", event.entry, discovered=True))
    return list(found.values())


def learn(
    events: list[ProcessEvent], traits: CommandTraits, may_compare: bool, is_kept: Callable[[str], bool]
) -> list[ChangeInfo]:
    """Fills in the traits, and returns the swaps that are changes. Those for which `is_kept` holds stay on."""
    probed = [each for each in events if isinstance(each, Probed)]
    summaries = [each for each in events if isinstance(each, Summary)]
    reached = [each for each in events if isinstance(each, StepReached)]
    swaps = {_id(each.swap): each.swap for each in events if isinstance(each, SwapRan)}
    ended = next((each for each in events if isinstance(each, RunEnded)), None)
    # A fast path that is plain torch is checked call by call, unless it is all that could have ended the run.
    if (ended and ended.passed) or not all(each.is_stock for each in swaps.values()):
        swaps = {name: each for name, each in swaps.items() if not each.is_stock}
    traits.stuck = {name: swap.why_stuck for name, swap in swaps.items() if swap.why_stuck}
    traits.kept = [name for name in swaps if name not in traits.stuck and is_kept(name)]
    traits.swaps = [name for name in swaps if name not in traits.stuck and name not in traits.kept]
    traits.referenced = [name for name in traits.swaps if swaps[name].is_reference]
    traits.classes = {
        name: ClassPlan(each.class_name, each.watched)
        for name, each in swaps.items()
        if each.class_name and name in traits.swaps
    }
    homes = [*(each.watched for each in swaps.values()), *(each.watched for each in probed)]
    traits.watched = sorted({name for each in homes for name in each})
    traits.idle = _idle_patches([swap for each in probed for swap in each.idle], swaps)
    traits.was_cut, traits.draws = any(each.was_cut for each in probed), any(each.draws for each in probed)
    traits.is_distributed = any(each.rank is not None for each in probed)
    traits.first_loss = max((each.loss for each in probed if each.loss is not None), default=None)
    traits.first_norm = max((each.gradient_norm for each in probed if each.gradient_norm is not None), default=None)
    traits.trains = any(each.is_training for each in reached)
    last_step = max((each.step for each in reached if each.is_training == traits.trains), default=0)
    # With --steps, the first run goes on past them only to see whether training begins.
    is_past_the_steps = traits.steps is not None and last_step >= traits.steps and not traits.trains
    traits.first_nan = next(
        (each.step for each in reached if not each.is_finite and each.is_training == traits.trains), None
    )
    has_passed = bool(ended and (ended.passed or is_past_the_steps))
    traits.first_failure = (ended.signature, ended.detail) if ended and not ended.passed else None
    if may_compare:
        traits.why_not_compared = next((each.why for each in events if isinstance(each, Unprobed)), "")
        traits.must_be_compared = bool(traits.why_not_compared) or any("torch" in each.packages for each in summaries)
        has_calls = any(each.verdict.steps.get("calls") for each in probed)
        traits.has_reference = has_passed and has_calls
    if traits.has_reference:
        traits.compiles = any(each.compile["graphs"] for each in summaries)
    troubles = [] if traits.first_nan is None else [traits.first_nan + 1]
    troubles += [] if has_passed else [next_step_to_report(last_step) + 1]
    traits.trouble_at = max(troubles) if troubles and not traits.steps else None
    if may_compare and (traits.has_reference or traits.swaps) and not traits.steps:
        # A trial must get as far as the first run's trouble, and need not run on for hours after that.
        traits.steps = max([STEPS_BY_DEFAULT, *troubles])
    traits.is_probed |= bool(traits.has_reference or traits.swaps)
    before = [set(each.imported) for each in events if isinstance(each, VariableSet)]
    is_unsafe = any("torch" not in each for each in before) or any(each.is_library_aliased for each in probed)
    has_compiled = any(each.compile["compiles"] for each in summaries)
    traits.warms_up = (traits.is_probed or has_compiled) and len(probed) == 1 and not is_unsafe
    libraries = probed[0].libraries if traits.warms_up else []
    traits.libraries = [name for name in libraries if all(name in each for each in before)]

    def relative(place: tuple[str, int] | None) -> tuple[str, int] | None:
        return place and (place[0].removeprefix(os.getcwd() + os.sep), place[1])

    return [
        ChangeInfo(
            name,
            "replace",
            kernel=swap.kernel,
            target=swap.what,
            value=swap.replacement,
            default=swap.original,
            defined_at=relative(swap.defined_at),
            made_at=relative(swap.made_at),
            module_class=swap.original.removesuffix(".forward").rpartition(".")[2] if swap.is_site else "",
            is_swap=swap.is_single_call,
        )
        for name, swap in swaps.items()
        if name in traits.swaps
    ]


def imports_as_they_come(path: Path) -> Iterator[str]:
    """Yields each library as the first run imports it, until that run sets a variable or ends."""
    start, script = 0, None
    while True:
        events, start = read_events(path, start)
        for event in events:
            script = script or event.pid
            if isinstance(event, VariableSet | Probed | Summary | RunEnded):
                return
            if isinstance(event, Importable) and event.pid == script:
                yield event.name
        time.sleep(_SECONDS_A_LOOK)


def next_step_to_report(step: int) -> int:
    return step + step // 4 + 1


def _idle_patches(idle: list[FoundSwap], ran: dict[str, FoundSwap]) -> list[str]:
    """Returns the ids of the user's patches and a kernel library's that never ran. The rest are seldom kernels."""
    packages, kernels = {each.assigned[1] for each in ran.values()}, {each.kernel for each in ran.values()}
    patches = (each for each in idle if each.is_users or each.assigned[1] in packages or each.assigned[0] == "forward")
    return list(dict.fromkeys(_id(each) for each in patches if each.kernel not in kernels))


def _id(swap: FoundSwap) -> str:
    return f"{swap.kernel}@{swap.what}"


@dataclass(kw_only=True)
class TakeCensus(Job[Verdict]):
    is_trial, is_instrumented, slowdown = False, True, 4.0

    def perform(self, worker: Worker) -> Verdict:
        return worker.workload.trial(self, worker)  # type: ignore[arg-type]

    def judge(self, worker: Worker, step: Callable[[], int]) -> Any:
        """Returns a `CallJudge` for the kernels' calls, or None. It is called in the script's own process."""
        return None

    def trials(self, state: JobState[Verdict]) -> list[tuple[list[str], JobState[Verdict]]]:
        state.verdict = state.verdict and replace(state.verdict, traceback="", frames=[], wrote=[])
        return super().trials(state)


@dataclass(kw_only=True)
class CatchStep(Job[Verdict]):
    """A run that ends before one step's update, and saves that step."""

    wanted: Replay

    is_instrumented = True

    def perform(self, worker: Worker) -> Verdict:
        return worker.workload.trial(self, worker)  # type: ignore[arg-type]
