"""From the search's plan to a result: its findings in the user's words, what it covers, and what a recheck shows."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from kbisect import wire
from kbisect.bits import members
from kbisect.engine.parts import Part
from kbisect.engine.planner import SessionPlanner
from kbisect.engine.view import JobNeeded, JournalView
from kbisect.errors import name_some, resume_command
from kbisect.model.changes import kernel_name, settings_as_lines
from kbisect.model.result import Finding, FindingKind, Outcome, Result
from kbisect.model.sections import PROPERTIES, Coverage, unjudged
from kbisect.model.trial import UNSTABLE_REFERENCE, Check, Status, Trial, Verdict
from kbisect.process.jobs import Job
from kbisect.search.model import PASS, Discovery, Doubt, Plan, Request, is_mostly_invalid
from kbisect.session.history import RECHECK

_LACKS_A_TOOL = re.compile(
    r"ModuleNotFoundError|No module named|TritonMissing|working triton|not compiled with|no NVIDIA driver|not installed"
    r"|(?:FileNotFoundError|command not found).*'[\w+-]+'$|NVTX functions|InvalidCxxCompiler|No CUDA GPUs"
)
_COMPARED = (Status.WRONG_RESULT, Status.WRONG_GRADIENT, Status.INVALID)
_NOTHING_COMPARED = "Nothing could be compared: no tensor was found in the result. Pick some with outputs=."
_ONLY_ITSELF = "There was no change to turn off, so the workload was only compared with itself. No kernel was judged."
# A flaky finding is fixed once it would have shown with this chance, at somewhat under the rate that was seen.
_POWER, _LOWER_RATE = 0.99, 0.7


def conclude(planner: SessionPlanner, plan: Plan) -> tuple[Result, JobNeeded | None]:
    """Returns the result so far, and the first side trial that a part or a recheck still needs."""
    view, session = planner.view, planner.session
    needs: list[tuple[Part, JobNeeded]] = []

    @contextmanager
    def asking(part: Part) -> Iterator[None]:
        try:
            yield
        except JobNeeded as need:
            needs.append((part, need))

    findings, caveats = [], [_doubt(view, doubt) for doubt in plan.doubts]
    unstable = _why_unstable(view)
    for found in plan.discoveries:
        objection = ""
        if found.kind != "cure" and unstable and view.verdict_of(found.witness).status in _COMPARED:
            objection = unstable  # a difference from an unstable reference proves nothing
        elif found.kind == "unjudged":
            why = view.verdict_of(found.witness).detail
            objection = f"{name_some(session.ids(found.changes))} could not be judged: {why}"
        for analysis in planner.analyses:
            with asking(analysis):
                objection = objection or analysis.objection(view, plan, found)
        if not objection:
            findings.append(_finding(view, plan, found))
        elif objection not in caveats:
            caveats.append(objection)
    idle = view.changes(plan.never_ran)
    if flags := [change.id for change in idle if change.kind == "flag"]:
        caveats.append(
            f"{name_some(flags)} never arrived, and so could not be judged: no Python process that kbisect could reach "
            "imported that module. Keep PYTHONPATH and KBISECT_PLAN as they are handed in, and leave out -I, -E and -S."
        )
    if others := [change.id for change in idle if change.kind != "flag"]:
        caveats.append(
            f"{name_some(others)} never ran, and so could not be judged. "
            "Narrow the target, or use inputs that reach it."
        )
    result = Result(
        session.name,
        Outcome.STOPPED,
        len(session.history.trials),
        reason=" ".join(caveats),
        never_ran=session.ids(plan.never_ran),
        pinned=session.ids(view.problem.pinned),
        excluded=session.ids(view.problem.excluded & view.present),
        notes=list(session.history.notes),
        diff_trials=sum(len(each) for name, each in session.history.side_trials.items() if name.startswith("diff=")),
    )
    for finding in _without_variants(findings):
        lacks_a_tool = session.state.options.fuzz is not None and _LACKS_A_TOOL.search(finding.detail)
        (result.missing_tools if lacks_a_tool else result.findings).append(finding)
    for part in planner.parts:
        with asking(part):
            part.explain(view, plan, result)
    counts = (view.verdict_of(seen.trial).compared for seen in view.observations if seen.judged)
    result.compared = max((count for count in counts if count is not None), default=None)
    if result.compared == 0 and not result.findings:
        result.reason = f"{result.reason} {_NOTHING_COMPARED}".strip()
    whole = (seen.trial for seen in view.observations if not session.history.trials[seen.trial].until)
    result.coverage = coverage = counted(view, map(view.verdict_of, whole))
    gap, is_failing = "", bool(result.findings) or plan.baseline_failure is not None
    is_waiting = bool(plan.request) or any(not part.is_optional for part, _ in needs)
    if not is_waiting:
        try:
            gap = cover(planner, plan, coverage)
        except JobNeeded as need:
            needs.append((planner.workload, need))
            is_waiting = not is_failing  # a failure stands without it
    baseline = view.verdict_of(plan.baseline_failure) if plan.baseline_failure is not None else None
    if is_waiting:
        result.reason = f"The search has not ended. Go on with {resume_command(session.name)}. {result.reason}".strip()
    elif result.findings or (result.location and result.location["name"] and not view.problem.cure):
        result.outcome = Outcome.FOUND
    elif baseline and (excuse := planner.workload.why_no_baseline(view, baseline)):
        result.outcome, result.reason = Outcome.INCONCLUSIVE, excuse
    elif plan.baseline_failure is not None:
        failure = _baseline_failure(view, plan.baseline_failure, bool(result.location))
        result.outcome, result.reason = Outcome.BASELINE_FAILS, f"{failure} {result.reason}".strip()
    elif coverage["not_finite"]:
        result.outcome, result.reason = Outcome.BASELINE_FAILS, f"{why_not_finite(coverage)} {result.reason}".strip()
    else:
        is_judged = any(seen.outcome == PASS for seen in view.observations)
        result.reason = f"{result.reason} {gap if is_judged else ''}".strip()
        result.outcome = Outcome.INCONCLUSIVE if result.reason else Outcome.NO_FAILURE
        if result.compared and not (result.reason or view.present or view.traits.compiles or coverage["kernels"]):
            result.reason = _ONLY_ITSELF
        result.reason = f"{result.reason} {planner.workload.beyond_a_pass(view)}".strip()
    recheck, first = Recheck(planner, plan, result), needs[0][1] if needs else None
    own = recheck.explain(has_search_ended=not plan.request)
    return result, (own or first) if result.recheck else (first or own)


def _why_unstable(view: JournalView) -> str:
    """Returns how a baseline differed from the reference, or "". The first may have matched it by luck."""
    baselines = (view.verdict_of(seen.trial) for seen in view.observations if not (seen.on or seen.judged))
    return next((verdict.detail for verdict in baselines if verdict.signature == UNSTABLE_REFERENCE), "")


def _finding(view: JournalView, plan: Plan, found: Discovery) -> Finding:
    session = view.session
    witness = plan.baseline_failure if found.kind == "cure" and plan.baseline_failure else found.witness
    verdict = view.verdict_of(witness)
    changes = view.changes(found.changes)
    largest = [session.ids(change)[0] for change, _ in found.contributors if change & found.changes]
    return Finding(
        kind=FindingKind(found.kind),
        changes=list(dict.fromkeys(largest + session.ids(found.changes))),
        status=verdict.status,
        detail=verdict.detail,
        failure_rate=1.0 if found.kind == "cure" else found.rate,
        confidence=found.confidence,
        proof=found.proof,
        signature=verdict.signature,
        witness=witness,
        kernel_wide=[session.state.changes[members(site)[0]].kernel for site in found.wide],
        hidden_by=session.ids(found.hidden_by),
        unproven=session.ids(found.unproven),
        phase=session.history.trials[witness].phase,
        lines=settings_as_lines(changes) if found.kind == "cure" else [],
        minimal=found.minimal,
        ranks=verdict.ranks,
        defined_at=next(
            (view.place_in_words(each.defined_at) for each in changes if each.is_swap and each.defined_at), None
        ),
        classes={each.id: each.module_class for each in changes if each.module_class},
        contributors=[{"change": session.ids(change)[0], "margin": margin} for change, margin in found.contributors],
    )


def _without_variants(findings: list[Finding]) -> list[Finding]:
    """Returns the findings, with each set that only makes a culprit fail in another way moved into its variants."""
    culprits = [each for each in findings if each.kind == FindingKind.CULPRIT and not each.unproven]
    kept = []
    for finding in findings:
        inner = (other for other in culprits if set(other.changes) < set(finding.changes))
        if finding.unproven and (culprit := next(inner, None)):
            more = [change for change in finding.changes if change not in culprit.changes]
            culprit.variants.append(
                {"with": more, "status": finding.status.value, "detail": finding.detail, "witness": finding.witness}
            )
        else:
            kept.append(finding)
    return kept


def _baseline_failure(view: JournalView, trial: int, is_located: bool) -> str:
    verdict = view.verdict_of(trial)
    baseline = view.traits.baseline
    when = "With only the pinned changes on" if view.problem.pinned else baseline[:1].upper() + baseline[1:]
    sentence = f"{when} it already fails ({verdict.status.words}, trial {trial}): {verdict.detail}."
    if view.problem.cure:
        return f"{sentence} No cure was found."
    if view.session.history.trials[trial].at:
        return f"{sentence} Give an earlier one, or mend what keeps it from running."
    if not (verdict.compile.get("compiles") or view.traits.compiles):
        return sentence
    if not is_located:
        locate = resume_command(view.session.name, "--locate")
        sentence += f" {locate} names the part of the compiler that is at fault."
    return f"{sentence} `kbisect run --cure` looks for flags that make it pass."


def _doubt(view: JournalView, doubt: Doubt) -> str:
    verdict = view.verdict_of(doubt.trial)
    failure = f"{verdict.status.words} (trial {doubt.trial}: {verdict.detail})"
    match doubt.kind:
        case "background":
            return (
                f"The baseline is flaky, so no change is blamed for the {failure}. "
                f"It showed in {doubt.seen} of {doubt.runs} runs {view.traits.baseline}."
            )
        case "too_rare":
            return (
                f"The {failure} showed in only {doubt.seen} of {doubt.runs} runs, too rarely to trace. "
                "Make the workload hit it more often, with a loop for instance."
            )
        case "changed":
            suspect = name_some(view.session.ids(view.session.history.trials[doubt.trial].on))
            return (
                f"Something changed during the hunt, so nothing could be proved. The last {doubt.seen} runs of "
                f"{suspect or 'the baseline'} ended otherwise than the first: {failure}. Mend it, and hunt again."
            )
        case "older":
            return (
                f"The {failure} shows in a commit that the good end descends from, so it is older than the range, and "
                "was mended on the way to the good end only. Give an earlier good end."
            )
        case "bad_end_invalid":
            return f"The bad end could not be judged (trial {doubt.trial}): {verdict.detail}"
        case "baseline_invalid":
            return f"The baseline could not be judged (trial {doubt.trial}): {verdict.detail}"
        case _:
            return f"The remaining changes could not be judged (trial {doubt.trial}): {verdict.detail}"


def counted(view: JournalView, verdicts: Iterable[Verdict]) -> Coverage:
    """Returns the coverage of these trials, with no kernel yet."""
    judged = [each for each in verdicts if each.status != Status.INVALID]
    passed = [each for each in judged if each.status == Status.PASS]
    compared = [each.judged for each in passed or judged if each.compared]
    is_manual = view.session.state.options.manual
    return Coverage(
        compared=bool(compared) and not is_manual,
        judged_by="your own verdicts" if is_manual else "",
        forward=min((each.get("calls", 0) for each in compared), default=0),
        backward=min((each.get("backwards", 0) for each in compared), default=0),
        update=min((each.get("updates", 0) for each in compared), default=0),
        kernels=[],
        never_ran=[],
        not_finite=next((each.not_finite for each in passed if each.not_finite), None),
    )


def _why_kernels_are_unjudged(view: JournalView, coverage: Coverage) -> str:
    """Returns a sentence on the kernels that were held against nothing, or "" if there are none."""
    if not (kernels := unjudged(coverage)):
        return ""
    names = list(dict.fromkeys(kernel_name(each["id"]) for each in kernels))
    reference = resume_command(view.session.name, f"--reference={names[0]}=DOTTED.NAME")
    trust = resume_command(view.session.name, *(f"--trust={name}" for name in names[:8]))
    return (
        f"{name_some([each['id'] for each in kernels], 4)} ran, and could not be judged. To compare one with plain "
        f"code of yours, run {reference}. To skip them, run {trust}."
    )


def why_not_finite(coverage: Coverage) -> str:
    return (
        f"The run gives a NaN or an infinity even with every change off, so nothing after that is judged "
        f"({coverage['not_finite']}). "
        "`kbisect diff` names the op that makes it."
    )


def cover(planner: SessionPlanner, plan: Plan, coverage: Coverage) -> str:
    """Has the workload complete the coverage. Returns why that is too little for a pass, or "" if it is enough."""
    view = planner.view
    for analysis in planner.analyses:
        analysis.prepare_coverage(view, plan)
    reason = planner.workload.cover(view, coverage)
    for kernel in coverage["kernels"]:
        if kernel["against"] in (None, PROPERTIES) and view.session.state.options.trusts(kernel["id"]):
            kernel["trusted"] = True
    return f"{reason} {_why_kernels_are_unjudged(view, coverage)}".strip()


def runs_to_settle(finding: Finding) -> int:
    rate = finding.failure_rate or 1.0
    return 1 if rate == 1 else math.ceil(math.log(1 - _POWER) / math.log(1 - _LOWER_RATE * rate))


class Recheck:
    """Settles whether findings still fail. Unasked, it settles those from before an edit, once the search has ended."""

    def __init__(self, planner: SessionPlanner, plan: Plan, result: Result) -> None:
        self.planner, self.plan, self.result = planner, plan, result
        self.view, self.history = planner.view, planner.session.history
        self._needs: list[JobNeeded] = []

    @property
    def is_last_word(self) -> bool:
        """Whether a recheck was asked for, and the search has not gone on since it ended."""
        if (after := self.history.recheck_after) is None:
            return False
        own = [trial.number for trial in self.history.side_trials.get(RECHECK, []) if trial.number > after]
        last = max(own, default=after)
        later = (self.history.trials[number] for number in reversed(self.history.sequence) if number > last)
        return not (own and any(trial.on for trial in later))

    def explain(self, has_search_ended: bool) -> JobNeeded | None:
        """Adds the recheck to the result, and returns the next trial that it needs."""
        result, is_asked = self.result, self.is_last_word
        if not (self.history.earlier or is_asked):
            return None
        current = {(each.kind, *sorted(each.changes)): each for each in result.failures}
        known = {key: wire.convert(each, Finding) for key, each in self.history.earlier.items()}
        earlier = [each for key, each in known.items() if key not in current and self._is_due(each)]
        for finding in [*earlier, *current.values()] if is_asked else earlier:
            self._settle(finding, is_asked)
        if not is_asked:
            result.earlier_findings = earlier
            return next(iter(self._needs), None) if has_search_ended else None
        result.findings = [
            current.get(key, each) for key, each in (known | current).items() if key in current or each in earlier
        ]
        if result.divergence and not result.divergence["trials"]:  # it was of the sources as they were
            result.divergence = None
        self._conclude()
        return next(iter(self._needs), None)

    def _is_due(self, finding: Finding) -> bool:
        """Returns whether an earlier finding is to be rechecked, and was not withdrawn by a mark, a pin or trials."""
        witness = self.history.trials.get(finding.witness or 0)
        return self.is_last_word or witness is None or not self.view.is_current(witness)

    def _settle(self, finding: Finding, is_asked: bool) -> None:
        view, session = self.view, self.planner.session
        own = 0 if finding.kind == FindingKind.CURE else session.mask(finding.changes) & view.present
        on = 0 if finding.check else self.planner.workload.as_of_today(view, own | view.problem.pinned)
        signature = finding.signature or session.history.trials[finding.witness or 0].verdict.signature
        finding.now = finding.rechecked = None
        job = next(filter(None, (each.recheck_job(view, finding) for each in self.planner.analyses)), None)
        if (runs := self._runs(on, runs_to_settle(finding), signature, is_asked, job, finding)) is None:
            return
        verdicts = [_verdict_on(finding, view.verdict(trial)) for trial in runs]
        failed = sorted((each for each in verdicts if each.status.failed), key=lambda each: each.signature != signature)
        passes = [each for each in verdicts if each.status == Status.PASS]
        idle = [change for change in finding.changes if passes and all(change in each.idle for each in passes)]
        if failed:
            finding.now, detail = "fails" if failed[0].signature == signature else "changed", failed[0].detail
        elif len(passes) < runs_to_settle(finding) or idle:
            detail = f"{idle[0]} never ran" if idle else verdicts[-1].detail
        elif (witness := session.history.trials.get(finding.witness or 0)) and self._is_unchanged(witness):
            detail = "it did not show again, although no source, package or option has changed"
        else:
            finding.now, detail = "fixed", ""
        gone = session.ids(session.mask(finding.changes) & ~view.present)
        finding.rechecked = {"trials": [trial.number for trial in runs], "detail": detail, "gone": gone}

    def _is_unchanged(self, witness: Trial) -> bool:
        """Returns whether the sources, packages and options are known to be those that the witness ran with."""
        # A commit's failure is rechecked in the work tree, which no fingerprint holds.
        return self.view.is_current(witness) and not (witness.at or self.history.kept)

    def _runs(
        self,
        on: int,
        wanted: int,
        signature: str | None,
        is_asked: bool = True,
        job: Job[Any] | None = None,
        finding: Finding | None = None,
    ) -> list[Trial] | None:
        """Returns a set's runs once it has failed with this signature or has had enough. None while it needs more."""
        view, history = self.view, self.history
        runs = [trial for trial in view.runs_of(RECHECK, on) if trial.instrumented == bool(job and job.is_instrumented)]
        if is_asked:
            runs = [trial for trial in runs if trial.number > (history.recheck_after or 0)]
        elif job is None:
            runs += [history.trials[seen.trial] for seen in view.observations if seen.on == on]
        verdicts = (_verdict_on(finding, view.verdict(trial)) for trial in runs)
        judged = [verdict for verdict in verdicts if verdict.status != Status.INVALID]
        has_failed = any(each.status.failed and signature in (None, each.signature) for each in judged)
        if has_failed or len(judged) >= wanted or is_mostly_invalid(len(runs), len(judged)):
            return runs
        request = Request(on, RECHECK, clean=len(judged) == wanted - 1, variant=RECHECK)
        request, job = (Request(0, "baseline"), None) if history.baseline.needs_more_runs else (request, job)
        self._needs.append(JobNeeded(request, job, "Rechecking against today's sources"))
        return None

    def _conclude(self) -> None:
        view, result, workload = self.view, self.result, self.planner.workload
        all_on = baseline = None
        if view.session.state.options.fuzz is None:  # a fuzz has no all-on: its flags contradict each other
            wide = [runs_to_settle(each) for each in result.findings if each.kernel_wide and each.now == "fixed"]
            everything = workload.as_of_today(view, view.allowed & ~view.problem.remedies)
            all_on = self._outcome(everything, max(wide, default=1))
        if any(each.now == "changed" for each in result.findings):  # perhaps nothing runs at all
            baseline = self._outcome(view.problem.pinned, 1)
        states = {each.now for each in result.findings} | {_now_of(all_on)}
        gap = self._gap(all_on["trial"]) if all_on and states == {"fixed"} and not self._needs else ""
        result.recheck = {"complete": not self._needs, "all_on": all_on, "baseline": baseline}
        result.reason = ""
        if self._needs:
            result.outcome, result.reason = Outcome.STOPPED, f"Go on with {resume_command(result.session)}."
        elif states == {"fixed"}:
            result.outcome, result.reason = Outcome.INCONCLUSIVE if gap else Outcome.NO_FAILURE, gap
        else:
            result.outcome = Outcome.FOUND if states & {"fails", "changed"} else Outcome.INCONCLUSIVE
            if baseline and baseline["status"] != Status.PASS:
                result.reason = f"It fails {view.traits.baseline} too: {baseline['detail']}"
            elif "fails" not in {each.now for each in result.findings}:
                result.reason = f"{resume_command(result.session)} searches today's sources."

    def _gap(self, all_on: int) -> str:
        """Returns why the trial with everything on is no pass. A crash is mended although nothing is compared."""
        self.result.coverage = coverage = counted(self.view, [self.view.verdict_of(all_on)])
        try:
            gap = cover(self.planner, self.plan, coverage)
        except JobNeeded as need:
            self._needs.append(need)
            return ""
        if coverage["not_finite"]:
            return why_not_finite(coverage)
        return gap if coverage["compared"] else ""

    def _outcome(self, on: int, wanted: int) -> dict[str, Any] | None:
        if (runs := self._runs(on, wanted, None)) is None:
            return None
        trial = max(runs, key=lambda each: (each.verdict.status.failed, each.verdict.status == Status.PASS))
        return {"status": trial.verdict.status.value, "detail": trial.verdict.detail, "trial": trial.number}


def _verdict_on(finding: Finding | None, verdict: Verdict) -> Verdict:
    """Returns what a trial says of a finding. A run of the checks has a verdict for each kernel."""
    if finding is None or not finding.check:
        return verdict
    rows = [
        row
        for row in verdict.sites
        if {row["change"], kernel_name(row["change"])} & {*finding.changes, *finding.kernel_wide}
        or finding.check == row.get("check") == Check.REPLICAS
    ]
    if not rows:  # the kernel no longer runs, unless the run was cut short
        return verdict if verdict.status == Status.INVALID else Verdict(Status.PASS)
    worst = max(rows, key=lambda row: (Status(row["status"]).failed, row["status"] != Status.PASS))
    return Verdict(Status(worst["status"]), worst["detail"], worst["signature"])


def _now_of(outcome: dict[str, Any] | None) -> str | None:
    status = Status(outcome["status"]) if outcome else Status.PASS
    return "fails" if status.failed else "fixed" if status == Status.PASS else None
