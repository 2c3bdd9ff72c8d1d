"""`trials.msgpack`: an append-only run of checksummed records, and the lock against a second writer.

Each record is the msgpack array `["kb", crc32, payload]`, always in its widest encoding. The fixed opening lets a
reader find the next record after a damaged one.
"""

import fcntl
import os
import struct
import time
import zlib
from dataclasses import dataclass, field
from pathlib import Path

from kbisect import wire
from kbisect.model import secrets
from kbisect.session.migration import Record

JOURNAL_FILE = "trials.msgpack"
_OPENING = b"\x93\xa2kb\xce"
_BINARY = 0xC6
_HEADER = struct.Struct(">5sIBI")
# A reader that only asks whether the session is running holds the lock for an instant.
_LOCK_PATIENCE = 0.3


@dataclass
class Scan:
    records: list[Record] = field(default_factory=list)
    end: int = 0  # of the last whole record
    damage: list[int] = field(default_factory=list)  # where bytes that are no record start, other than a torn tail


def frame(record: Record) -> bytes:
    payload = wire.pack(record)
    if secrets.may_be_in(payload):
        payload = wire.pack(secrets.hidden(record))
    return _HEADER.pack(_OPENING, zlib.crc32(payload), _BINARY, len(payload)) + payload


def scan(data: bytes) -> Scan:
    found = Scan()
    position = 0
    while 0 <= position < len(data):
        record, end = _record_at(data, position)
        if record is None:
            position = data.find(_OPENING, position + 1)
            continue
        if position > found.end:
            found.damage.append(found.end)
        found.records.append(record)
        position = found.end = end
    if not found.records and not _OPENING.startswith(data[: len(_OPENING)].rstrip(b"\0")):
        found.damage.append(0)
    return found


def _record_at(data: bytes, position: int) -> tuple[Record | None, int]:
    if len(data) - position < _HEADER.size:
        return None, position
    opening, checksum, binary, length = _HEADER.unpack_from(data, position)
    start = position + _HEADER.size
    if opening != _OPENING or binary != _BINARY or start + length > len(data):
        return None, position
    payload = data[start : start + length]
    if zlib.crc32(payload) != checksum:
        return None, position
    try:
        record = wire.unpack(payload, Record)
    except ValueError:
        return None, position
    return secrets.restored(record) if b"${secret:" in payload else record, start + length


class JournalWriter:
    """Appends records under the session's lock, which the kernel releases however the process ends."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        give_up = time.monotonic() + _LOCK_PATIENCE
        while not _try_lock(self._descriptor, fcntl.LOCK_EX):
            if time.monotonic() > give_up:
                os.close(self._descriptor)
                raise BlockingIOError
            time.sleep(0.01)

    def append(self, record: Record) -> None:
        start = os.fstat(self._descriptor).st_size
        data = frame(record)
        try:
            while data:
                data = data[os.write(self._descriptor, data) :]
            os.fsync(self._descriptor)
        except OSError:
            self.cut(start)
            raise

    def cut(self, length: int) -> None:
        os.ftruncate(self._descriptor, length)

    def close(self) -> None:
        os.close(self._descriptor)


def is_locked(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return not _try_lock(file.fileno(), fcntl.LOCK_SH)
    except OSError:
        return False


def _try_lock(descriptor: int, kind: int) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
