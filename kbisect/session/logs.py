"""A trial's output on disk. Past the cap the middle is dropped, since how it began and how it ended both matter."""

from contextlib import suppress
from pathlib import Path

HEAD_BYTES = 256 << 10
TAIL_BYTES = 768 << 10


class LogWriter:
    """A log is never worth a trial: where it cannot be written, output is dropped."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._total = 0
        self._tail = bytearray()
        with suppress(OSError):
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(b"")

    def write(self, data: bytes) -> None:
        room = HEAD_BYTES + TAIL_BYTES - self._total
        self._tail += data[max(0, HEAD_BYTES - self._total) :]
        del self._tail[:-TAIL_BYTES]
        self._total += len(data)
        if room > 0:
            with suppress(OSError), self._path.open("ab") as file:
                file.write(data[:room])

    def close(self) -> None:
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
