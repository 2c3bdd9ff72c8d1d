"""Opening a Python prompt at a finding's failing call, on the caller's own terminal."""

import os
import shlex
import signal
import subprocess
from contextlib import closing
from dataclasses import replace
from typing import Any

from kbisect import hunts, wire
from kbisect.analyses.shrink.parent import OpenPrompt, catch_again, has_a_call
from kbisect.engine.parts import ReproContext
from kbisect.errors import UsageError
from kbisect.instrument import trackers
from kbisect.model import secrets
from kbisect.model.places import booting, python_calling
from kbisect.model.result import Finding, FindingKind
from kbisect.model.trial import Cause, Status
from kbisect.process.jobs import Order, Spec
from kbisect.process.local import LocalRunner
from kbisect.search.shrink import Variation
from kbisect.session.session import Session


def why_no_call(session: Session, finding: Finding) -> str:
    """Returns why a finding cannot have a single call to stop at, or "" if it may have one."""
    if has_a_call(hunts.planner_of(session).view, finding):
        return ""
    if finding.status in (Status.SLOW, Status.OUT_OF_MEMORY) or finding.kind == FindingKind.CUMULATIVE:
        return "This failure comes from the whole run and not from one call, so there is no call to stop at."
    return (
        "No single call of a kernel shows this finding, so there is none to stop at. A diff shows where it goes wrong."
    )


def debug(
    session: Session, finding: Finding, is_real: bool, has_to_step: bool, output: int | None = None
) -> dict[str, Any]:
    """Catches a finding's call again, and runs a prompt at it until the user leaves. Returns what the call was."""
    if reason := why_no_call(session, finding):
        raise UsageError(reason)
    planner, workload = hunts.planner_of(session), hunts.located(session)
    view, spec = planner.view, Spec.of(workload, session.state.options, planner.view.traits)
    witness = session.history.trials.get(finding.witness or 0)
    is_device_fault = witness is not None and witness.verdict.cause == Cause.DEVICE_FAULT
    finding = replace(finding, shrunk=None) if is_real else finding  # the real call is not at the shrunk sizes
    with closing(LocalRunner(spec)) as runner:
        if (call := catch_again(ReproContext(view, planner.plan(), finding, runner))) is None:
            raise UsageError(
                "No single call of it fails now, or the call could not be saved. If you have mended it, "
                f"`kbisect recheck {shlex.quote(session.name)}` confirms that."
            )
        prompt = OpenPrompt(
            needs=call.capture.leaves,
            sizes=call.capture.sizes,
            variation=Variation((), ()) if is_real else call.variation,
            has_to_step=has_to_step,
            is_fatal=is_device_fault or finding.status in (Status.CRASH, Status.TIMEOUT),
        )
        job = view.with_changes(prompt, call.on & ~view.swaps)
        (folder := runner.scratch / "prompt").mkdir()
        (folder / "order").write_bytes(wire.pack(Order(wire.Tagged(job), spec, str(folder), "", "", {}, {})))
        environment = os.environ | secrets.given() | job.environment
        if not session.state.options.allow_uploads:
            environment = booting(trackers.switched_off(environment, str(folder)))
        command = python_calling("kbisect.process.child.standalone", str(folder / "order"))
        usual = signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl+C is the prompt's
        try:
            status = subprocess.run(command, cwd=workload.cwd, env=environment, stdout=output, check=False).returncode
        finally:
            signal.signal(signal.SIGINT, usual)
    return {
        "change": call.shown["change"],
        "call": "real" if is_real or "variation" not in call.shown else "smallest",
        "status": status,
    }
