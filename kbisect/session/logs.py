"""What each trial leaves for a person to look at: its output, cut in the middle past a cap, and the files it wrote."""

import hashlib
import os
import zipfile
from contextlib import suppress
from pathlib import Path

from kbisect.errors import UsageError
from kbisect.model import secrets
from kbisect.model.places import cache_folder, remove_tree

HEAD_BYTES = 256 << 10
TAIL_BYTES = 768 << 10
WRITTEN = "written"  # the folder within a session
_MOST_BYTES_A_SESSION = 256 << 20
_OUTSIDE = "outside"  # where the files go that lay outside the working folder


class LogWriter:
    """Writes one log, with secrets hidden. Where it cannot write it drops the output, and the trial goes on."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._total = 0
        self._tail = bytearray()
        self._held = b""  # may be the start of a secret
        with suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(b"")

    def write(self, data: bytes) -> None:
        data = secrets.hidden(self._held + data)
        starts = (os.fsencode(secret) for secret in secrets.known().values() if len(secret) >= secrets.SHORTEST)
        held = max((size for start in starts for size in range(len(start)) if data.endswith(start[:size])), default=0)
        self._held = data[len(data) - held :]
        self._append(data[: len(data) - held])

    def _append(self, data: bytes) -> None:
        room = HEAD_BYTES + TAIL_BYTES - self._total
        self._tail += data[max(0, HEAD_BYTES - self._total) :]
        del self._tail[:-TAIL_BYTES]
        self._total += len(data)
        if room > 0:
            with suppress(OSError), self._path.open("ab") as file:
                file.write(data[:room])

    def close(self) -> None:
        self._append(self._held)
        self._held = b""
        dropped = self._total - HEAD_BYTES - TAIL_BYTES
        if dropped > 0:
            with suppress(OSError), self._path.open("r+b") as file:
                file.seek(HEAD_BYTES)
                file.write(f"\n[kbisect: {dropped:,} bytes cut here]\n".encode() + self._tail)


def read_log(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(2 * (HEAD_BYTES + TAIL_BYTES))
    except OSError:
        return b""


def keep(session: Path, trial: int, files: dict[str, bytes]) -> None:
    """Saves a trial's files, and drops those of the oldest trials to make room. A failure to write is ignored."""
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
    # A zip, or a script that searches its folder for checkpoints would find those of earlier trials.
    return session / WRITTEN / f"{trial:04d}.zip"


def _member(name: str) -> str:
    name = str(secrets.hidden(os.fsencode(name).decode(errors="replace")))
    return _OUTSIDE + name if name.startswith("/") else name
