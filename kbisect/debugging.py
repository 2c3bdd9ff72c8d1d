"""Opening a Python prompt at a finding's failing call, on the caller's own terminal."""

import os
import shlex
import signal
import subprocess
from contextlib import closing
from typing import Any

from kbisect import hunts, wire
from kbisect.analyses.shrink.parent import OpenPrompt, catch_again
from kbisect.engine.parts import ReproContext
from kbisect.errors import UsageError
from kbisect.instrument import trackers
from kbisect.model import secrets
from kbisect.model.places import booting, python_calling
from kbisect.model.result import Finding
from kbisect.model.trial import Status
from kbisect.process.jobs import Order, Spec
from kbisect.process.local import LocalRunner
from kbisect.search.shrink import Variation
from kbisect.session.session import Session


def why_no_call(session: Session, finding: Finding) -> str:
    """Returns why a finding cannot have a single call to stop at, or "" if it may have one."""
    if finding.check or any(each.is_swap for each in session.state.changes if each.id in finding.changes):
        return ""
    return "No kernel is among this finding's changes, so it has no call to stop at. A diff shows where it goes wrong."


def debug(
    session: Session, finding: Finding, is_real: bool, has_to_step: bool, output: int | None = None
) -> dict[str, Any]:
    """Catches a finding's call again, and runs a prompt at it until the user leaves. Returns what the call was."""
    if reason := why_no_call(session, finding):
        raise UsageError(reason)
    planner, workload = hunts.planner_of(session), hunts.located(session)
    view, spec = planner.view, Spec.of(workload, session.state.options, planner.view.traits)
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
            is_fatal=finding.status in (Status.CRASH, Status.TIMEOUT),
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
