"""Noticing that a command writes in its working folder."""

import os
from contextlib import suppress
from pathlib import Path

_MOST_FILES_TO_WATCH = 20_000
_UNWATCHED_FOLDERS = {".git", "__pycache__", ".venv", "venv", "node_modules"}


def own_inodes(session_folder: Path) -> list[int]:
    """What kbisect writes to itself: the sessions, and its output, which may go to a file beside the command."""
    inodes = [session_folder.parent.stat().st_ino]
    for descriptor in (1, 2):
        with suppress(OSError):
            inodes.append(os.fstat(descriptor).st_ino)
    return inodes


def written_here(since: float, leave_alone: list[int]) -> list[str]:
    """A warning, if the command wrote in its working folder. `leave_alone` are the inodes that kbisect writes to."""
    written, seen = [], 0
    for folder, folders, files in os.walk("."):
        folders[:] = [
            name
            for name in folders
            if name not in _UNWATCHED_FOLDERS and os.lstat(Path(folder, name)).st_ino not in leave_alone
        ]
        for path in (Path(folder, name) for name in files):
            if os.path.lexists(path) and (stat := path.lstat()).st_ctime >= since and stat.st_ino not in leave_alone:
                written.append(str(path))
        if (seen := seen + len(files)) > _MOST_FILES_TO_WATCH:
            break
    if not written:
        return []
    return [
        f"The command wrote in its working folder ({', '.join(sorted(written)[:3])}), and it will run many times. Send "
        "its output to {trial_dir} or $KBISECT_TRIAL_DIR, or clean up with --reset."
    ]
