"""`session.pkl`: plain built-in values, replaced atomically, and read without running anything."""

import dataclasses
import io
import os
import pickle
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from kbisect.errors import UsageError
from kbisect.model import secrets
from kbisect.model.changes import ChangeInfo
from kbisect.model.options import Options
from kbisect.model.plain import from_plain, to_plain

FORMAT_VERSION = 1
STATE_FILE = "session.pkl"
# After the end of the pickle, where an unpickler does not look. A flipped bit could otherwise rename a change.
_SEAL, _SEAL_BYTES = b"kbcrc", 9
_SOURCE_NAMES = {"demo": ["name"], "cuda": ["name", "cwd"], "command": ["cwd"]}


@dataclass
class State:
    source: dict[str, Any]  # how to load the hunt
    options: Options
    # Only ever grows, since a trial names its changes by their places here.
    changes: list[ChangeInfo] = field(default_factory=list)
    traits: dict[str, Any] = field(default_factory=dict)  # what the worker said of the hunt
    fingerprint: dict[str, dict[str, str]] = field(default_factory=dict)
    selection: list[str] | None = None  # what is switched on in the app; None is everything


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and a session holds plain values only")


def read_state(folder: Path) -> State:
    path = folder / STATE_FILE
    try:
        data = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    try:
        plain = _PlainUnpickler(io.BytesIO(data)).load()
        plain = secrets.restored(plain) if b"${secret:" in data else plain
        if (version := plain["format_version"]) <= FORMAT_VERSION:
            return _state_of(plain, data)
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UsageError(
            f"{path} is damaged ({type(error).__name__}: {error}). Restore it from a copy, or start the hunt again "
            "with `kbisect run`. Nothing was changed."
        ) from error
    raise UsageError(
        f"The session {folder} was saved by a newer kbisect (format {version}; this one reads up to "
        f"{FORMAT_VERSION}). Upgrade kbisect to open it."
    )


def _state_of(plain: dict[str, Any], data: bytes) -> State:
    if data[-_SEAL_BYTES:].startswith(_SEAL) and _crc(data[:-_SEAL_BYTES]) != data[-4:]:
        raise ValueError("its checksum is wrong")
    changes = [from_plain(ChangeInfo, change) for change in plain["changes"]]
    state = from_plain(State, {**plain, "changes": changes, "options": from_plain(Options, plain["options"])})
    _check_tables(state)
    return state


def _crc(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)


def _check_tables(state: State) -> None:
    """What the types of the fields leave open."""
    kind = state.source["kind"]
    named = [state.source[key] for key in _SOURCE_NAMES.get(kind, ["path"])]
    for value in named + [each for part in state.fingerprint.values() for each in part.values()]:
        if not isinstance(value, str):
            raise TypeError(f"{value!r:.40} is no text")


def write_state(folder: Path, state: State) -> None:
    plain = {
        "format_version": FORMAT_VERSION,
        **{item.name: getattr(state, item.name) for item in dataclasses.fields(state)},
        "options": to_plain(state.options.lasting()),
        "changes": [to_plain(change) for change in state.changes],
    }
    data = pickle.dumps(plain, protocol=5)
    if secrets.hidden(data) != data:
        data = pickle.dumps(secrets.hidden(plain), protocol=5)
    draft = folder / f".{STATE_FILE}.new"
    try:
        with draft.open("wb") as file:
            file.write(data + _SEAL + _crc(data))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(folder / STATE_FILE)
    finally:
        draft.unlink(missing_ok=True)
    sync_folder(folder)


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
