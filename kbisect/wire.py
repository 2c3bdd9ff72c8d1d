"""Messages between kbisect and its workers: msgpack maps, each behind its length."""

import socket
import struct
from typing import Any

import msgpack

Message = dict[str, Any]

MAX_MESSAGE_BYTES = 64 << 20
_LENGTH = struct.Struct(">I")


class WireError(Exception):
    """The bytes on a channel are no message."""


def pack(value: Any) -> bytes:
    # Paths and exception messages can hold lone surrogates.
    return bytes(msgpack.packb(value, unicode_errors="surrogatepass"))


def unpack(payload: bytes) -> Message:
    try:
        message = msgpack.unpackb(payload, unicode_errors="surrogatepass")
    except (ValueError, TypeError, msgpack.UnpackException) as error:
        raise WireError(f"not msgpack: {error}") from error
    if not isinstance(message, dict):
        raise WireError("not a map")
    return message


def send(channel: socket.socket, message: Message) -> None:
    payload = pack(message)
    _check_length(len(payload))
    channel.sendall(_LENGTH.pack(len(payload)) + payload)


def receive(channel: socket.socket) -> Message:
    """Wait for one message, and read nothing past its end."""
    (length,) = _LENGTH.unpack(_read(channel, _LENGTH.size))
    _check_length(length)
    return unpack(_read(channel, length))


def _check_length(length: int) -> None:
    if length > MAX_MESSAGE_BYTES:
        raise WireError(f"a message of {length:,} bytes is over the limit of {MAX_MESSAGE_BYTES >> 20} MiB")


def _read(channel: socket.socket, count: int) -> bytes:
    data = bytearray()
    while len(data) < count:
        chunk = channel.recv(count - len(data))
        if not chunk:
            raise EOFError
        data += chunk
    return bytes(data)


class Decoder:
    """Turns bytes, however they were split, into messages."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        self._pending += data
        messages = []
        while len(self._pending) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(self._pending)
            _check_length(length)
            end = _LENGTH.size + length
            if len(self._pending) < end:
                break
            messages.append(unpack(bytes(self._pending[_LENGTH.size : end])))
            del self._pending[:end]
        return messages
