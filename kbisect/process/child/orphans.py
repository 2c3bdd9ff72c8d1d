"""Making sure that no process is left behind, even one that left its process group."""

import ctypes
import os
import signal
import sys
from collections.abc import Collection
from contextlib import suppress

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
libc = ctypes.CDLL(None)


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        libc.prctl(option, ctypes.c_ulong(value), *[ctypes.c_ulong(0)] * 3)


def adopt_orphans() -> None:
    """Makes descendants that lose their parent this process's children, where it can find them."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with(parent: int) -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)


def child_ids() -> set[int]:
    try:
        if hasattr(os, "waitid"):  # macOS has it from Python 3.13
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return set()  # the usual case, without a walk over every process on the machine
    return {child.pid for child in psutil.Process().children()}


def kill_children(spared: Collection[int] = ()) -> None:
    """Kills children until none is left, since killing one hands its own children to this process."""
    while doomed := child_ids() - set(spared):
        for pid in doomed:
            with suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        for pid in doomed:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)
