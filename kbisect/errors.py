"""Errors that are shown as a message, without a traceback, and the phrases that such messages share."""

import difflib
import shlex
from collections.abc import Iterable


class KbisectError(Exception):
    """kbisect itself could not go on."""

    exit_code = 70


class UsageError(KbisectError):
    """Bad input. The message names the cause and the mend."""

    exit_code = 2


class TroubleError(UsageError):
    """The machine, and not the hunt, kept kbisect from going on. The session is worth resuming."""


class UnjudgeableError(UsageError):
    """Raised in a worker when a trial shows nothing. Its verdict is `invalid`."""


class UncoveredCallError(NotImplementedError):
    """A kernel's reference is not meant for this call. The message says why, as a clause about the kernel."""


class OwnTrouble(BaseException):
    """A failure of kbisect's own work in a worker. It gets past the workload's `except Exception`, and is no verdict.

    The message is whole sentences. With `is_fault` the cause is a bug in kbisect, and no state of the machine.
    """

    def __init__(self, message: str, is_fault: bool = False) -> None:
        super().__init__(message)
        self.is_fault = is_fault


def could_not_compare(why: str) -> str:
    return f"kbisect could not save or compare a result, which is no fault of the workload: {why}."


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest known names, or "" if none is near."""
    nearest = difflib.get_close_matches(typed, list(known), n=3, cutoff=0.55)
    return f" Did you mean {' or '.join(nearest)}?" if nearest else ""


def name_some(ids: list[str], most: int = 6) -> str:
    return ", ".join(ids[:most]) + (f" and {len(ids) - most} more" if len(ids) > most else "")


def resume_command(session: object, *options: str) -> str:
    return f"`{shlex.join(['kbisect', 'resume', str(session), *options])}`"


def runs_in_words(numbers: list[int]) -> str:
    """Returns numbers as text with their runs joined, such as "1, 4-7, 9"."""
    spans: list[list[int]] = []
    for number in numbers:
        if spans and number == spans[-1][-1] + 1:
            spans[-1].append(number)
        else:
            spans.append([number])
    return ", ".join(f"{span[0]}-{span[-1]}" if len(span) > 2 else ", ".join(map(str, span)) for span in spans)
