"""An exception and its causes as plain values."""

from __future__ import annotations

import dis
import os
import sys
import traceback
from typing import Any

_LONGEST_MESSAGE = 100_000
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD_MODULES = getattr(sys, "stdlib_module_names", ())
# How a wrapper hands its arguments on to what it stands in for, and how an error is raised on purpose.
_DELIBERATE = ("CALL_FUNCTION_EX", "RAISE_VARARGS", "RERAISE")


def is_own_file(path: str) -> bool:
    """Returns whether a path is a source file of kbisect's. A demo counts as the user's."""
    return path.startswith(_PACKAGE) and not path.startswith(f"{_PACKAGE}demos{os.sep}")


def is_own_fault(error: BaseException) -> bool:
    """Returns whether an exception arose in kbisect's own code, which meant neither to raise it nor to pass it on."""
    last, step = None, error.__traceback__
    while step:
        is_standard = str(step.tb_frame.f_globals.get("__name__")).partition(".")[0] in _STANDARD_MODULES
        if not is_standard:
            last = step
        step = step.tb_next
    # A script that kbisect compiles or imports for the user may not be sound.
    if not last or not isinstance(error, Exception) or isinstance(error, (SyntaxError, ImportError)):
        return False
    is_deliberate = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] in _DELIBERATE
    return is_own_file(last.tb_frame.f_code.co_filename) and (isinstance(error, AssertionError) or not is_deliberate)


def chain_of(error: BaseException) -> list[dict[str, Any]]:
    """Returns an exception and its causes as plain values, from what was raised down to the first cause."""
    chain = [error]
    while True:
        cause = getattr(chain[-1], "inner_exception", None) or chain[-1].__cause__
        # A failed build wraps the bare exit status of its tool, and is itself the one that holds the log.
        is_exit_status = type(cause).__name__ == "CalledProcessError"
        if not isinstance(cause, BaseException) or is_exit_status or any(cause is link for link in chain):
            return [_plain(link) for link in chain]
        chain.append(cause)


def _plain(error: BaseException) -> dict[str, Any]:
    try:
        message = str(error)
    except Exception:
        message = "<its message could not be printed>"
    if (excess := len(message) - _LONGEST_MESSAGE) > 0:
        half = _LONGEST_MESSAGE // 2
        message = f"{message[:half]}\n[kbisect: {excess:,} characters cut here]\n{message[-half:]}"
    steps = traceback.walk_tb(error.__traceback__)
    return {
        "name": type(error).__name__,
        "module": type(error).__module__,
        "message": message,
        "places": [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in steps],
    }
