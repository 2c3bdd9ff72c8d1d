"""Errors that are shown as a message, without a traceback."""

import difflib
import shlex
from collections.abc import Iterable


class KbisectError(Exception):
    """kbisect itself could not go on."""

    exit_code = 70


class UsageError(KbisectError):
    """Bad input. The message names the cause and the mend."""

    exit_code = 2


class OwnTrouble(BaseException):
    """In a worker: kbisect's own work failed. It gets past the workload's `except Exception`, and is no verdict."""


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known names, or nothing."""
    nearest = difflib.get_close_matches(typed, list(known), n=3, cutoff=0.55)
    return f" Did you mean {' or '.join(nearest)}?" if nearest else ""


def name_some(ids: list[str], most: int = 6) -> str:
    return ", ".join(ids[:most]) + (f" and {len(ids) - most} more" if len(ids) > most else "")


class UnjudgeableError(UsageError):
    """In a worker: this trial says nothing, and its verdict is `invalid`."""


def resume_command(session: object, *options: str) -> str:
    return f"`{shlex.join(['kbisect', 'resume', str(session), *options])}`"
