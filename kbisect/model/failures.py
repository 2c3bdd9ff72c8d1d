"""A failure as a verdict: an exception or a process's death, with its stack and its signature.

A signature is what makes two failures the same failure: their text, less all that varies from run to run.
"""

import linecache
import os
import re
import signal
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from kbisect.model import quirks, secrets
from kbisect.model.places import is_generated, is_kbisect_file, is_user_file, real_path
from kbisect.model.trial import ILLEGAL_ACCESS, Cause, Frame, Status, Verdict

_VARYING = [
    (re.compile(r"(?:~|\.{1,2})?(?:/[\w.+@-]+){2,}/?"), "<path>"),
    (re.compile(r"\b0x[0-9a-fA-F]+\b"), "<address>"),
    (re.compile(r"\b(?=[a-z]*\d)[a-z0-9]{20,}\b"), "<hash>"),
    (re.compile(r"[-+]?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?"), "N"),
    (re.compile(r"N(?:, ?N)+"), "N"),
    (re.compile(r"\s+"), " "),
]
_COMPILER_ERROR = re.compile(r"(?:\berror(?: #?\w+)?|\bfatal\s*|undefined reference)[: ].*")
_LONGEST = 200
_LONGEST_DETAIL = 500
_MOST_FRAMES = 120
_LONGEST_LINE = 300
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
Chain = list[dict[str, Any]]  # see kbisect.instrument.errors


def scrub(text: str) -> str:
    text = secrets.hidden(text)[: 10 * _LONGEST]
    for pattern, replacement in _VARYING:
        text = pattern.sub(replacement, text)
    return text.strip()[:_LONGEST]


def first_line(text: str) -> str:
    return next((line.strip() for line in text.splitlines() if line.strip()), "")


def gist(message: str) -> str:
    """Returns the line that tells a message from others. Build logs all open alike, so theirs is the first error."""
    opening, *rest = str(secrets.hidden(message)).strip().splitlines() or [""]
    # A message that opens with a place and quotes its source, as Triton's do, goes on after the caret.
    carets = [place for place, line in enumerate(rest) if set(line.strip()) == {"^"}]
    if opening.rstrip().endswith(":") and carets and not any(map(_COMPILER_ERROR.search, rest[: carets[-1]])):
        after_caret = first_line("\n".join(rest[carets[-1] + 1 :]))
        return f"{opening.strip()} {after_caret or rest[carets[-1] - 1].strip()}"
    if re.search(r"compil|build", opening, re.IGNORECASE):
        for line in rest:
            if found := _COMPILER_ERROR.search(line):
                return found.group().strip()
    return opening.strip()


def frames_at(places: Iterable[tuple[str, int, str]], with_own: bool = False) -> list[Frame]:
    """Returns a frame for each (path, line, function), outermost first."""
    # kbisect's own frames say nothing about a fault of the workload, so they are left out unless asked for.
    kept = [
        (real_path(path), line, function)
        for path, line, function in places
        if (with_own or not is_kbisect_file(path)) and not path.startswith(("<frozen", "<string>"))
    ]
    if len(kept) > _MOST_FRAMES:
        kept = kept[: _MOST_FRAMES // 3] + kept[-2 * _MOST_FRAMES // 3 :]
    for path in {place[0] for place in kept}:
        linecache.checkcache(path)
    return [
        Frame(path, line, function, linecache.getline(path, line).strip()[:_LONGEST_LINE], is_user_file(path))
        for path, line, function in kept
    ]


def frames_from_dump(dump: str) -> list[Frame]:
    """Returns the stack of the first thread that was in the user's code, preferring the one that took the signal."""
    threads = re.split(r"^(?=Current thread |Thread 0x|Stack \()", dump, flags=re.MULTILINE)
    threads.reverse()  # the main thread is printed last
    stacks = []
    for thread in sorted(threads, key=lambda text: not text.startswith("Current")):
        places = [(_unescape(path), int(line), name) for path, line, name in _DUMPED_FRAME.findall(thread)]
        if not any(name == "_sample_stacks" for _, _, name in places) and (frames := frames_at(reversed(places))):
            stacks.append(frames)
    # A command's dump has its launcher's stack too.
    users = (frames for frames in stacks if any(frame.mine and "/bin/" not in frame.path for frame in frames))
    return next(users, stacks[0] if stacks else [])


def _unescape(path: str) -> str:
    return re.sub(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})", lambda code: chr(int(code.group()[2:], 16)), path)


def format_frames(frames: list[Frame], last_line: str) -> str:
    lines = ["Traceback (most recent call last):"] if frames else []
    for frame in frames:
        lines.append(f'  File "{frame.path}", line {frame.line}, in {frame.function}')
        lines += [f"    {frame.source}"] if frame.source else []
    return "\n".join([*lines, last_line])


def blamed_frame(frames: list[Frame]) -> Frame | None:
    """Returns the innermost frame that the user can edit, or else the innermost."""
    return next((frame for frame in reversed(frames) if frame.mine), frames[-1] if frames else None)


def in_blamed_frame(frames: list[Frame], lead: str = ", in ") -> str:
    """Returns words such as ", in forward (model.py:12)", or "" if there is no frame."""
    frame = blamed_frame(frames)
    return f"{lead}{frame.function} ({os.path.basename(frame.path)}:{frame.line})" if frame else ""


def verdict_of(chain: Chain, with_own_frames: bool = False) -> Verdict:
    places = dict.fromkeys((path, line, function) for link in chain for path, line, function in link["places"])
    frames = frames_at(places, with_own_frames)
    name, message = chain[-1]["name"], chain[-1]["message"]
    status = _status(chain, frames)
    if any(word in message for word in quirks.DEVICE_WORDS) and status == Status.EXCEPTION:
        # A device reports a fault at whichever later call happens to ask, so the frame and the wording say nothing.
        illegal = "illegal" in message.lower() or "EXECUTION_FAILED" in message
        family = f"{status}: {Cause.DEVICE_FAULT}"
        signature = f"{family}: {ILLEGAL_ACCESS if illegal else scrub(gist(message))}"
    elif status == Status.OUT_OF_MEMORY:
        family = signature = status.value
    else:
        family = f"{status}: {name} in {_place(frames)}"
        signature = f"{family}: {scrub(gist(message))}"
    bare = f"{name} at `{frames[-1].source}` in {frames[-1].function}" if frames and frames[-1].source else name
    detail = (f"{name}: {gist(message)}" if gist(message) else bare)[:_LONGEST_DETAIL]
    text = format_frames(frames, f"{name}: {message}".removesuffix(": "))
    if chain[1:]:
        text += f"\n\nRaised as {chain[0]['name']}: {gist(chain[0]['message'])[:_LONGEST_DETAIL]}"
    return Verdict(status, detail, signature, family, traceback=text, frames=frames)


def own_fault(chain: Chain) -> str:
    """Words an exception that kbisect's own code raised, with the frames that show where."""
    verdict = verdict_of(chain, with_own_frames=True)
    return f"{verdict.traceback}\nThis is a fault in kbisect, and no fault of the workload: {verdict.detail}."


def without_tracker(package: str, failure: Verdict) -> Verdict:
    """Returns the verdict on a run that failed in a tracker which kbisect had switched off."""
    detail = (
        f"it failed in {package}, which kbisect switches off so that no trial creates anything on its server "
        f"({failure.detail}). Give the script what it fetches from there as a local file, or give --allow-uploads"
    )
    return Verdict(Status.INVALID, detail, "invalid: tracker off", traceback=failure.traceback, frames=failure.frames)


def lacks_memory(chain: Chain) -> bool:
    """Tells whether memory ran out, on a device or on the host. That is no bug of the code that asked for it last."""
    if any(link["name"] in ("OutOfMemoryError", "MemoryError") for link in chain):
        return True
    is_torchs = chain[-1]["name"] in ("RuntimeError", "AcceleratorError")
    return is_torchs and any(word in chain[-1]["message"][:500] for word in quirks.MEMORY_WORDS)


def _status(chain: Chain, frames: list[Frame]) -> Status:
    if lacks_memory(chain):
        return Status.OUT_OF_MEMORY
    if any(link["module"].startswith((*quirks.COMPILER_MODULES, "kbisect.workloads.cuda.compiler")) for link in chain):
        return Status.COMPILE_ERROR
    compiling = any(part in frame.path for frame in frames for part in quirks.COMPILER_FILES)
    return Status.COMPILE_ERROR if compiling else Status.EXCEPTION


def _place(frames: list[Frame]) -> str:
    """Names the innermost frame by its line's text and not its number, so that the name survives an edit above it."""
    if not frames:
        return "an unknown place"
    frame = frames[-1]
    if is_generated(frame.path):
        return "generated code"
    return scrub(f"{os.path.basename(frame.path)}:{frame.function} `{frame.source[:80]}`")


def oom_kills() -> int | None:
    """Returns how many processes the kernel has killed for memory since it booted."""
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
        what = f"the process exited with status {code} before its work was done"
        return _verdict(Status.CRASH, what, "crash: exit", frames)
    if code == -signal.SIGKILL:
        killer = "the kernel" if killed_for_memory else "SIGKILL, most likely"
        return _verdict(Status.OUT_OF_MEMORY, f"killed by {killer} for lack of memory", Status.OUT_OF_MEMORY, frames)
    name = signal.Signals(-code).name if -code in list(signal.Signals) else f"signal {-code}"
    return _verdict(Status.CRASH, f"{name} ({signal.strsignal(-code)})", f"crash: {name}", frames)


def _verdict(status: Status, what: str, signature: str, frames: list[Frame]) -> Verdict:
    detail = what + in_blamed_frame(frames)
    return Verdict(status, detail, str(signature), traceback=format_frames(frames, what), frames=frames)
