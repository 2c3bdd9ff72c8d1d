"""The search's plan, put into the words and ids that a user reads."""

import re

from kbisect.analyses.compiler.parent import diagnose
from kbisect.analyses.diagnose import parent as kernels
from kbisect.analyses.shadow import parent as shadowing
from kbisect.analyses.shrink.parent import shrunk_so_far, unlike
from kbisect.bits import members
from kbisect.engine.side_work import before_the_result, sanitizing, unbound
from kbisect.engine.view import JournalView
from kbisect.errors import UsageError
from kbisect.model.result import Finding, Outcome, Result
from kbisect.model.trial import Verdict
from kbisect.search.model import PASS, Discovery, Doubt, Plan
from kbisect.session.session import Session
from kbisect.workloads.cuda import scores as gate
from kbisect.workloads.kernelbench.parent import evaluations

_MOST_NAMED = 6
_LACKS_A_TOOL = re.compile(
    r"ModuleNotFoundError|No module named|TritonMissing|working triton|not compiled with|no NVIDIA driver|not installed"
    r"|(?:FileNotFoundError|command not found).*'[\w+-]+'$|NVTX functions|InvalidCxxCompiler|No CUDA GPUs"
)


def current_result(session: Session) -> Result:
    """From the journal alone. Runs nothing and writes nothing."""
    if session.history.result:
        session.history.result.session = session.name
        return session.history.result
    view = JournalView(session)
    try:
        return conclude(view, view.plan())
    except (LookupError, TypeError, ValueError, AttributeError) as error:  # whole records, but not of kbisect's making
        raise UsageError(f"{session.folder} holds something that this kbisect cannot read ({error!r}).") from error


def conclude(view: JournalView, plan: Plan) -> Result:
    session, problem = view.session, view.problem
    innocent = [found for found in plan.discoveries if _fails_without_its_pieces(view, found)]
    kept = [found for found in plan.discoveries if found.kind != "unjudged" and found not in innocent]
    findings = [_finding(view, plan, found) for found in kept]
    findings = _without_variants(findings)
    is_fuzz = session.state.options.fuzz is not None
    missing_tools = [finding for finding in findings if is_fuzz and _LACKS_A_TOOL.search(finding.detail)]
    findings = [finding for finding in findings if finding not in missing_tools]
    diagnosis = diagnose(view, plan)
    caveats = [_doubt(view, doubt) for doubt in plan.doubts]
    for found in plan.discoveries:
        if found.kind == "unjudged":
            why = _verdict(view, found.witness).detail
            caveats.append(f"{name_some(session.ids(found.changes))} could not be judged: {why}")
    if innocent:
        caveats.append(
            f"A patch function fails with none of its pieces bound ({_verdict(view, innocent[0].witness).detail}). "
            "It does something that is no rebinding, such as setting a flag. Give that as a change of its own."
        )
    if plan.never_ran:
        caveats.append(
            f"{name_some(session.ids(plan.never_ran))} never ran, and so could not be judged. "
            "Narrow the target, or use inputs that reach it."
        )

    for finding in unlike(session, findings) if not plan.request else []:
        finding.shrunk = shrunk.summary if (shrunk := shrunk_so_far(view, finding)) else None
    for finding in findings if session.state.options.sanitize else []:
        if (request := sanitizing(view, finding)) and (run := view.side_trial(request.variant, request.on)):
            finding.sanitizer = {"detail": run.verdict.detail, "trial": run.number, **run.verdict.report}
    sites = view.shadow.verdict.sites if view.shadow else []

    if plan.request or before_the_result(view, plan):
        outcome, reasons = Outcome.STOPPED, [f"The search has not ended. Go on with `kbisect resume {session.name}`."]
    elif findings:
        outcome, reasons = Outcome.FOUND, []
    elif plan.baseline_failure is not None:
        outcome, reasons = Outcome.BASELINE_FAILS, [_baseline_failure(view, plan.baseline_failure)]
    else:
        outcome, reasons = Outcome.INCONCLUSIVE if caveats else Outcome.NO_FAILURE, []
    return Result(
        session.name,
        outcome,
        len(session.history.trials),
        findings,
        reason=" ".join(reasons + caveats),
        never_ran=session.ids(plan.never_ran),
        pinned=session.ids(problem.pinned),
        excluded=session.ids(problem.excluded & session.present),
        stage=diagnosis.stage,
        submodule=diagnosis.submodule,
        missing_tools=missing_tools,
        evaluations=evaluations(view),
        sites=sites,
        first_bad_call=shadowing.first_bad_call(sites),
        hidden_sites=[] if plan.request else _hidden(view, plan, shadowing.plainly_wrong(sites)),
        diagnosis=kernels.diagnosis(view),
        verification=kernels.verification(view),
        validation=gate.validation(view),
        mutation=gate.mutation(view),
        notes=list(session.history.notes),
    )


def name_some(ids: list[str]) -> str:
    more = f" and {len(ids) - _MOST_NAMED} more" if len(ids) > _MOST_NAMED else ""
    return ", ".join(ids[:_MOST_NAMED]) + more


def _fails_without_its_pieces(view: JournalView, found: Discovery) -> bool:
    control = unbound(view, found)
    trial = control and view.side_trial(control.variant, control.on)
    return bool(trial and trial.verdict.signature == _verdict(view, found.witness).signature)


def _hidden(view: JournalView, plan: Plan, wrong: list[str]) -> list[str]:
    """Those that ran in a passing trial, and are part of no finding."""
    passed = found = 0
    for seen in view.observations if wrong else []:
        passed |= seen.on & ~seen.idle if seen.outcome == PASS else 0
    for discovery in plan.discoveries:
        found |= discovery.changes | sum(discovery.wide.values())
    hidden = set(view.session.ids(passed & ~found))
    return [change for change in wrong if change in hidden]


def _verdict(view: JournalView, trial: int) -> Verdict:
    return view.verdict(view.session.history.trials[trial])


def _finding(view: JournalView, plan: Plan, found: Discovery) -> Finding:
    session = view.session
    witness = plan.baseline_failure if found.kind == "cure" and plan.baseline_failure else found.witness
    verdict = _verdict(view, witness)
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
        lines=settings_as_lines(session, found.changes) if found.kind == "cure" else [],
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


def settings_as_lines(session: Session, on: int) -> list[str]:
    changes = [session.state.changes[place] for place in members(on)]
    flags = [change for change in changes if change.kind == "flag"]
    modules = {
        "".join(flag.target.partition(".config.")[:2]).rstrip(".")
        if ".config." in flag.target
        else flag.target.partition(".")[0]
        for flag in flags
    }
    variables = [f"os.environ[{change.target!r}] = {change.value!r}" for change in changes if change.kind == "env"]
    return [
        *(["import os", *variables] if variables else []),
        *(f"import {module}" for module in sorted(modules)),
        *(f"{flag.target} = {flag.value}" for flag in flags),
    ]


def _baseline_failure(view: JournalView, trial: int) -> str:
    verdict = _verdict(view, trial)
    when = "With only the pinned changes on" if view.problem.pinned else "With no change on"
    sentence = f"{when} it already fails ({verdict.status.words}, trial {trial}): {verdict.detail}."
    if view.problem.cure:
        return f"{sentence} No cure was found."
    return f"{sentence} `kbisect run --cure` looks for flags that make it pass." if verdict.compile else sentence


def _doubt(view: JournalView, doubt: Doubt) -> str:
    verdict = _verdict(view, doubt.trial)
    failure = f"{verdict.status.words} (trial {doubt.trial}: {verdict.detail})"
    match doubt.kind:
        case "background":
            return (
                f"The baseline is flaky, so no change is blamed for the {failure}. "
                f"It showed in {doubt.seen} of {doubt.runs} runs with no change on."
            )
        case "too_rare":
            return (
                f"The {failure} showed in only {doubt.seen} of {doubt.runs} runs, too rarely to trace. "
                "Make the workload hit it more often, with a loop for instance."
            )
        case "baseline_invalid":
            return f"The baseline could not be judged (trial {doubt.trial}): {verdict.detail}"
        case _:
            return f"The remaining changes could not be judged (trial {doubt.trial}): {verdict.detail}"
