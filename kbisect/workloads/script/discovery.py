"""What a command's first run has shown: its flags, its swaps, and how its trials are to be run."""

import os

from kbisect.model.changes import ChangeInfo
from kbisect.workloads.script.events import Ended, Event, FlagSet, Probed, Summary, Unprobed, VariableSet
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


def learn(events: list[Event], traits: CommandTraits, may_compare: bool, lists_swaps: bool) -> list[ChangeInfo]:
    """Fills in the traits, and returns the swaps that are changes."""
    probed = [each for each in events if isinstance(each, Probed)]
    swaps = {f"{swap.kernel}@{swap.what}": swap for each in probed for swap in each.swaps if lists_swaps}
    has_passed = any(isinstance(each, Ended) and each.passed for each in events)
    traits.stuck = {name: swap.why_stuck for name, swap in swaps.items() if swap.why_stuck}
    traits.swaps = [name for name in swaps if name not in traits.stuck]
    traits.watched = sorted({name for swap in swaps.values() for name in swap.watched})
    traits.was_cut, traits.draws = any(each.was_cut for each in probed), any(each.draws for each in probed)
    if may_compare and has_passed:
        traits.has_reference = any(each.verdict.steps.get("calls") for each in probed)
        traits.why_not_compared = next((each.why for each in events if isinstance(each, Unprobed)), "")
    if traits.has_reference:
        traits.compiles = any(each.compile["graphs"] for each in events if isinstance(each, Summary))
    # Where it failed within its first steps, a trial that passes need not run on for hours.
    if may_compare and (traits.has_reference or (swaps and not traits.was_cut)):
        traits.steps = traits.steps or STEPS_BY_DEFAULT
    traits.is_probed |= bool(traits.has_reference or swaps)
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
        if name not in traits.stuck
    ]
