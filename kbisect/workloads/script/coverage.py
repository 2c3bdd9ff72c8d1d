"""Which of a command's kernels were judged. One that runs with no change on runs in the reference too, and was not."""

from dataclasses import dataclass, replace

from kbisect.engine.view import JobNeeded, JournalView
from kbisect.model.coverage import ORIGINAL, CoveredKernel
from kbisect.model.rows import KernelUse
from kbisect.model.trial import Verdict
from kbisect.process.jobs import Job, JobState, Worker
from kbisect.search.model import Request
from kbisect.workloads.script.traits import CommandTraits

_CENSUS = "census"
_SAME_CODE = "its original runs the same code"


@dataclass(kw_only=True)
class TakeCensus(Job[Verdict]):
    is_trial, is_instrumented, slowdown = False, True, 4.0

    def perform(self, worker: Worker) -> Verdict:
        return worker.workload.trial(self, worker)  # type: ignore[arg-type]

    def trials(self, state: JobState[Verdict]) -> list[tuple[list[str], JobState[Verdict]]]:
        state.verdict = state.verdict and replace(state.verdict, traceback="", frames=[], wrote=[])
        return super().trials(state)


def census(view: JournalView, on: int) -> Verdict:
    """Returns the census of the run with these changes on, or raises `JobNeeded`."""
    need = JobNeeded(Request(on, _CENSUS, variant=_CENSUS), TakeCensus(), "Listing the kernels that run")
    return view.require(need).verdict


def covered_kernels(view: JournalView, used: list[KernelUse], on: int) -> list[CoveredKernel]:
    """Returns each kernel of the census of a set of changes, but for those that run inside a swap which covers them."""
    traits = view.traits_as(CommandTraits)
    kept = traits.stuck | dict.fromkeys(traits.kept, "it is on in every run")
    swaps = {row["id"]: row for row in used if not row["within"]}
    others = [row for row in used if row["within"] and not kept.keys() >= set(row["within"])]
    shared = _in_the_reference(others, census(view, 0).kernels if on and others else used)
    why = {row["id"]: f"{row['kind']}, which runs in the reference too" for row in shared} | kept
    # A compiled swap is seen here only as the eager code that it was made from.
    relays = [] if traits.compiles else [name for name, row in swaps.items() if row["is_relay"] and name not in why]
    working = {_name(each) for each in swaps.keys() - relays}
    why |= {each: _SAME_CODE for each in relays if _name(each) not in working}
    for row in shared:
        own = (each for each in row["within"] if each and each not in kept and _is_its_own(each, row["id"]))
        why |= dict.fromkeys(own, f"{_SAME_CODE}, {_name(row['id'])}")
    rows = [*swaps.values(), *(row for row in others if row in shared or "" in row["within"])]
    calls: dict[str, int | None] = dict.fromkeys([*view.session.ids(on & view.session.mask(traits.swaps)), *kept])
    calls |= {row["id"]: row["calls"] for row in rows}
    return [
        CoveredKernel(id=name, calls=count, against=None, why=why[name])
        if name in why
        else CoveredKernel(id=name, calls=count, against=ORIGINAL)
        for name, count in calls.items()
    ]


def _in_the_reference(kernels: list[KernelUse], reference: list[KernelUse]) -> list[KernelUse]:
    """A swap may call a kernel at another site than its original does, and then the name must do."""
    ids = {row["id"] for row in reference}
    moved = {_name(each) for each in ids} - {_name(row["id"]) for row in kernels if row["id"] in ids}
    return [row for row in kernels if row["id"] in ids or _name(row["id"]) in moved]


def _is_its_own(swap: str, kernel: str) -> bool:
    """Whether a kernel ran in a swap's own code, and not in a module that this called."""
    site, place = kernel.partition("@")[2], swap.partition("@")[2]
    return site == place or not (place == "model" or site.startswith(f"{place}."))


def _name(kernel: str) -> str:
    return kernel.partition("@")[0]
