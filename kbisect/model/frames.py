"""Stacks as plain values, from a live frame or from faulthandler's text."""

import linecache
import re
from collections.abc import Iterable

from kbisect.model.places import is_kbisect_file, is_user_file, real_path
from kbisect.model.trial import Frame

_MOST_FRAMES = 120
_LONGEST_LINE = 300
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


def frames_at(places: Iterable[tuple[str, int, str]], with_own: bool = False) -> list[Frame]:
    """From (path, line, function), outermost first. kbisect's own frames say nothing about a fault of the workload."""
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
    """The first thread that was in the user's code, preferring the one that took the signal."""
    threads = re.split(r"^(?=Current thread |Thread 0x|Stack \()", dump, flags=re.MULTILINE)
    threads.reverse()  # the main thread is printed last
    stacks = []
    for thread in sorted(threads, key=lambda text: not text.startswith("Current")):
        places = [(_unescape(path), int(line), name) for path, line, name in _DUMPED_FRAME.findall(thread)]
        if not any(name == "_sample_stacks" for _, _, name in places) and (frames := frames_at(reversed(places))):
            stacks.append(frames)
    # A command's dump has its launcher's stack too.
    return next(
        (frames for frames in stacks if any(frame.mine and "/bin/" not in frame.path for frame in frames)),
        stacks[0] if stacks else [],
    )


def _unescape(path: str) -> str:
    return re.sub(r"\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8})", lambda code: chr(int(code.group()[2:], 16)), path)


def format_frames(frames: list[Frame], last_line: str) -> str:
    lines = ["Traceback (most recent call last):"] if frames else []
    for frame in frames:
        lines.append(f'  File "{frame.path}", line {frame.line}, in {frame.function}')
        lines += [f"    {frame.source}"] if frame.source else []
    return "\n".join([*lines, last_line])


def blamed_frame(frames: list[Frame]) -> Frame | None:
    """The innermost frame that the user can edit, or else the innermost."""
    return next((frame for frame in reversed(frames) if frame.mine), frames[-1] if frames else None)
