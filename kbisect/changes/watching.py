"""Seeing which replacements really ran, also in compiled code and in processes that the workload forks."""

import os
import tempfile
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_ran: set[str] = set()
on_first_run: list[Callable[[str], object]] = []  # each is told a change's id before it first runs
_pid, _ran_in_forks = 0, -1  # the trial's own, and a file in which the processes that it forks leave the ids


def start_watching() -> None:
    global _pid, _ran_in_forks
    if _pid != os.getpid():
        with tempfile.TemporaryFile("ab+") as file:
            _pid, _ran_in_forks = os.getpid(), os.dup(file.fileno())


def mark_ran(change_id: str) -> bool:
    if change_id not in _ran:
        _ran.add(change_id)
        for tell in on_first_run:
            tell(change_id)
        if os.getpid() != _pid:
            with suppress(OSError):
                os.write(_ran_in_forks, f"{change_id!r}\n".encode())
    return True


# Dynamo calls such a function while it traces and keeps it out of the graph, so the graph is the user's own.
mark_ran._dynamo_marked_constant = True  # type: ignore[attr-defined]


def watched(change_id: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def marking(*args: Any, **kwargs: Any) -> Any:
        mark_ran(change_id)
        return function(*args, **kwargs)

    return marking


def never_ran(change_ids: set[str]) -> set[str]:
    unseen, in_forks = change_ids - _ran, []
    with suppress(OSError):  # the workload may have closed it
        in_forks = os.pread(_ran_in_forks, 1 << 24, 0).splitlines() if unseen else []
    return {each for each in unseen if repr(each).encode() not in in_forks}
