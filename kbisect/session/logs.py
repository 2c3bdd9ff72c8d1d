"""A trial's output on disk. Past the cap the middle is dropped, since how it began and how it ended both matter."""

import os
from contextlib import suppress
from pathlib import Path

from kbisect.model import secrets

HEAD_BYTES = 256 << 10
TAIL_BYTES = 768 << 10


class LogWriter:
    """A log is never worth a trial: where it cannot be written, output is dropped."""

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
