"""The search's plan, put into the words and ids that a user reads."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from kbisect.bits import members
from kbisect.engine.coverage import counted, cover, why_not_finite
from kbisect.engine.parts import Part
from kbisect.engine.planning import SessionPlanner
from kbisect.engine.rechecks import Recheck
from kbisect.engine.view import JobNeeded, JournalView
from kbisect.errors import name_some, resume_command
from kbisect.model.changes import settings_as_lines
from kbisect.model.result import Finding, Outcome, Result
from kbisect.model.trial import UNSTABLE_REFERENCE, Status
from kbisect.search.model import PASS, Discovery, Doubt, Plan

_LACKS_A_TOOL = re.compile(
    r"ModuleNotFoundError|No module named|TritonMissing|working triton|not compiled with|no NVIDIA driver|not installed"
    r"|(?:FileNotFoundError|command not found).*'[\w+-]+'$|NVTX functions|InvalidCxxCompiler|No CUDA GPUs"
)
_COMPARED = (Status.WRONG_RESULT, Status.WRONG_GRADIENT, Status.INVALID)
_NOTHING_COMPARED = "Nothing could be compared: no tensor was found in the result. Pick some with outputs=."
_ONLY_ITSELF = "There was no change to turn off, so the workload was only compared with itself. No kernel was judged."


def conclude(planner: SessionPlanner, plan: Plan) -> tuple[Result, JobNeeded | None]:
    """With the first side trial that a part still needs."""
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
            objection = unstable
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
    result.coverage = coverage = counted(view, (view.verdict_of(seen.trial) for seen in view.observations))
    gap, is_failing = "", bool(result.findings) or plan.baseline_failure is not None
    is_waiting = bool(plan.request) or any(not part.is_optional for part, _ in needs)
    if not is_waiting:
        try:
            gap = cover(view, planner.workload, coverage)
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
        result.outcome = Outcome.BASELINE_FAILS
        result.reason = (
            f"{_baseline_failure(view, plan.baseline_failure, bool(result.location))} {result.reason}".strip()
        )
    elif coverage["not_finite"]:
        result.outcome, result.reason = Outcome.BASELINE_FAILS, f"{why_not_finite(coverage)} {result.reason}".strip()
    else:
        is_judged = any(seen.outcome == PASS for seen in view.observations)
        result.reason = f"{result.reason} {gap if is_judged else ''}".strip()
        result.outcome = Outcome.INCONCLUSIVE if result.reason else Outcome.NO_FAILURE
        if result.compared and not (result.reason or view.present or view.traits.compiles):
            result.reason = _ONLY_ITSELF
        result.reason = f"{result.reason} {planner.workload.beyond_a_pass(view)}".strip()
    recheck, first = Recheck(planner, result), needs[0][1] if needs else None
    own = recheck.explain(has_search_ended=not plan.request)
    return result, (own or first) if result.recheck else (first or own)


def _why_unstable(view: JournalView) -> str:
    """The first baseline may repeat the reference by luck. If a later one does not, a difference proves nothing."""
    unjudged = (view.verdict_of(seen.trial) for seen in view.observations if not (seen.on or seen.judged))
    return next((verdict.detail for verdict in unjudged if verdict.signature == UNSTABLE_REFERENCE), "")


def _finding(view: JournalView, plan: Plan, found: Discovery) -> Finding:
    session = view.session
    witness = plan.baseline_failure if found.kind == "cure" and plan.baseline_failure else found.witness
    verdict = view.verdict_of(witness)
    largest = [session.ids(change)[0] for change, _ in found.contributors if change & found.changes]
    return Finding(
        kind=found.kind,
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
        lines=settings_as_lines(view.changes(found.changes)) if found.kind == "cure" else [],
        minimal=found.minimal,
        contributors=[{"change": session.ids(change)[0], "margin": margin} for change, margin in found.contributors],
    )


def _without_variants(findings: list[Finding]) -> list[Finding]:
    """A set that holds a culprit, and only makes it fail in another way, is a remark on that culprit."""
    kept = []
    for finding in findings:
        inner = (other for other in findings if other.kind == "culprit" and set(other.changes) < set(finding.changes))
        if finding.unproven and (culprit := next((other for other in inner if not other.unproven), None)):
            more = [change for change in finding.changes if change not in culprit.changes]
            culprit.variants.append(
                {"with": more, "status": finding.status.value, "detail": finding.detail, "witness": finding.witness}
            )
        else:
            kept.append(finding)
    return kept


def _baseline_failure(view: JournalView, trial: int, is_located: bool) -> str:
    verdict = view.verdict_of(trial)
    when = (
        "With only the pinned changes on"
        if view.problem.pinned
        else view.traits.baseline[:1].upper() + view.traits.baseline[1:]
    )
    sentence = f"{when} it already fails ({verdict.status.words}, trial {trial}): {verdict.detail}."
    if view.problem.cure:
        return f"{sentence} No cure was found."
    if view.session.history.trials[trial].at:
        return f"{sentence} Give an earlier one, or mend what keeps it from running."
    if not (verdict.compile.get("compiles") or view.traits.compiles):
        return sentence
    locate = f" {resume_command(view.session.name, '--locate')} names the part of the compiler that is at fault."
    return f"{sentence}{locate * (not is_located)} `kbisect run --cure` looks for flags that make it pass."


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
