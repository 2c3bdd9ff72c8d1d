"""What each trial of a command wrote, kept in the session so that a person can look at it.

It lies in an archive, or a script that searches its folder for checkpoints would find those of earlier trials.
"""

import hashlib
import os
import zipfile
from contextlib import suppress
from pathlib import Path

from kbisect.errors import UsageError
from kbisect.model import secrets
from kbisect.model.places import cache_folder, remove_tree

WRITTEN = "written"  # the folder within a session
_MOST_BYTES_A_SESSION = 256 << 20
_OUTSIDE = "outside"  # where the files go that lay outside the working folder


def keep(session: Path, trial: int, files: dict[str, bytes]) -> None:
    """Saves a trial's files, and drops those of the oldest trials to make room. They are never worth a trial."""
    with suppress(OSError):
        (path := _archive(session, trial)).parent.mkdir(exist_ok=True)
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in files.items():
                archive.writestr(_member(name), secrets.hidden(data))
        room = _MOST_BYTES_A_SESSION
        for each in sorted(path.parent.glob("*.zip"), key=os.path.getmtime, reverse=True):
            if (room := room - each.stat().st_size) < 0:
                each.unlink()


def unpacked(session: Path, trial: int) -> Path | None:
    """Returns a folder with a trial's files, if any were kept. It lasts until the next of this session is asked for."""
    if not (path := _archive(session, trial)).exists():
        return None
    if (home := cache_folder(WRITTEN)) is None:
        raise UsageError(f"The cache folder cannot be written to, so unpack {path} yourself.")
    home /= f"{session.name}-{hashlib.sha256(os.fsencode(session)).hexdigest()[:6]}"
    remove_tree(home)
    try:
        with zipfile.ZipFile(path) as archive:
            archive.extractall(folder := home / f"trial-{trial}")
    except (OSError, zipfile.BadZipFile) as error:
        raise UsageError(f"Cannot unpack {path}: {error}.") from None
    return folder


def _archive(session: Path, trial: int) -> Path:
    return session / WRITTEN / f"{trial:04d}.zip"


def _member(name: str) -> str:
    name = str(secrets.hidden(os.fsencode(name).decode(errors="replace")))
    return _OUTSIDE + name if name.startswith("/") else name
