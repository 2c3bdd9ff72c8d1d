"""Any command as a workload, and which of its kernels a hunt has judged."""

import functools
import os
import re
import shlex
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

from kbisect.engine.parts import Rerun, Workload, only
from kbisect.engine.view import JobNeeded, JournalView
from kbisect.errors import UsageError, name_some
from kbisect.model.changes import ChangeInfo, kernel_name
from kbisect.model.options import CHANGES, Options, option, require_count
from kbisect.model.result import Result
from kbisect.model.sections import ORIGINAL, REFERENCE, Coverage, CoveredKernel
from kbisect.model.trial import Check, KernelUse, Status, Verdict
from kbisect.process.jobs import Preloaded, Replay, RunTrial
from kbisect.search.model import Plan, Request
from kbisect.workloads.script.discovery import (
    CHECKS,
    DISCOVERY,
    OWN_HASH_SEED,
    CommandTraits,
    TakeCensus,
    wants_comparing,
)

_ONLY_FOR = "a command, as in `kbisect run {} ... -- python train.py`"
_own = functools.partial(option, panel="For a command", in_repro=True, at_start=True, only_for=_ONLY_FOR)
_CENSUS = "census"
_SAME_CODE = "its original runs the same code"


@dataclass(frozen=True, kw_only=True)
class Command(Workload):
    argv: list[str]
    args: list[str] = _own([], "Added to the end of the command.", "WORDS", panel=CHANGES, flags=("--arg",))
    fail_regex: str | None = _own(None, "Only output that matches is the failure.", "REGEX")
    metric: str | None = _own(None, "Judge the numbers that it captures against the baseline's.", "REGEX")
    reset: str | None = _own(None, "A shell command to run before each trial.", "CMD")
    compare: bool | None = _own(None, "Compare its tensors. Default: unless --metric or --fail-regex is given.")
    steps: int | None = _own(None, "End each trial after N steps. Default: 10, when comparing.", "N")

    kind = "command"
    traits_type = CommandTraits
    starts_interpreter = is_steerable = is_checked = takes_default_steps = True

    @property
    def folder(self) -> Path:
        return Path(self.cwd or "")

    @property
    def title(self) -> str:
        return shlex.join([Path(self.argv[0]).name, *self.argv[1:]])

    @property
    def stem(self) -> str:
        return Path(next((word for word in self.argv if word.endswith((".py", ".sh"))), self.argv[0])).stem

    @property
    def settings(self) -> dict[str, str]:
        return {} if os.sep in self.argv[0] else {f"which {self.argv[0]} is run": str(shutil.which(self.argv[0]))}

    @property
    def variables(self) -> dict[str, str]:
        """A fixed hash seed, so that a set has the same order in a fork of the template and in a new interpreter."""
        return {} if "PYTHONHASHSEED" in os.environ else {"PYTHONHASHSEED": "0", OWN_HASH_SEED: "1"}

    def check(self, options: Options) -> None:
        if options.dtype or options.compile:
            raise UsageError("--dtype and --compile need a hunt file. A command chooses those itself.")
        require_count("--steps", self.steps, 1)
        for flag, pattern in (("--fail-regex", self.fail_regex), ("--metric", self.metric)):
            try:
                re.compile(pattern or "")
            except re.error as error:
                raise UsageError(f"{flag} is no regular expression: {error}.") from None
        for argument in self.args:
            try:
                shlex.split(argument)
            except ValueError as error:
                raise UsageError(f"--arg {argument!r} cannot be split into words: {error}.") from None

    def load(self, options: Options) -> Preloaded:
        from kbisect.workloads.script.child import LoadedCommand

        return LoadedCommand(
            self.argv, self.args, options, self.fail_regex, self.metric, self.reset, self.compare, self.steps
        )

    def rerun(self, changes: list[str]) -> Rerun:
        return Rerun("run", [*only(changes), "--trust=*", "--", *self.argv])

    def rerun_trial(self, view: JournalView, on: int) -> Rerun | None:
        # Where there are other changes, `--only` leaves all of a script's swaps on unless it names one of them.
        leaves_swaps_on = view.present & ~view.swaps and not on & view.swaps
        if self.replay(view) or (leaves_swaps_on and view.swaps):
            return None
        return self.rerun(view.session.ids(on) + ([] if leaves_swaps_on else list(view.traits_as(CommandTraits).kept)))

    def discovery(self, view: JournalView) -> RunTrial | None:
        options = view.session.state.options
        is_compared = wants_comparing(self.compare, self.metric, self.fail_regex)
        if (options.flags or options.env or options.cure or self.args) and not is_compared:
            return None
        return RunTrial(leaves=DISCOVERY, replay=self.replay(view), is_followed=not options.reference)

    def may_run_ahead(self, view: JournalView) -> bool:
        has_private_files = not (self.reset or view.session.state.options.allow_writes)
        return has_private_files and view.traits.has_reference and not (self.metric or self.fail_regex)

    def replay(self, view: JournalView) -> Replay | None:
        """Returns the caught step that all its jobs run, if they do not run the script from its beginning."""
        return None

    def explain(self, view: JournalView, plan: Plan, result: Result) -> None:
        traits = view.traits_as(CommandTraits)
        result.steps = traits.steps if traits.was_cut else None
        result.stuck = [{"change": change, "why": why} for change, why in traits.stuck.items()]
        for finding in result.findings:
            changes = view.changes(view.session.mask(finding.changes))
            finding.made_at = {each.id: "{}:{}".format(*each.made_at) for each in changes if each.made_at}

    def cover(self, view: JournalView, coverage: Coverage) -> str:
        traits = view.traits_as(CommandTraits)
        coverage["never_ran"] = list(traits.idle)
        if not coverage["compared"]:
            rule = "--metric" if self.metric else "--fail-regex" if self.fail_regex else "exit status"
            coverage["judged_by"] = coverage["judged_by"] or f"{rule} alone"
            swaps = [*traits.swaps, *traits.kept, *traits.stuck]
            why = "no tensor was compared"
            coverage["kernels"] = [CoveredKernel(id=each, calls=None, against=None, why=why) for each in swaps]
            return self._why_not_compared(view)
        return self._cover_kernels(view, coverage)

    def _why_not_compared(self, view: JournalView) -> str:
        traits, options = view.traits_as(CommandTraits), view.session.state.options
        if not (traits.must_be_compared or self.compare) or options.manual or "*" in options.trust:
            return ""
        if traits.why_not_compared:
            return f"No tensor was compared: {traits.why_not_compared}. --no-compare judges it by its exit status."
        if traits.has_reference or traits.first_failure:
            return "No tensor was compared, for want of a reference. --no-compare judges it by its exit status alone."
        return (
            "Nothing could be compared: the command called no module and no compiled function. --no-compare judges it "
            "by its exit status alone."
        )

    def _cover_kernels(self, view: JournalView, coverage: Coverage) -> str:
        traits, only = view.traits_as(CommandTraits), view.session.state.options.only
        on = view.allowed & ~view.problem.remedies
        if only:
            on &= view.session.mask(traits.ids_of(only[-1]))
        taken = census(view, on)
        coverage["kernels"] = with_checks(view, covered_kernels(view, taken.kernels, on))
        if taken.status != Status.PASS and not taken.kernels:
            return f"Its kernels could not be listed, since an eager run fails: {taken.detail}. Give --no-compare."
        if taken.judged.get("backwards") and not coverage["backward"]:
            return "It makes backward passes, and none could be compared. Use `backward()`, or give --no-compare."
        if traits.idle and not (taken.kernels or view.present or traits.compiles):
            return f"{name_some(traits.idle)} never ran, so nothing was judged. Use inputs that reach it, or --steps."
        if reason := _why_ranks_drift(view):
            return reason
        names = {kernel_name(each["id"]) for each in coverage["kernels"]}
        options = view.session.state.options
        # A project's references are for all of its scripts, and any one of those may lack the kernel.
        asked = [each.partition("=")[0] for each in options.reference if each not in options.project_references]
        unmet = [each for each in dict.fromkeys(asked) if each.rpartition(".")[2] not in names]
        coverage["never_ran"] += unmet
        if dotted := [each for each in unmet if "." in each]:
            return f"--reference names {name_some(dotted)}, which never ran. Check the name, or give --steps."
        return ""

    def why_no_baseline(self, view: JournalView, baseline: Verdict) -> str:
        traits = view.traits_as(CommandTraits)
        signature, detail = traits.first_failure or ("", "")
        is_its_own = baseline.signature == signature or baseline.status.is_wrong
        if not traits.swaps or is_its_own or baseline.status == Status.COMPILE_ERROR:
            return ""
        own = f"As it stands, it fails: {detail}." if detail else "As it stands, it passes, with nothing compared."
        return (
            f"The script cannot run without its patch, so {name_some(traits.swaps)} could not be judged "
            f"({baseline.detail}). {own} Make it run both ways, or hunt again with --trust to leave a patch on."
        )

    def is_editable(self, view: JournalView, flag: ChangeInfo) -> bool:
        plan = view.traits_as(CommandTraits).plans.get(flag.id)
        return not (plan and plan.discovered)


def _why_ranks_drift(view: JournalView) -> str:
    checks = view.side_trial(CHECKS)
    for row in checks.verdict.sites if checks else ():
        is_in_doubt = row.get("check") == Check.REPLICAS and row["status"] == Status.INVALID
        if is_in_doubt and not view.session.state.options.trusts(row["change"]):
            return (
                f"The ranks drift apart: {row['detail']}. If they are meant to, give --trust {Check.REPLICAS}. "
                "Otherwise hold them against one process, with --good."
            )
    return ""


def census(view: JournalView, on: int) -> Verdict:
    """Returns the census of the run with these changes on, or raises `JobNeeded`."""
    if not on and (checks := view.side_trial(CHECKS)) and checks.verdict.status != Status.INVALID:
        return replace(checks.verdict, status=Status.PASS)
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
    working = {kernel_name(each) for each in swaps.keys() - relays}
    why |= {each: _SAME_CODE for each in relays if kernel_name(each) not in working}
    for row in shared:
        own = (each for each in row["within"] if each and each not in kept and _is_its_own(each, row["id"]))
        why |= dict.fromkeys(own, f"{_SAME_CODE}, {kernel_name(row['id'])}")
    rows = [*swaps.values(), *(row for row in others if row in shared or "" in row["within"])]
    calls: dict[str, int | None] = dict.fromkeys([*view.session.ids(on & view.session.mask(traits.swaps)), *kept])
    calls |= {row["id"]: row["calls"] for row in rows}
    return [
        CoveredKernel(id=name, calls=count, against=None, why=why[name])
        if name in why
        else CoveredKernel(id=name, calls=count, against=REFERENCE if name in traits.referenced else ORIGINAL)
        for name, count in calls.items()
    ]


def against_the_reference(traits: CommandTraits) -> list[CoveredKernel]:
    """Returns the swaps that stay on as covered, for a hunt whose reference runs other code than its trials."""
    return [CoveredKernel(id=each, calls=None, against=REFERENCE) for each in (*traits.kept, *traits.stuck)]


def with_checks(view: JournalView, kernels: list[CoveredKernel]) -> list[CoveredKernel]:
    """Returns the kernels with what their checks held them against, and then the ops of torch's that were judged."""
    checks = view.side_trial(CHECKS)
    rows = {row["change"]: row for row in checks.verdict.sites} if checks else {}
    for kernel in kernels:
        if (row := rows.pop(kernel["id"], None)) is None or kernel["against"]:
            continue
        kernel["why"] = f"it failed the check `{row['check']}`" if row.get("check") else row["detail"]
        kernel["against"] = row["against"] if row["status"] == Status.PASS else None
        if not kernel["why"]:
            del kernel["why"]
    only_in_reference = {each["id"] for each in checks.verdict.kernels} if checks else set()
    passed = (row for name, row in rows.items() if row["status"] == Status.PASS and name not in only_in_reference)
    return kernels + [CoveredKernel(id=row["change"], calls=row["calls"], against=row["against"]) for row in passed]


def _in_the_reference(kernels: list[KernelUse], reference: list[KernelUse]) -> list[KernelUse]:
    """Returns the kernels that run in the reference too."""
    # A swap may call a kernel at another site than its original does, and then the name must do.
    ids = {row["id"] for row in reference}
    moved = {kernel_name(each) for each in ids} - {kernel_name(row["id"]) for row in kernels if row["id"] in ids}
    return [row for row in kernels if row["id"] in ids or kernel_name(row["id"]) in moved]


def _is_its_own(swap: str, kernel: str) -> bool:
    """Whether a kernel ran in a swap's own code, and not in a module that this called."""
    site, place = kernel.partition("@")[2], swap.partition("@")[2]
    return site == place or not (place == "model" or site.startswith(f"{place}."))
