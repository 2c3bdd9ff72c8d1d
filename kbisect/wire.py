"""Typed values as msgpack. msgspec checks the types; msgpack makes the bytes, since it can carry lone surrogates."""

import pkgutil
import socket
from collections.abc import Callable
from typing import Any, Generic, TypeVar, get_args

import msgpack
import msgspec

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

MAX_MESSAGE_BYTES = 64 << 20


class WireError(ValueError):
    """A message that cannot be sent, or bytes that are none."""


class Tagged(Generic[T_co]):
    """A value of any subclass of T. Its tag is where its class is defined, so that the union is open to new ones."""

    def __init__(self, value: T_co) -> None:
        self.value = value


def to_builtins(value: object) -> Any:
    return msgspec.to_builtins(value, builtin_types=(bytes,), enc_hook=_encode)


def convert(builtins: object, kind: type[T]) -> T:
    """Returns builtins as a `kind`. It ignores unknown fields, so that adding one needs no new format version."""
    return msgspec.convert(builtins, kind, builtin_types=(bytes,), dec_hook=_decode)


def _encode(value: object) -> object:
    if isinstance(value, Tagged):
        kind = type(value.value)
        return [f"{kind.__module__}:{kind.__qualname__}", to_builtins(value.value)]
    if isinstance(value, float | str):  # of a subclass, such as NumPy's
        return float(value) if isinstance(value, float) else str(value)
    raise NotImplementedError(f"{type(value)} is no part of a message")


def _decode(tagged: type, pair: Any) -> Tagged[object]:
    tag, fields = pair
    kind, (base,) = pkgutil.resolve_name(tag), get_args(tagged)
    if not issubclass(kind, getattr(base, "__origin__", base)):
        raise TypeError(f"{tag} is no {base}")
    return Tagged(convert(fields, kind))


def pack(value: object) -> bytes:
    return bytes(msgpack.packb(to_builtins(value), unicode_errors="surrogatepass"))


def unpack(payload: bytes, kind: type[T]) -> T:
    """Returns the `kind` that these bytes hold, or raises ValueError."""
    return convert(msgpack.unpackb(payload, unicode_errors="surrogatepass"), kind)


def unpacker(file: object = None) -> msgpack.Unpacker:
    return msgpack.Unpacker(file, unicode_errors="surrogatepass", max_buffer_size=2 * MAX_MESSAGE_BYTES)


def send(channel: socket.socket, message: object) -> None:
    if len(payload := pack(message)) > MAX_MESSAGE_BYTES:
        raise WireError(f"a message of {len(payload):,} bytes is over the limit of {MAX_MESSAGE_BYTES >> 20} MiB")
    channel.sendall(payload)


def receive(channel: socket.socket, kind: type[T]) -> T:
    """Waits for a message and returns it. The other end must send no more until it has an answer."""
    with channel.makefile("rb", buffering=0) as file:
        for builtins in unpacker(file):
            return convert(builtins, kind)
    raise EOFError


def map_strings(builtins: Any, change: Callable[[str], str]) -> Any:
    """Returns the same structure with every string changed, keys too."""
    if type(builtins) is str:
        return change(builtins)
    if isinstance(builtins, dict):
        return {map_strings(key, change): map_strings(item, change) for key, item in builtins.items()}
    if isinstance(builtins, list | tuple):
        return [map_strings(item, change) for item in builtins]
    return builtins
