"""What there is to do besides the search: the shadow run ahead of it, and diagnoses and shrinking after it."""

from typing import NamedTuple

from kbisect.analyses.compiler.parent import diagnose
from kbisect.analyses.diagnose import parent as kernels
from kbisect.analyses.shrink.parent import Step, shrunk_so_far, unlike
from kbisect.bits import members
from kbisect.engine import variants
from kbisect.engine.view import JournalView
from kbisect.model.result import Finding
from kbisect.model.trial import Status
from kbisect.search.model import PASS, Discovery, Plan, Request
from kbisect.workloads.cuda import scores as gate


class SideWork(NamedTuple):
    what: Request | Step
    activity: str


def before_the_result(view: JournalView, plan: Plan) -> SideWork | None:
    diagnosis = diagnose(view, plan)
    if diagnosis.request:
        return SideWork(diagnosis.request, diagnosis.activity)
    if plan.request and (shadow := _shadow(view)):
        return SideWork(shadow, "Comparing each site with the original, in one run")
    for discovery in plan.discoveries if not plan.request else []:
        if (control := unbound(view, discovery)) and not view.side_trial(control.variant, control.on):
            return SideWork(control, "Checking that the patch function is harmless without that piece")
    if not plan.request and plan.baseline_failure is None and (found := kernels.next_request(view)):
        return SideWork(*found)
    if not plan.request and (request := gate.remaining_suites(view)):
        return SideWork(request, "Running the suites after the one that ended its process")
    return None


def after_the_result(view: JournalView, findings: list[Finding]) -> SideWork | None:
    for finding in findings if view.session.state.options.sanitize else []:
        if finding.sanitizer is None and (request := sanitizing(view, finding)):
            return SideWork(request, f"Running {finding.changes[-1]} under compute-sanitizer")
    for finding in unlike(view.session, findings):
        if (shrunk := shrunk_so_far(view, finding)) and (what := shrunk.trial or shrunk.step):
            is_capture = shrunk.trial and shrunk.trial.purpose == "capture"
            doing = "Catching the call that fails" if is_capture else "Shrinking"
            return SideWork(what, f"{doing}: {finding.changes[-1]}, step {shrunk.summary['steps'] + 1}")
    return None


def unbound(view: JournalView, discovery: Discovery) -> Request | None:
    """A piece of a patch function comes with all else that the function does, and that may be what fails."""
    patchers = view.session.state.traits.get("patchers")
    if not patchers or discovery.kind != "culprit" or view.session.state.options.manual:
        return None
    kernels = {view.session.state.changes[place].kernel for place in members(discovery.changes)}
    request = Request(discovery.changes | view.problem.pinned, "control", variant=variants.UNBOUND)
    return request if kernels & set(patchers) else None


def sanitizing(view: JournalView, finding: Finding) -> Request | None:
    if finding.kind != "culprit" or finding.status in (Status.COMPILE_ERROR, Status.TIMEOUT, Status.SLOW):
        return None
    return Request(view.session.mask(finding.changes) | view.problem.pinned, "sanitize", variant=variants.SANITIZE)


def _shadow(view: JournalView) -> Request | None:
    """Once the baseline has passed and something has been tried against it."""
    state, problem = view.session.state, view.problem
    options = state.options
    if not options.shadow or options.manual or options.only or options.fuzz is not None or view.shadow:
        return None
    if not (on := view.allowed & view.swaps):
        return None
    at_base = [seen.outcome == PASS for seen in view.observations if seen.on == problem.pinned]
    if not any(at_base) or len(at_base) == len(view.observations):
        return None
    return Request(on, "shadow", variant=variants.SHADOW)
