"""What a command's first run has shown: its flags, its swaps, and how its trials are to be run."""

import os
from collections.abc import Callable

from kbisect.model.changes import ChangeInfo
from kbisect.workloads.script.events import (
    Ended,
    Event,
    FlagSet,
    FoundSwap,
    Probed,
    StepReached,
    Summary,
    SwapRan,
    Unprobed,
    VariableSet,
)
from kbisect.workloads.script.traits import CommandTraits, FlagPlan

STEPS_BY_DEFAULT = 10


def discovered_flags(events: list[Event]) -> list[tuple[ChangeInfo, FlagPlan]]:
    """Each flag that the command set, with the last value that it gave it."""
    found = {}
    for event in events:
        if isinstance(event, FlagSet):
            target = f"{event.module}.{event.key}" + ("" if event.entry is None else f"[{event.entry!r}]")
            info = ChangeInfo(
                f"{target}={event.value}", "flag", target=target, value=event.value, default=event.default
            )
            found[target] = (info, FlagPlan(f"{event.module}:{event.key}", event.entry, discovered=True))
    return list(found.values())


def learn(
    events: list[Event], traits: CommandTraits, may_compare: bool, is_kept: Callable[[str], bool]
) -> list[ChangeInfo]:
    """Fills in the traits, and returns the swaps that are changes. Those for which `is_kept` holds stay on."""
    probed = [each for each in events if isinstance(each, Probed)]
    reached = [each for each in events if isinstance(each, StepReached)]
    swaps = {_id(each.swap): each.swap for each in events if isinstance(each, SwapRan)}
    traits.stuck = {name: swap.why_stuck for name, swap in swaps.items() if swap.why_stuck}
    traits.kept = [name for name in swaps if name not in traits.stuck and is_kept(name)]
    traits.swaps = [name for name in swaps if name not in traits.stuck and name not in traits.kept]
    homes = [*(each.watched for each in swaps.values()), *(each.watched for each in probed)]
    traits.watched = sorted({name for each in homes for name in each})
    traits.idle = _idle_patches([swap for each in probed for swap in each.idle], swaps)
    traits.was_cut, traits.draws = any(each.was_cut for each in probed), any(each.draws for each in probed)
    traits.trains = any(each.is_training for each in reached)
    last_step = max((each.step for each in reached if each.is_training == traits.trains), default=0)
    # With --steps, the first run goes on past them only to see whether training begins.
    is_past_the_steps = traits.steps is not None and last_step >= traits.steps and not traits.trains
    ended = next((each for each in events if isinstance(each, Ended)), None)
    has_passed = bool(ended and (ended.passed or is_past_the_steps))
    traits.first_failure = (ended.signature, ended.detail) if ended and not ended.passed else None
    if may_compare:
        traits.why_not_compared = next((each.why for each in events if isinstance(each, Unprobed)), "")
        traits.must_be_compared = bool(traits.why_not_compared) or any(
            "torch" in each.packages for each in events if isinstance(each, Summary)
        )
        traits.is_sharded = any(each.is_sharded for each in probed)
        has_calls = any(each.verdict.steps.get("calls") for each in probed)
        traits.has_reference = has_passed and has_calls and not traits.is_sharded
    if traits.has_reference:
        traits.compiles = any(each.compile["graphs"] for each in events if isinstance(each, Summary))
    if may_compare and (traits.has_reference or traits.swaps) and not traits.steps:
        # A trial must get as far as the first run's trouble, and need not run on for hours after that.
        troubles = [each.step + 1 for each in reached if not each.is_finite and each.is_training == traits.trains][:1]
        troubles += [] if has_passed else [next_step_to_report(last_step) + 1]
        traits.steps = max([STEPS_BY_DEFAULT, *troubles])
    traits.is_probed |= bool(traits.has_reference or traits.swaps)
    before = [set(each.imported) for each in events if isinstance(each, VariableSet)]
    is_unsafe = any("torch" not in each for each in before) or any(each.is_library_aliased for each in probed)
    traits.warms_up = traits.is_probed and len(probed) == 1 and not is_unsafe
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
            is_swap=swap.is_single_call,
        )
        for name, swap in swaps.items()
        if name in traits.swaps
    ]


def next_step_to_report(step: int) -> int:
    return step + step // 4 + 1


def _idle_patches(idle: list[FoundSwap], ran: dict[str, FoundSwap]) -> list[str]:
    """Libraries rebind much that is no kernel. So only the user's own count, and those of a library of kernels."""
    packages, kernels = {each.assigned[1] for each in ran.values()}, {each.kernel for each in ran.values()}
    patches = (each for each in idle if each.is_users or each.assigned[1] in packages or each.assigned[0] == "forward")
    return list(dict.fromkeys(_id(each) for each in patches if each.kernel not in kernels))


def _id(swap: FoundSwap) -> str:
    return f"{swap.kernel}@{swap.what}"
