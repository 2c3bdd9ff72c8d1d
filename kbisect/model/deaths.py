"""A process that ended without an answer, as a verdict."""

import os
import signal
from contextlib import suppress
from pathlib import Path

from kbisect.model.frames import blamed_frame, format_frames
from kbisect.model.trial import Frame, Status, Verdict


def oom_kills() -> int | None:
    """How many processes the kernel has killed for memory since it booted."""
    with suppress(OSError, StopIteration):
        lines = Path("/proc/vmstat").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith("oom_kill "))
    return None


def timed_out(seconds: float, phase: str, frames: list[Frame]) -> Verdict:
    # A busy loop is caught at a different line each time, so the frame is no part of the signature.
    return _verdict(Status.TIMEOUT, f"still in {phase} after {seconds:.3g} s", "timeout", frames)


def over_memory_limit(used: int, limit: int, frames: list[Frame]) -> Verdict:
    what = f"killed at {used / 2**30:.2f} GiB, over the --memory-limit of {limit / 2**30:.2f} GiB"
    return _verdict(Status.OUT_OF_MEMORY, what, Status.OUT_OF_MEMORY, frames)


def died(code: int, frames: list[Frame], killed_for_memory: bool) -> Verdict:
    if code >= 0:
        return _verdict(
            Status.CRASH, f"the process exited with status {code} before its work was done", "crash: exit", frames
        )
    if code == -signal.SIGKILL:
        cause = (
            "by the kernel for lack of memory" if killed_for_memory else "by SIGKILL, most likely for lack of memory"
        )
        return _verdict(Status.OUT_OF_MEMORY, f"killed {cause}", Status.OUT_OF_MEMORY, frames)
    name = signal_name(-code)
    return _verdict(Status.CRASH, f"{name} ({signal.strsignal(-code)})", f"crash: {name}", frames)


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in list(signal.Signals) else f"signal {number}"


def _verdict(status: Status, what: str, signature: str, frames: list[Frame]) -> Verdict:
    frame = blamed_frame(frames)
    place = f", in {frame.function} ({os.path.basename(frame.path)}:{frame.line})" if frame else ""
    return Verdict(status, what + place, str(signature), traceback=format_frames(frames, what), frames=frames)
