"""How a command ended, as a verdict."""

import re
import signal
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kbisect.model import deaths
from kbisect.model.failures import verdict_of, without_tracker
from kbisect.model.frames import frames_from_dump
from kbisect.model.signature import scrub
from kbisect.model.spread import MAX_VALUES, as_value
from kbisect.model.trial import UNMET, Status, Verdict
from kbisect.workloads.script.events import Probed, Uncaught
from kbisect.workloads.script.running import CommandRun

_CANNOT_BE_JUDGED = 125
_SHELL_SIGNAL_BASE = 128
# What a launcher says of its ranks, and what a rank says when another has died.
_ECHOES = re.compile(r"ChildFailedError|SignalException|Connection (?:closed|reset) by peer|remote process exited")
_FATAL = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating": signal.SIGFPE,
}


def judge(run: CommandRun, dump: Path, tapes: set[str]) -> Verdict:
    """Judges a run by what its probes made of its tensors, and by how it ended. Each of `tapes` must be followed."""
    ended, probed = _by_its_end(run, dump), [each for each in run.events if isinstance(each, Probed)]
    verdicts = [each.verdict for each in sorted(probed, key=lambda each: each.rank or "")]
    # A rank that is ended at a wrong step takes the others with it.
    if wrong := next((each for each in verdicts if each.status.failed), None):
        return wrong
    invalid = [each for each in probed if each.verdict.status == Status.INVALID]
    if invalid and (ended.status == Status.PASS or any(each.was_ended for each in invalid)):
        return invalid[0].verdict
    ended.kernels = [row for each in verdicts for row in each.kernels]
    if ended.status != Status.PASS or not (verdicts or tapes):
        return ended
    if lacking := sorted(tapes - {each.process for each in probed}):
        return Verdict(Status.INVALID, f"the reference's process {lacking[0]} has no counterpart in it", UNMET)
    counts = [each.compared for each in verdicts if each.compared is not None]
    return replace(
        ended,
        detail=verdicts[0].detail,
        compared=max(counts, default=None),
        margin=max((each.margin for each in verdicts if each.margin is not None), default=None),
        steps=max((each.steps for each in verdicts), key=lambda each: each.get("calls", 0)),
        judged=max(
            (each.judged for each in verdicts), key=lambda each: (each.get("backwards", 0), each.get("calls", 0))
        ),
        not_finite=next((each.not_finite for each in verdicts if each.not_finite), ""),
    )


def _by_its_end(run: CommandRun, dump: Path) -> Verdict:
    if run.reset_status:
        return Verdict(Status.INVALID, f"--reset exited with status {run.reset_status}", "invalid: reset")
    if run.status == _CANNOT_BE_JUDGED:
        return Verdict(Status.INVALID, "the command exited with status 125", "invalid: exit 125")
    if run.matched_line is not None:
        verdict = _failure(run, dump) if run.status else Verdict(Status.WRONG_RESULT)
        # The pattern says what the failure is, however else the runs differ.
        return Verdict(
            verdict.status,
            run.matched_line[:500],
            "matches --fail-regex",
            traceback=verdict.traceback,
            frames=verdict.frames,
        )
    if run.status:
        verdict = _failure(run, dump)
        if run.fail_regex:
            verdict.status, verdict.detail = (
                Status.INVALID,
                f"it failed, but not as --fail-regex says: {verdict.detail}",
            )
        return verdict
    if not run.metric:
        return Verdict(Status.PASS)
    if len(run.values) > MAX_VALUES:
        return Verdict(Status.INVALID, f"--metric matched more than {MAX_VALUES:,} numbers", "invalid: too large")
    if not run.values:
        return Verdict(Status.INVALID, "--metric matched nothing in the output", "invalid: no metric")
    try:
        return Verdict(Status.PASS, values=list(map(as_value, run.values)))
    except ValueError as error:
        return Verdict(Status.INVALID, f"--metric must capture a number: {error}", "invalid: no metric")


def _failure(run: CommandRun, dump: Path) -> Verdict:
    """The first thing that went wrong, in whichever process."""
    errors = [event for event in run.events if isinstance(event, Uncaught)]
    errors = [
        event for event in errors if not _ECHOES.search(event.chain[-1]["name"] + event.chain[-1]["message"][:500])
    ]
    first = min(errors, key=lambda event: event.time, default=None)
    text = dump.read_text(errors="replace")
    fatal = next((number for words, number in _FATAL.items() if f"Fatal Python error: {words}" in text), None)
    if fatal and (first is None or dump.stat().st_mtime < first.time):
        return deaths.died(-fatal, frames_from_dump(text), killed_for_memory=False)
    if first:
        verdict = verdict_of(first.chain)
        if first.tracker:
            return without_tracker(first.tracker, verdict)
        verdict.detail += f" (rank {first.rank})" if first.rank is not None else ""
        if first.test:
            verdict.detail = f"{first.test}: {verdict.detail}"
            verdict.signature, verdict.family = (
                f"{each} in {first.test}" for each in (verdict.signature, verdict.family)
            )
        return verdict
    with suppress(ValueError):
        number = signal.Signals(-run.status if run.status < 0 else run.status - _SHELL_SIGNAL_BASE)
        if run.status < 0 or number in (signal.SIGKILL, *_FATAL.values()):
            return deaths.died(-number, [], killed_for_memory=False)
    family = f"exception: exit status {run.status}"
    said = f": {run.error_line[:300]}" if run.error_line and not any(event.rank for event in run.events) else ""
    return Verdict(Status.EXCEPTION, f"the command exited with status {run.status}{said}", family + scrub(said), family)
