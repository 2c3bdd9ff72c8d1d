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
from kbisect.model.spread import MAX_VALUES
from kbisect.model.trial import Status, Verdict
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


def judge(run: CommandRun, dump: Path) -> Verdict:
    """By how it ended, and then by what the probes in its processes made of its tensors."""
    ended, probed = _by_its_end(run, dump), [each for each in run.events if isinstance(each, Probed)]
    verdicts = [each.verdict for each in sorted(probed, key=lambda each: each.rank or "")]
    # A rank that is ended at a wrong step takes the others with it.
    if worst := min(
        (each for each in verdicts if each.status != Status.PASS), key=lambda each: not each.status.failed, default=None
    ):
        return worst
    if ended.status != Status.PASS or not verdicts:
        return ended
    counts = [each.compared for each in verdicts if each.compared is not None]
    margin = max((each.margin for each in verdicts if each.margin is not None), default=None)
    steps = max((each.steps for each in verdicts), key=lambda each: each.get("calls", 0))
    return replace(ended, detail=verdicts[0].detail, compared=max(counts, default=None), margin=margin, steps=steps)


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
        return Verdict(Status.PASS, values=[float(value) for value in run.values])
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
