"""Narrowing past the site: first a hunt's own sizes, by trials, then the one call that fails, by steps."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from kbisect.analyses.kernels.parent import CheckKernels
from kbisect.analyses.shadow.parent import JudgeSites
from kbisect.engine.fingerprints import digest
from kbisect.engine.parts import Analysis, ReproContext, Workload
from kbisect.engine.view import JobNeeded, JournalView
from kbisect.model.changes import kernel_name
from kbisect.model.options import option, require_count
from kbisect.model.result import Finding, FindingKind, Result
from kbisect.model.trial import SIDE_EFFECT, SiteRow, Status, Trial, Verdict
from kbisect.oracle import limits
from kbisect.process.jobs import Interposition, Job, JobState, RunTrial, Worker
from kbisect.repro.script import Script
from kbisect.search.evidence import Need
from kbisect.search.model import Plan, Request
from kbisect.search.shrink import FAILS, OTHER, PASSES, Variation, shrink

_STEPS_BY_DEFAULT, _SECONDS_BY_DEFAULT = 150, 120.0
_SIMPLIFICATIONS = {
    "layout": "layout",
    "incoming": "incoming",
    "indices": "has_indices",
    "values": "has_values",
    "parameters": "has_parameters",
}
_NEEDS = {
    "layout": "Only with a {layout} input: a contiguous copy passes.",
    "incoming": "Only with {incoming}: a contiguous copy passes.",
    "indices": "The indices matter: it passes when they are all 0.",
    "values": "The input's values matter: it passes on small whole numbers.",
    "parameters": "The parameters' values matter: it passes on small whole numbers.",
}
_UNSHARED = "Its sizes were kept: only one side reads {}, so a smaller call might be none that the model could make."


@dataclass(kw_only=True)
class CaptureCall(JudgeSites):
    status: Status

    def interposition(self, worker: Worker) -> Interposition:
        from kbisect.analyses.shrink import child

        return child.CallCatcher(worker, self.status, self.has_backward)


class CaptureKernel(CheckKernels):
    def judge(self, worker: Worker, step: Callable[[], int]) -> Any:
        from kbisect.analyses.shrink import child

        return child.KernelCatcher(worker, step, self.only)


@dataclass(kw_only=True)
class ShrinkStep(Job[Verdict]):
    variation: Variation

    is_trial, is_instrumented = False, True

    def perform(self, worker: Worker) -> Verdict:
        from kbisect.analyses.shrink import child

        return child.step(worker, self.variation)

    def trials(self, state: JobState[Verdict]) -> list[tuple[list[str], JobState[Verdict]]]:
        if verdict := state.verdict:
            call = state.progress.get("call")
            if not call or not (state.reply or state.phase == "run"):  # it failed outside the replacement
                verdict = Verdict(Status.INVALID, verdict.detail)
            report = call.verdict.report if call else {}
            state.verdict = replace(verdict, report=report, traceback="", frames=[], mismatch={})
        return super().trials(state)


@dataclass(kw_only=True)
class WriteCallScripts(Job[list[Script]]):
    variation: Variation
    signature: str

    is_trial = False

    def perform(self, worker: Worker) -> list[Script]:
        from kbisect.analyses.shrink import child

        return child.scripts(worker, self.variation, self.signature)


@dataclass(kw_only=True)
class OpenPrompt(Job[None]):
    """A prompt at a captured call. It needs a terminal, and so a process of its own."""

    variation: Variation
    has_to_step: bool
    is_fatal: bool  # the kernel crashes or hangs on it

    is_trial = False

    def perform(self, worker: Worker) -> None:
        from kbisect.analyses.shrink import child

        child.prompt(worker, self.variation, self.has_to_step, self.is_fatal)


class CaughtCall(NamedTuple):
    """A finding's failing call, which lies in the scratch folder."""

    capture: Job[Any]
    on: int  # the changes that were on
    shown: dict[str, Any]  # its smallest form, if that is known: the variation, the status and the signature

    @property
    def variation(self) -> Variation:
        return Variation(**self.shown.get("variation", {"sizes": (), "starts": ()}))


def has_a_call(view: JournalView, finding: Finding) -> bool:
    return _capture(view, finding, {}) is not None


def catch_again(context: ReproContext) -> CaughtCall | None:
    """Catches a finding's call anew, or returns None if no single call shows its failure."""
    view, finding, shrunk = context.view, context.finding, context.finding.shrunk or {}
    if (capture := _capture(view, finding, shrunk.get("sizes", {}))) is None:
        return None
    assert capture.job is not None
    verdict = context.run(capture.job, capture.request.on).verdict
    if (caught := _caught(verdict.sites if verdict else [], finding.status)) is None:
        return None
    shown = shrunk if shrunk.get("change") == caught["change"] else dict(caught)
    return CaughtCall(capture.job, capture.request.on, shown)


@dataclass(frozen=True)
class Shrinker(Analysis):
    shrink: int | None = option(None, "Steps to shrink each finding with; 0 for none.", "N")

    is_optional = True

    def check(self, workload: Workload) -> None:
        require_count("--shrink", self.shrink, 0)

    def explain(self, view: JournalView, plan: Plan, result: Result) -> None:
        needs = []
        for finding in _unlike(view, result.findings) if not plan.request else []:
            # With a flaky failure, a pass would show nothing.
            is_steady = finding.kind == FindingKind.CULPRIT and finding.minimal and finding.failure_rate == 1
            if not is_steady or self.shrink == 0 or view.session.state.options.manual or finding.status == Status.SLOW:
                continue
            if view.traits.sizes or has_a_call(view, finding):
                progress = _Progress(view, finding)
                finding.shrunk = progress.summary
                try:
                    progress.shrink_sizes()
                    progress.shrink_call()
                    progress.summary["complete"] = True
                except Need as need:
                    needs += progress.within_budget(need, self.shrink)
        if needs:
            raise needs[0]

    def repro_scripts(self, context: ReproContext) -> Iterator[Script]:
        if (call := catch_again(context)) is None:
            return
        shown, capture = call.shown, call.capture
        job = WriteCallScripts(
            needs=capture.leaves, sizes=capture.sizes, variation=call.variation, signature=shown.get("signature", "")
        )
        for script in context.run(job, call.on & ~context.view.swaps).reply or []:
            failure = Verdict(Status(shown["status"]), shown["detail"], job.signature)
            yield script.framed(context.framing(call.on), failure)


class _Progress:
    """How far one finding has been shrunk."""

    def __init__(self, view: JournalView, finding: Finding) -> None:
        self.view, self.finding = view, finding
        self.summary: dict[str, Any] = {"facts": [], "steps": 0, "complete": False}
        self._spent: dict[object, float] = {}

    def within_budget(self, need: Need, steps: int | None) -> list[Need]:
        seconds = math.inf if steps else _SECONDS_BY_DEFAULT
        if len(self._spent) >= (steps or _STEPS_BY_DEFAULT) or sum(self._spent.values()) > seconds:
            self.summary["out_of_budget"] = True
            return []
        need.activity += f": {self.finding.changes[-1]}, step {len(self._spent) + 1}"
        return [need]

    def shrink_sizes(self) -> None:
        view, declared = self.view, self.view.traits.sizes
        witness = view.session.history.trials[self.finding.witness or 0].verdict

        def verdict_at(sizes: dict[str, int], on: int) -> Verdict:
            request = Request(on | view.problem.pinned, "shrink", variant=f"sizes={_in_words(sizes)}")
            trial = view.require(JobNeeded(request, RunTrial(sizes=sizes), "Shrinking"))
            self._spend(request, trial.seconds)
            return trial.verdict

        def outcome_of(variation: Variation) -> str:
            if (sizes := dict(zip(declared, variation.sizes, strict=True))) == declared:
                return FAILS
            verdict = verdict_at(sizes, view.session.mask(self.finding.changes))
            if verdict.signature != witness.signature or not _is_clear(verdict.margin, witness.margin):
                return PASSES if verdict.status == Status.PASS and not verdict.idle else OTHER
            # A test may fail at these sizes by itself.
            return FAILS if view.traits.has_reference or verdict_at(sizes, 0).status == Status.PASS else OTHER

        if declared:
            state = shrink(list(declared.items()), [], outcome_of, has_windows=False)
            self.summary["sizes"] = dict(zip(declared, state.best.sizes, strict=True))
            self.summary["facts"] += state.facts
            if state.need:
                raise state.need

    def shrink_call(self) -> None:
        view, summary = self.view, self.summary
        if (capture := _capture(view, self.finding, summary.get("sizes", {}))) is None:
            return
        caught = _caught(view.require(capture).verdict.sites, self.finding.status)
        if not (caught and (kept := caught["kept"])):
            return
        key, on = _call_key(capture.request), capture.request.on & ~view.swaps

        def step(variation: Variation) -> Trial:
            request = Request(on, "shrink", variant=f"step={key} {json.dumps(variation._asdict(), sort_keys=True)}")
            if (trial := view.side_trial(request.variant)) is None:
                job = ShrinkStep(variation=variation, needs=f"call-{key}", sizes=summary.get("sizes", {}))
                raise JobNeeded(request, job, "Shrinking", first=capture)
            return trial

        first = step(Variation(tuple(size for _, size in kept["axes"]), (0,) * len(kept["axes"]))).verdict
        if first.status != caught["status"]:
            return  # the call fails only with the model round it

        def outcome_of(variation: Variation) -> str:
            verdict = (trial := step(variation)).verdict
            self._spend(variation, trial.seconds)
            is_alike = verdict.signature == first.signature and _is_clear(verdict.margin, first.margin)
            is_new_side_effect = verdict.signature == SIDE_EFFECT and first.signature != SIDE_EFFECT
            is_right = verdict.status == Status.PASS or is_new_side_effect
            return FAILS if is_alike else PASSES if is_right else OTHER

        simplifications = [name for name, trait in _SIMPLIFICATIONS.items() if kept.get(trait)]
        state = shrink(kept["axes"], simplifications, outcome_of, has_windows=True)
        best = step(state.best).verdict
        summary |= {**best.report, "status": best.status.value, "detail": best.detail, "signature": best.signature}
        summary["variation"] = {name: list(value) for name, value in state.best._asdict().items()}
        summary |= {"change": caught["change"], "captured_elements": kept["elements"]}
        summary["facts"] += [_NEEDS[name].format(**kept) for name in state.needed] + state.facts
        if unshared := kept.get("unshared"):
            summary["facts"].append(_UNSHARED.format(unshared))
        if state.need:
            raise state.need

    def _spend(self, what: object, seconds: float) -> None:
        self._spent[what] = seconds
        self.summary["steps"] = len(self._spent)


def _capture(view: JournalView, finding: Finding, sizes: dict[str, int]) -> JobNeeded | None:
    if finding.check:
        return _capture_kernel(view, finding)
    on = view.session.mask(finding.changes) | view.problem.pinned
    has_no_call = finding.kind != FindingKind.CULPRIT or finding.status in (Status.SLOW, Status.OUT_OF_MEMORY)
    if has_no_call or not on & view.swaps:
        return None
    request = Request(on, "capture", variant=f"capture={finding.status} {_in_words(sizes)}".strip())
    file = f"call-{_call_key(request)}"
    job = CaptureCall(status=finding.status, sizes=sizes, leaves=file, has_backward=view.has_backward)
    return JobNeeded(request, job, "Catching the call that fails")


def _capture_kernel(view: JournalView, finding: Finding) -> JobNeeded | None:
    rows = view.session.history.trials[finding.witness or 0].verdict.sites
    if not any(row["change"] in finding.changes and "inputs" in row for row in rows):
        return None  # an optimizer or a quantised layer has no single call
    request = Request(0, "capture", variant=f"capture={finding.changes[0]}")
    job = CaptureKernel(only=finding.changes, leaves=f"call-{_call_key(request)}")
    return JobNeeded(request, job, "Catching the call that fails")


def _call_key(capture: Request) -> str:
    return digest([hex(capture.on), capture.variant])


def _in_words(sizes: dict[str, int]) -> str:
    return " ".join(f"{name}:{size}" for name, size in sizes.items())


def _unlike(view: JournalView, findings: list[Finding]) -> list[Finding]:
    """Returns the findings that repeat no earlier one's kernels and failure at other sites, and marks the rest."""
    kernels = {change.id: change.kernel for change in view.changes(view.swaps)} if findings[1:] else {}
    first: dict[object, Finding] = {}
    for finding in findings:
        likeness = (
            finding.signature,
            *sorted(
                kernels.get(change) or (kernel_name(change) if finding.check else change) for change in finding.changes
            ),
        )
        earlier = first.setdefault(likeness, finding)
        finding.like = None if earlier is finding else earlier.changes
    return list(first.values())


def _caught(sites: list[SiteRow], wanted: Status) -> SiteRow | None:
    """Returns the row of the call that a capture saved: the one that failed, or the one in which the process died."""
    rows = [row for row in sites if row.get("kept") and Status(row["status"]).failed]
    return next((row for row in rows if row["status"] in (wanted, Status.WRONG_RESULT)), None)


def _is_clear(margin: float | None, first: float | None) -> bool:
    return margin is None or first is None or margin >= min(limits.CLEAR_MARGIN, first / 2)
