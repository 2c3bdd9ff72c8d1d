"""Opening a line of a file in the user's editor."""

import os
import shlex
import subprocess
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from textual.app import App

from kbisect import hunts
from kbisect.errors import UsageError
from kbisect.model.frames import blamed_frame
from kbisect.model.location import SourceLine
from kbisect.model.trial import Trial
from kbisect.session.session import Session

_GOTO_EDITORS = ("code", "codium", "cursor")
_COLON_EDITORS = ("subl", "zed", "hx")


def place_to_open(
    session: Session, trial: Trial | None, changes: list[str], located: SourceLine | None
) -> tuple[Path, int]:
    """The line that was located, the failing frame, the code behind one of `changes`, or else the hunt file."""
    if located:
        return hunts.located(session).folder / located["file"], located["line"]
    if trial and (frame := blamed_frame(trial.verdict.frames)):
        return Path(frame.path), frame.line
    workload = hunts.located(session)
    for change in session.state.changes:
        if change.id in changes and change.defined_at:
            return workload.folder / change.defined_at[0], change.defined_at[1]
    return next(iter(workload.files), workload.folder), 1


def open_in_editor(app: App[Any], path: Path, line: int) -> None:
    editor = os.environ.get("EDITOR") or os.environ.get("VISUAL")
    if not editor:
        raise UsageError(f"Set $EDITOR to open {path}, line {line}.")
    try:
        command = shlex.split(editor)
        name = os.path.basename(command[0])
        place = (
            ["--goto", f"{path}:{line}"]
            if name in _GOTO_EDITORS
            else [f"{path}:{line}"]
            if name in _COLON_EDITORS
            else [f"+{line}", str(path)]
        )
    except (ValueError, IndexError) as error:
        raise UsageError(f"$EDITOR is no command: {editor!r}.") from error
    problem = None
    with nullcontext() if app.is_headless else app.suspend():
        try:
            subprocess.run([*command, *place], check=False)
        except OSError as error:  # raised only once the app has its terminal back
            problem = UsageError(f"Cannot run $EDITOR ({editor}): {error.strerror}.")
    if problem:
        raise problem
