"""`session.pkl`: plain built-in values, replaced atomically, and read without running anything."""

import io
import os
import pickle
import zlib
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from kbisect import wire
from kbisect.errors import UsageError
from kbisect.model import secrets
from kbisect.model.changes import ChangeInfo
from kbisect.model.options import Options
from kbisect.model.traits import Traits
from kbisect.session.history import Policy
from kbisect.session.migration import migrate_state

FORMAT_VERSION = 2
STATE_FILE = "session.pkl"
# After the end of the pickle, where an unpickler does not look. A flipped bit could otherwise rename a change.
_SEAL, _SEAL_BYTES = b"kbcrc", 9


@dataclass
class State:
    """All of a session but its journal. The dicts are for the workload and the analyses to decode."""

    source: dict[str, Any]  # the workload's kind and fields
    options: Options
    analyses: dict[str, Any] = field(default_factory=dict)  # their options
    # Only ever grows, since a trial names its changes by their places here.
    changes: list[ChangeInfo] = field(default_factory=list)
    traits: dict[str, Any] = field(default_factory=dict)  # what the worker said of the hunt
    fingerprint: dict[str, dict[str, str]] = field(default_factory=dict)
    selection: list[str] | None = None  # what is switched on in the app; None is everything
    format_version: int = FORMAT_VERSION  # on disk

    @property
    def policy(self) -> Policy:
        options, traits = self.options, wire.convert(self.traits, Traits)
        must_compile = traits.compiles and traits.has_reference
        return Policy(options.timeout, options.allow_fallback, must_compile, traits.atol, traits.rtol)

    @property
    def lacking_secrets(self) -> list[str]:
        """The names of the secrets that the hunt was given, and that this process does not know."""
        return secrets.lacking([self.source, self.options])

    def learn_secrets(self) -> None:
        variables = [f"{each.target}={each.value}" for each in self.changes if each.kind == "env"]
        secrets.learn_changes([*self.options.env, *variables])
        secrets.learn(self.source)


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
    state = wire.convert(migrate_state(plain) if plain["format_version"] == 1 else plain, State)
    wire.convert(state.traits, Traits)
    state.learn_secrets()  # an earlier release saved them in clear, and they must not get into an export
    return state


def _crc(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4)


def write_state(folder: Path, state: State) -> None:
    plain = wire.to_builtins(replace(state, options=state.options.lasting(), format_version=FORMAT_VERSION))
    data = pickle.dumps(plain, protocol=5)
    state.learn_secrets()
    if secrets.may_be_in(data):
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
    state.format_version = FORMAT_VERSION


def sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
