"""What there is to do besides the search: the shadow run ahead of it, and diagnoses and shrinking after it."""

from typing import NamedTuple

from kbisect.bits import members
from kbisect.engine import gate, kernels, variants
from kbisect.engine.diagnosis import diagnose
from kbisect.engine.reading import Reading
from kbisect.engine.shrinking import Step, shrunk_so_far, unlike
from kbisect.hunt.result import Finding
from kbisect.hunt.trial import Status
from kbisect.search.model import PASS, Discovery, Plan, Request


class SideWork(NamedTuple):
    what: Request | Step
    activity: str


def before_the_result(reading: Reading, plan: Plan) -> SideWork | None:
    diagnosis = diagnose(reading, plan)
    if diagnosis.request:
        return SideWork(diagnosis.request, diagnosis.activity)
    if plan.request and (shadow := _shadow(reading)):
        return SideWork(shadow, "Comparing each site with the original, in one run")
    for discovery in plan.discoveries if not plan.request else []:
        if (control := unbound(reading, discovery)) and not reading.side_trial(control.variant, control.on):
            return SideWork(control, "Checking that the patch function is harmless without that piece")
    if not plan.request and plan.baseline_failure is None and (found := kernels.next_request(reading)):
        return SideWork(*found)
    if not plan.request and (request := gate.remaining_suites(reading)):
        return SideWork(request, "Running the suites after the one that ended its process")
    return None


def after_the_result(reading: Reading, findings: list[Finding]) -> SideWork | None:
    for finding in findings if reading.session.state.options.sanitize else []:
        if finding.sanitizer is None and (request := sanitizing(reading, finding)):
            return SideWork(request, f"Running {finding.changes[-1]} under compute-sanitizer")
    for finding in unlike(reading.session, findings):
        if (shrunk := shrunk_so_far(reading, finding)) and (what := shrunk.trial or shrunk.step):
            is_capture = shrunk.trial and shrunk.trial.purpose == "capture"
            doing = "Catching the call that fails" if is_capture else "Shrinking"
            return SideWork(what, f"{doing}: {finding.changes[-1]}, step {shrunk.summary['steps'] + 1}")
    return None


def unbound(reading: Reading, discovery: Discovery) -> Request | None:
    """A piece of a patch function comes with all else that the function does, and that may be what fails."""
    patchers = reading.session.state.traits.get("patchers")
    if not patchers or discovery.kind != "culprit" or reading.session.state.options.manual:
        return None
    kernels = {reading.session.state.changes[place].kernel for place in members(discovery.changes)}
    request = Request(discovery.changes | reading.problem.pinned, "control", variant=variants.UNBOUND)
    return request if kernels & set(patchers) else None


def sanitizing(reading: Reading, finding: Finding) -> Request | None:
    if finding.kind != "culprit" or finding.status in (Status.COMPILE_ERROR, Status.TIMEOUT, Status.SLOW):
        return None
    return Request(
        reading.session.mask(finding.changes) | reading.problem.pinned, "sanitize", variant=variants.SANITIZE
    )


def _shadow(reading: Reading) -> Request | None:
    """Once the baseline has passed and something has been tried against it."""
    state, problem = reading.session.state, reading.problem
    options = state.options
    if not options.shadow or options.manual or options.only or options.fuzz is not None or reading.shadow:
        return None
    if not (on := reading.allowed & reading.swaps):
        return None
    at_base = [seen.outcome == PASS for seen in reading.observations if seen.on == problem.pinned]
    if not any(at_base) or len(at_base) == len(reading.observations):
        return None
    return Request(on, "shadow", variant=variants.SHADOW)
