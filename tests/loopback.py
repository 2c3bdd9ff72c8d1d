"""The network of a namespace that has loopback alone."""

import fcntl
import socket
import struct


def bring_up():
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "this must run in a namespace of its own"
    with socket.socket() as control:
        fcntl.ioctl(control, 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up and running
