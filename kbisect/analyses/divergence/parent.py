"""`kbisect diff`: which runs it takes to find the first divergence, and the answer that their traces give."""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, cast

from kbisect.bits import within
from kbisect.engine.parts import Analysis, Workload
from kbisect.engine.view import JobNeeded, JournalView
from kbisect.errors import UsageError
from kbisect.model.divergence import (
    FORWARD,
    Divergence,
    FirstDivergence,
    FirstOp,
    Focus,
    ModuleRow,
    OpRow,
    RanRow,
    Trace,
    TraceMode,
    order_of,
    row_key,
)
from kbisect.model.options import option
from kbisect.model.result import Finding, FindingKind, Result
from kbisect.model.trial import Status, Trial, Verdict
from kbisect.oracle import limits
from kbisect.process.jobs import JobState, RunTrial, Worker
from kbisect.search.model import PASS, Plan, Request

_RAISES = (Status.EXCEPTION, Status.COMPILE_ERROR, Status.OUT_OF_MEMORY)
_JUDGED = (Status.PASS, Status.WRONG_RESULT, Status.WRONG_GRADIENT)
_GIVEN = "given"
_ACTIVITIES = {
    TraceMode.FREE: "Comparing each module with the reference's",
    TraceMode.OWN: "Finding each module's own error",
    TraceMode.COMPILED: "Comparing the compiled run with the reference",
    TraceMode.OPS: "Listing the ops of the module at which they part",
    TraceMode.FINITE: "Tracing the first NaN or Inf",
}


@dataclass
class Look:
    """The runs that compare the modules in the same few steps."""

    focus: Focus
    free: Trial
    is_known_to_fail: bool
    is_compiled: bool
    own: Trial | None = None
    compiled: Trial | None = None

    @property
    def whole(self) -> Trial:
        """The run that is most like the user's."""
        return self.compiled or self.free

    @property
    def has_errors(self) -> bool:
        return any(row["total"] or row["inherited"] for trace in self.free.verdict.traces for row in trace.modules)

    @property
    def elsewhere(self) -> tuple[str, int] | None:
        """The suite and the step in which it goes wrong, if it does so only outside those that were looked at."""
        verdict = self.free.verdict
        if any(trace.first for trace in verdict.traces):
            return None
        if (suite := verdict.mismatch.get("suite", self.focus.suite)) != self.focus.suite:
            return suite, 1
        last = _earliest(_endings(self.free))
        return (suite, last["step"]) if last and last["step"] not in self.focus.steps else None

    @property
    def first(self) -> FirstDivergence | None:
        """The first divergence that these runs show. Within one step and pass, the more exact evidence wins."""
        own, free = (trial.verdict.traces if trial else [] for trial in (self.own, self.free))
        is_measured = self.own is not None and self.own.verdict.status in _JUDGED
        found = [trace.first for trace in own]
        if self.is_known_to_fail or self.free.verdict.status.failed:
            endings = _endings(self.free)
            if not any(found):
                found += [trace.doubted for trace in own]
            # Small errors may only add up, and then none is a module's own.
            if not (any(found) and is_measured) or _is_before(_earliest(endings), _earliest(found)):
                found += [*(trace.first for trace in free), *(trace.doubted for trace in free)]
            found += endings
        first = _earliest(found) or _earliest(_endings(self.compiled) if self.compiled else [])
        return first and self._at_the_sites_output(first)

    @property
    def not_finite_at(self) -> int | None:
        steps = (trace.not_finite_at for trace in self.free.verdict.traces)
        return min((step for step in steps if step is not None), default=None)

    def _at_the_sites_output(self, first: FirstDivergence) -> FirstDivergence:
        """Returns the divergence in the site's own result, where it first shows in what the site hands to a part."""
        for other in (trace.first for trace in self.free.verdict.traces):
            is_same_site = other and (order_of(other), other["site"]) == (order_of(first), first["site"])
            if other and is_same_site and other["tensor"] != first["tensor"]:
                detail = f"{other['detail']}\nIt first shows in {first['detail']}"
                return other | {"detail": detail, "kept": first["kept"] + other["kept"]}
        return first


def _agreeing_in(free: Trial) -> list[str]:
    rows = [(_key(row), row["total"]) for trace in free.verdict.traces for row in trace.modules]
    wrong = {key for key, total in rows if total is None or total > 1}
    return sorted({key for key, _ in rows} - wrong)


def _obstacle(look: Look, control: Trial | None) -> str:
    verdict = look.whole.verdict
    if control and (control.verdict.status != Status.PASS or any(each.first for each in control.verdict.traces)):
        why = control.verdict.detail or "its modules give other results"
        return f"With no change on it differs from the reference too, so nothing can be blamed: {why}"
    if verdict.status == Status.INVALID and not look.first:
        return f"It could not be compared with the reference: {verdict.detail}"
    if verdict.status.failed and not look.first:
        what = "It" if verdict.traces else "It, or the reference,"
        return f"{what} ends before any tensor is seen to differ ({verdict.status.words}): {verdict.detail}"
    if not any(each.is_followed for each in verdict.traces):
        return "Nothing could be compared: it called no module and no compiled function."
    return ""


def _remarks(look: Look, first: FirstDivergence | None, own: Trace) -> list[str]:
    remarks = []
    if look.compiled:
        remarks.append(
            "Hooks would alter a compiled graph, so the modules were compared in an eager run, where they agree. "
            "Of the compiled run, only its outputs, gradients and weights were seen."
            + (" --locate looks inside the compiler." if first else "")
        )
        remarks += [f"Some of it ran eagerly: {why}" for why in look.compiled.verdict.compile.get("fallbacks", [])]
    elif look.free.verdict.compile.get("graphs"):
        remarks.append("Hooks would alter a compiled graph, so the modules inside those were not seen.")
    elif look.is_compiled:
        remarks.append(
            "This is from an eager run, since hooks would alter a compiled graph. The compiled code was not compared."
        )
    if look.own and look.own.verdict.status not in (*_JUDGED, look.free.verdict.status):
        remarks.append(
            f"Some modules could not be judged by themselves. "
            f"The run fails when they are given the reference's inputs: {look.own.verdict.detail}"
        )
    if first and look.own and not (own.first or own.doubted) and first["tensor"] != "exception":
        remarks.append("No module is wrong by itself: small errors add up, and pass the limit here.")
    if (doubted := own.doubted) and not (first and first["site"] == doubted["site"]):
        remarks.append(
            f"Not blamed: {doubted['tensor']} differs in {doubted['site']}, at step {doubted['step']}, but a "
            "choice between nearly equal values, or another layout, would explain that."
        )
    return remarks


def _endings(trial: Trial) -> list[FirstDivergence | None]:
    """Returns where the run as a whole failed: at a result that differs, or at an exception."""
    verdict = trial.verdict
    raised = [each.raised | {"detail": verdict.detail} for each in verdict.traces if each.raised]
    return [*(trace.parted for trace in verdict.traces), *(raised if verdict.status in _RAISES else [])]


def _earliest(found: list[FirstDivergence | None]) -> FirstDivergence | None:
    return min(filter(None, found), key=order_of, default=None)


def _is_before(one: FirstDivergence | None, other: FirstDivergence | None) -> bool:
    return bool(one and other and order_of(one) < order_of(other))


def _rank_of(first: FirstDivergence | None, look: Look) -> int:
    traces = (look.own or look.whole).verdict.traces
    sites = [found and (order_of(found), found["site"]) for found in (each.first or each.parted for each in traces)]
    wanted = first and (order_of(first), first["site"])
    return sites.index(wanted) if wanted in sites else 0


def first_op(expected: list[OpRow], actual: list[OpRow]) -> FirstOp | None:
    """Returns the first op whose result the reference lacks, and which leads to none that it has."""

    def is_alike(one: OpRow, other: OpRow) -> bool:
        share = limits.SAME_SKETCH * max(one["rounding"], other["rounding"]) ** 0.75
        return all(math.isclose(*pair, rel_tol=share) for pair in zip(one["sketch"], other["sketch"], strict=True))

    # Other code may take another way to the same result, and the steps of that way are harmless.
    harmless, used = set[int](), {len(actual) - 1}
    for place, op in reversed(list(enumerate(actual))):
        if place in harmless or any(is_alike(op, other) for other in expected):
            harmless |= {place, *op["reads"]}
        used |= set(op["reads"]) if place in used else set()
    found = next((actual[place] for place in sorted(used - harmless) if expected and actual), None)
    return found and FirstOp(name=found["name"], source=found["source"], text=found["text"])


def _trace(trial: Trial | None, rank: int) -> Trace:
    return trial.verdict.traces[rank] if trial and trial.verdict.traces[rank:] else Trace()


def _key(row: ModuleRow) -> str:
    return row_key(row["step"], row["pass"], row["site"], row["call"])


def _joined(free: list[ModuleRow], own: list[ModuleRow] | None) -> list[ModuleRow]:
    """Returns the free run's rows, each with its own error. An `own` of None means that nothing differs at all."""
    errors = {_key(row): row["own"] for row in own or []}
    return [row | {"own": 0.0 if own is None else errors.get(_key(row))} for row in free]


@dataclass(kw_only=True)
class TracedTrial(RunTrial):
    """A trial whose head is a tracer."""

    is_instrumented, slowdown = True, 20.0

    def tracer(self, worker: Worker, process: str) -> Callable[..., Any]:
        from kbisect.analyses.divergence.child import tracer_for

        assert self.focus is not None
        return partial(tracer_for, self.focus, worker.reporter, process)

    def trials(self, state: JobState[Verdict]) -> list[tuple[list[str], JobState[Verdict]]]:
        if state.verdict:
            traces = [trace for _, each in sorted(state.progress.items()) for trace in each.verdict.traces]
            state.verdict = replace(state.verdict, traces=traces)
        return super().trials(state)


@dataclass(frozen=True)
class FirstDivergenceFinder(Analysis):
    diff: bool = option(False, "After the search, show where the first finding first goes wrong.")
    diff_of: list[str] | None = option(None)  # the changes to diff, without waiting for the search

    def check(self, workload: Workload) -> None:
        if self.diff and not workload.is_steerable:
            raise UsageError("A diff needs a hunt file or a command.")

    def explain(self, view: JournalView, plan: Plan, result: Result) -> None:
        if not self.diff or (plan.request and self.diff_of is None) or not view.session.state.traits:
            return
        on = usual_set(view, next(iter(result.failures), None))
        on = on if self.diff_of is None else view.session.mask(self.diff_of) & view.present
        is_known_to_fail = any(within(view.session.mask(each.changes), on) for each in result.findings)
        diff = _Diff(view, on, is_known_to_fail)
        try:
            diff.run()
        finally:
            result.first_divergence, result.divergence = diff.concluded()


def usual_set(view: JournalView, finding: Finding | None) -> int:
    """Returns the least set of changes that shows a finding's failure; with no finding, all but the remedies."""
    if finding is None:
        everything = view.allowed & ~view.problem.remedies
        return cast(Workload, view.source).as_of_today(view, everything) if view.source.has_two_sources else everything
    return view.problem.pinned | (0 if finding.kind == FindingKind.CURE else view.session.mask(finding.changes))


@dataclass
class _Diff:
    view: JournalView
    on: int
    is_known_to_fail: bool
    looks: list[Look] = field(default_factory=list)
    best: Look | None = None
    finite: Trial | None = None
    control: Trial | None = None
    ops: list[Trial] = field(default_factory=list)  # of the reference, and of the set
    is_complete: bool = False

    def run(self) -> None:
        look = self._look(self._first_focus())
        if (later := look.elsewhere) is not None:
            look = self._look(_focus_on(*later))
        self.best = look
        self._deepen(look)
        # A fault can show in a module some steps before it shows in the model's results.
        clean = 0
        while (first := self.best.first) and first["step"] - 1 not in (-1, clean, *self.best.focus.steps):
            halfway = min(first["step"] - 1, (clean + first["step"] + 2) // 2)
            earlier = self._look(_focus_on(look.focus.suite, halfway))
            self._deepen(earlier, is_best=False)
            if earlier.first and earlier.first["step"] < first["step"]:
                self.best = earlier
            else:
                clean = max(earlier.focus.steps)
        if (step := self.best.not_finite_at) is not None:
            self.finite = self._trial(replace(self.best.focus, watched_step=step), TraceMode.FINITE)
        has_passed = any(seen.outcome == PASS and not seen.on for seen in self.view.observations)
        if self.best.first and self.on and not has_passed:
            self.control = self._trial(self.best.focus, TraceMode.FREE, on=0)
        has_like_ops = self.view.source.has_two_sources and not _trace(self.best.free, 0).is_in_another_layout
        if (first := self.best.first) and first["pass"] == FORWARD and has_like_ops:
            site = _trace(self.best.free, 0).renamed.get(first["site"], first["site"])
            focus = replace(self.best.focus, watched_step=first["step"], watched_site=site)
            self.ops = [self._trial(focus, TraceMode.OPS, on) for on in (0, self.on)]
        self.is_complete = True

    def concluded(self) -> tuple[FirstDivergence | None, Divergence]:
        trials = [each for look in self.looks for each in (look.free, look.own, look.compiled)]
        divergence = Divergence(
            changes=self.view.session.ids(self.on),
            complete=self.is_complete,
            compared=False,
            suite=_GIVEN,
            module_steps=[],
            modules=[],
            steps=[],
            texts=None,
            not_finite=None,
            ran=[],
            remarks=[],
            trials=sorted(trial.number for trial in (*trials, self.finite, self.control, *self.ops) if trial),
        )
        if (best := self.best) is None:
            return None, divergence
        first, obstacle = best.first, _obstacle(best, self.control)
        if first and self.ops and (op := first_op(*(_trace(each, 0).ops for each in self.ops))):
            first = first | {"op": op}
        rank = _rank_of(first, best)  # of several ranks, the one that goes wrong first
        free, own, whole = (_trace(trial, rank) for trial in (best.free, best.own, best.whole))
        traced = [trace.not_finite for trace in self.finite.verdict.traces if trace.not_finite] if self.finite else []
        divergence |= {
            "compared": not obstacle,
            "suite": best.focus.suite,
            "module_steps": sorted({row["step"] for row in free.modules}),
            "modules": _joined(free.modules, own.modules if best.has_errors else None),
            "classes": free.classes,
            "steps": whole.steps,
            "texts": whole.texts,
            "not_finite": min(traced, key=lambda each: each["step"], default=None),
            "ran": free.ran + [RanRow(change=each, calls=0, by_inputs=[]) for each in best.free.verdict.idle],
            "remarks": [obstacle] if obstacle else [*_remarks(best, first, own), *free.remarks],
        }
        return first if self.is_complete and not obstacle else None, divergence

    @property
    def _compiles(self) -> bool:
        trials = self.view.session.history.trials.values()
        has_graphs = any(each.verdict.compile.get("graphs") for each in trials if not each.instrumented)
        return self.view.traits.compiles or has_graphs

    def _first_focus(self) -> Focus:
        """Returns the focus of a diff of this set that has begun; or else one on the step where a trial went wrong."""
        history = self.view.session.history
        for variant in history.side_trials:
            if variant.startswith("diff=free") and self.view.side_trial(variant, self.on):
                suite, steps, _ = json.loads(variant.partition(" #")[2])
                return Focus(suite=suite, steps=steps)
        verdict = self.view.worst_at(self.on)
        mismatch = verdict.mismatch if verdict else {}
        return _focus_on(mismatch.get("suite", _GIVEN), mismatch.get("step", int("suite" in mismatch or not mismatch)))

    def _look(self, focus: Focus) -> Look:
        look = Look(focus, self._trial(focus, TraceMode.FREE), self.is_known_to_fail, self._compiles)
        self.looks.append(look)
        return look

    def _deepen(self, look: Look, is_best: bool = True) -> None:
        if look.has_errors:
            look.own = self._trial(replace(look.focus, agreeing=_agreeing_in(look.free)), TraceMode.OWN)
        if is_best and not look.first and look.is_compiled:
            look.compiled = self._trial(look.focus, TraceMode.COMPILED)

    def _trial(self, focus: Focus, mode: TraceMode, on: int | None = None) -> Trial:
        on = self.on if on is None else on
        about = json.dumps([focus.suite, focus.steps, focus.watched_step])
        request = Request(on, "diff", variant=f"diff={mode} #{about}")
        session = self.view.session
        stem = f"trial-{max(session.history.trials, default=0) + 1}"
        focus = replace(focus, mode=mode, keep_in=str(session.folder.absolute()), keep_as=stem)
        job = TracedTrial(focus=focus, parts=None if mode == TraceMode.COMPILED else [], keeps_step=True)
        return self.view.require(JobNeeded(request, job, _ACTIVITIES[mode]))


def _focus_on(suite: str, step: int) -> Focus:
    """Returns a focus on a step, on the one before to show that it is the first, and on step 0."""
    # Most faults that the model's results hide are in step 0.
    return Focus(suite=suite, steps=sorted({0, max(0, step - 1), step}))
