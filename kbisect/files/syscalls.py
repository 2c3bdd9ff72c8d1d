"""Holding up each system call of a command that names a file, until its view has had its say.

A seccomp filter hands those calls to a listener in another process. It covers native code and child programs, and needs
no privileges. The listener can prepare the file first, or refuse the call and so learn which path it was.
"""

import errno
import fcntl
import os
import select
import socket
import struct
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from kbisect.files import linux


class FileEffect(Enum):
    """What a system call does to one of the paths that it names."""

    CREATE = auto()  # makes an entry, and fails if there is one
    WRITE = auto()  # changes a file's contents, and may create it
    OVERWRITE = auto()  # the same, without keeping the old contents
    EDIT = auto()  # changes its mode, owner, times, attributes or number of links
    UNLINK = auto()
    REMOVE = auto()  # removes a folder
    MOVE = auto()  # takes the entry to another name
    REPLACE = auto()  # puts another entry in its place
    LOOK = auto()  # asks whether it is a link
    ENTER = auto()
    LIST = auto()

    @property
    def writes(self) -> bool:
        return self not in (FileEffect.LOOK, FileEffect.ENTER, FileEffect.LIST)


class Use(NamedTuple):
    """One path of a system call."""

    path: str  # absolute, with its links not yet followed
    effect: FileEffect
    follows: bool  # a link at its end stands for the link's target


class SystemCall(NamedTuple):
    pid: int
    uses: list[Use]
    is_plain_rename: bool


class _Operand(NamedTuple):
    """Where among a call's arguments one of its paths is."""

    effect: FileEffect
    path: int | None
    folder: int | None = None  # a descriptor from which a relative path starts. With no path, it is the file itself
    follows: bool = False
    flags: int | None = None  # which may hold AT_SYMLINK_NOFOLLOW or AT_REMOVEDIR


class _Syscall(NamedTuple):
    x86_64: int
    aarch64: int | None
    operands: tuple[_Operand, ...]


def _syscall(x86_64: int, aarch64: int | None, *operands: _Operand) -> _Syscall:
    return _Syscall(x86_64, aarch64, operands)


_EDIT, _EDIT_LINK = _Operand(FileEffect.EDIT, 0, follows=True), _Operand(FileEffect.EDIT, 0)
_EDIT_AT, _EDIT_OPEN_FILE = (
    _Operand(FileEffect.EDIT, 1, 0, follows=True),
    _Operand(FileEffect.EDIT, None, 0, follows=True),
)
_RENAME_AT = (_Operand(FileEffect.MOVE, 1, 0), _Operand(FileEffect.REPLACE, 3, 2))
_SYSCALLS = {
    "open": _syscall(2, None, _Operand(FileEffect.WRITE, 0, flags=1)),
    "openat": _syscall(257, 56, _Operand(FileEffect.WRITE, 1, 0, flags=2)),
    "openat2": _syscall(437, 437, _Operand(FileEffect.WRITE, 1, 0, flags=2)),
    "creat": _syscall(85, None, _Operand(FileEffect.OVERWRITE, 0, follows=True)),
    "truncate": _syscall(76, 45, _Operand(FileEffect.WRITE, 0, follows=True)),
    "mkdir": _syscall(83, None, _Operand(FileEffect.CREATE, 0)),
    "mkdirat": _syscall(258, 34, _Operand(FileEffect.CREATE, 1, 0)),
    "mknod": _syscall(133, None, _Operand(FileEffect.CREATE, 0)),
    "mknodat": _syscall(259, 33, _Operand(FileEffect.CREATE, 1, 0)),
    "bind": _syscall(49, 200, _Operand(FileEffect.CREATE, 1)),
    "symlink": _syscall(88, None, _Operand(FileEffect.CREATE, 1)),
    "symlinkat": _syscall(266, 36, _Operand(FileEffect.CREATE, 2, 1)),
    "link": _syscall(86, None, _EDIT_LINK, _Operand(FileEffect.CREATE, 1)),
    "linkat": _syscall(265, 37, _Operand(FileEffect.EDIT, 1, 0, flags=4), _Operand(FileEffect.CREATE, 3, 2)),
    "unlink": _syscall(87, None, _Operand(FileEffect.UNLINK, 0)),
    "unlinkat": _syscall(263, 35, _Operand(FileEffect.UNLINK, 1, 0, flags=2)),
    "rmdir": _syscall(84, None, _Operand(FileEffect.REMOVE, 0)),
    "rename": _syscall(82, None, _Operand(FileEffect.MOVE, 0), _Operand(FileEffect.REPLACE, 1)),
    "renameat": _syscall(264, 38, *_RENAME_AT),
    "renameat2": _syscall(316, 276, *_RENAME_AT),
    "chmod": _syscall(90, None, _EDIT),
    "fchmod": _syscall(91, 52, _EDIT_OPEN_FILE),
    "fchmodat": _syscall(268, 53, _EDIT_AT),
    "fchmodat2": _syscall(452, 452, _EDIT_AT._replace(flags=3)),
    "chown": _syscall(92, None, _EDIT),
    "fchown": _syscall(93, 55, _EDIT_OPEN_FILE),
    "lchown": _syscall(94, None, _EDIT_LINK),
    "fchownat": _syscall(260, 54, _EDIT_AT._replace(flags=4)),
    "utime": _syscall(132, None, _EDIT),
    "utimes": _syscall(235, None, _EDIT),
    "futimesat": _syscall(261, None, _EDIT_AT),
    "utimensat": _syscall(280, 88, _EDIT_AT._replace(flags=3)),
    "setxattr": _syscall(188, 5, _EDIT),
    "lsetxattr": _syscall(189, 6, _EDIT_LINK),
    "fsetxattr": _syscall(190, 7, _EDIT_OPEN_FILE),
    "setxattrat": _syscall(463, 463, _EDIT_AT._replace(flags=2)),
    "removexattr": _syscall(197, 14, _EDIT),
    "lremovexattr": _syscall(198, 15, _EDIT_LINK),
    "fremovexattr": _syscall(199, 16, _EDIT_OPEN_FILE),
    "removexattrat": _syscall(466, 466, _EDIT_AT._replace(flags=2)),
    "chdir": _syscall(80, 49, _Operand(FileEffect.ENTER, 0, follows=True)),
    "lstat": _syscall(6, None, _Operand(FileEffect.LOOK, 0)),
    "newfstatat": _syscall(262, 79, _Operand(FileEffect.LOOK, 1, 0, flags=3)),
    "statx": _syscall(332, 291, _Operand(FileEffect.LOOK, 1, 0, flags=2)),
    "readlink": _syscall(89, None, _Operand(FileEffect.LOOK, 0)),
    "readlinkat": _syscall(267, 78, _Operand(FileEffect.LOOK, 1, 0)),
}
_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_NAMES = {getattr(call, os.uname().machine, None): name for name, call in _SYSCALLS.items()}

_AT_SYMLINK_NOFOLLOW, _AT_REMOVEDIR, _AT_SYMLINK_FOLLOW = 0x100, 0x200, 0x400
_OPENS_TO_WRITE = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_NEW_LISTENER, _WAIT_KILLABLE = 1 << 3, 1 << 5
_RECEIVE, _SEND, _SET_FLAGS, _CONTINUE, _SYNC_WAKE_UP = 0xC0502100, 0xC0182101, 0x40082104, 1, 1
_NOTIFICATION, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_LONGEST_PATH = 4096


def hand_over(reads_too: bool) -> int:
    """Starts to hold up the calls of this process and of all that it starts, and returns the listener's descriptor.

    These are the calls that write, and with `reads_too` those that could tell a link from what it leads to.
    """
    architecture = _ARCHITECTURES.get(os.uname().machine, 0)
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, architecture), (_RETURN, 0, 0, _ALLOW), (_LOAD, 0, 0, 0)]
    for number, name in _NAMES.items():
        first = _SYSCALLS[name].operands[0]
        if number is None or not (reads_too or first.effect.writes):
            continue
        action = [(_RETURN, 0, 0, _NOTIFY)]
        if first.flags is not None and (name in ("open", "openat") or first.effect == FileEffect.LOOK):
            opens = _OPENS_TO_WRITE | (os.O_DIRECTORY if reads_too else 0)
            bits = opens if first.effect.writes else _AT_SYMLINK_NOFOLLOW
            action = [(_LOAD, 0, 0, 16 + 8 * first.flags), (_IF_ANY_BIT, 0, 1, bits), *action, (_RETURN, 0, 0, _ALLOW)]
        program += [(_IF_EQUAL, 0, len(action), number), *action]
    program.append((_RETURN, 0, 0, _ALLOW))
    with suppress(OSError):  # from Linux 5.19 on, a signal need not interrupt a call that the listener has taken
        return linux.add_seccomp_filter(program, _NEW_LISTENER | _WAIT_KILLABLE)
    return linux.add_seccomp_filter(program, _NEW_LISTENER)


def answer(listener: int, decide: Callable[[SystemCall], int | None]) -> None:
    """Answers calls until no process is left to make one.

    `decide` returns None to let a call go on, 0 if it has done the call's work itself, or an error number.
    """
    with suppress(OSError):  # from Linux 6.6 on, both sides can stay on one core
        fcntl.ioctl(listener, _SET_FLAGS, _SYNC_WAKE_UP)
    waiting = select.poll()
    waiting.register(listener, select.POLLIN)
    while waiting.poll()[0][1] & select.POLLIN:
        try:
            received = fcntl.ioctl(listener, _RECEIVE, bytes(_NOTIFICATION.size))
        except OSError:  # the caller was killed or interrupted
            continue
        identity, pid, _, number, _, _, *arguments = _NOTIFICATION.unpack(received)
        try:
            call = _decoded(pid, _NAMES[number], arguments)
        except (OSError, OverflowError, struct.error):  # a bad pointer or descriptor, which the kernel will report
            call = SystemCall(pid, [], False)
        error = decide(call)
        with suppress(OSError):
            fcntl.ioctl(listener, _SEND, _RESPONSE.pack(identity, 0, -(error or 0), _CONTINUE if error is None else 0))
    os.close(listener)


def _decoded(pid: int, name: str, arguments: list[int]) -> SystemCall:
    memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        uses = [use for each in _SYSCALLS[name].operands if (use := _use(pid, memory, name, each, arguments))]
    finally:
        os.close(memory)
    is_plain_rename = name in ("rename", "renameat") or (name == "renameat2" and not arguments[4] & 0xFFFFFFFF)
    return SystemCall(pid, uses, is_plain_rename)


def _use(pid: int, memory: int, name: str, operand: _Operand, arguments: list[int]) -> Use | None:
    address = 0 if operand.path is None else arguments[operand.path]
    text = os.pread(memory, _LONGEST_PATH, address) if address else b""
    if name == "bind":
        if struct.unpack_from("H", text)[0] != socket.AF_UNIX:
            return None
        text = text[2 : arguments[2] & 0xFFFF]
    path = os.fsdecode(text.partition(b"\0")[0])
    effect, follows = operand.effect, operand.follows
    flags = 0 if operand.flags is None else arguments[operand.flags]
    if name.startswith("open"):
        flags = struct.unpack("Q", os.pread(memory, 8, flags))[0] if name == "openat2" else flags
        if not flags & (_OPENS_TO_WRITE | os.O_DIRECTORY):
            return None
        effect = _effect_of_opening(flags)
        follows = effect != FileEffect.CREATE and not flags & os.O_NOFOLLOW
        path += "/#unnamed" if flags & os.O_TMPFILE == os.O_TMPFILE else ""
    elif effect == FileEffect.UNLINK and flags & _AT_REMOVEDIR:
        effect = FileEffect.REMOVE
    elif name == "linkat":
        follows = bool(flags & _AT_SYMLINK_FOLLOW)
    elif flags & _AT_SYMLINK_NOFOLLOW:
        follows = False
    if not path.startswith("/"):
        folder = linux.AT_FDCWD if operand.folder is None else (arguments[operand.folder] + 2**31) % 2**32 - 2**31
        if not path and (folder == linux.AT_FDCWD or effect != FileEffect.EDIT):
            return None
        start = os.readlink(f"/proc/{pid}/cwd" if folder == linux.AT_FDCWD else f"/proc/{pid}/fd/{folder}")
        if not start.startswith("/"):
            raise OSError(errno.ENOTDIR, "a pipe or a socket")
        path = os.path.join(start, path) if path else start
    return Use(path, effect, follows)


def _effect_of_opening(flags: int) -> FileEffect:
    if not flags & _OPENS_TO_WRITE:
        return FileEffect.LIST
    if flags & os.O_TMPFILE == os.O_TMPFILE or (flags & os.O_CREAT and flags & os.O_EXCL):
        return FileEffect.CREATE
    return FileEffect.OVERWRITE if flags & os.O_TRUNC else FileEffect.WRITE
