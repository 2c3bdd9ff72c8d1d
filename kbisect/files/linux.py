"""The Linux system calls that a private view needs and Python lacks: mounts, Landlock and seccomp."""

import ctypes
import os
import struct
from collections.abc import Iterable

CLONE_NEWNS, CLONE_NEWUSER = 0x20000, 0x10000000
MS_BIND, MS_MOVE, MS_REC, MS_UNBINDABLE, MS_PRIVATE, MS_SLAVE = 1 << 12, 1 << 13, 1 << 14, 1 << 17, 1 << 18, 1 << 19
AT_FDCWD = -100

# From 424 on, a system call has the same number on every processor.
_MOUNT_SETATTR, _LANDLOCK_CREATE_RULESET, _LANDLOCK_ADD_RULE, _LANDLOCK_RESTRICT_SELF = 442, 444, 445, 446
_SECCOMP = {"x86_64": 317, "aarch64": 277}
_PR_SET_NO_NEW_PRIVS = 38
_AT_RECURSIVE, _MOUNT_ATTR_RDONLY, _RENAME_EXCHANGE = 0x8000, 1, 2
_CAPABILITY_VERSION_3 = 0x20080522
# Landlock's rights to write to a file, and to remove or make each kind of entry. Later versions add the other two.
_WRITE_FILE, _EDIT_FOLDER, _REFER, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14

_libc = ctypes.CDLL(None, use_errno=True)


def _call(function: str, *arguments: int | str | bytes | None, name: str = "") -> int:
    """Calls a function of the C library, and raises `OSError` if it fails."""
    if not hasattr(_libc, function):
        raise OSError(f"this system has no {function}")
    encoded = (os.fsencode(each) if isinstance(each, str) else each for each in arguments)
    result: int = getattr(_libc, function)(*(ctypes.c_long(each) if type(each) is int else each for each in encoded))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name or function}: {os.strerror(number)}")
    return result


def unshare(flags: int) -> None:
    _call("unshare", flags)


def mount(source: str | None, target: str, flags: int = 0, kind: str | None = None, options: str | None = None) -> None:
    _call("mount", source, target, kind, flags, options)


def make_read_only(path: str) -> None:
    """Makes the mount at `path` read-only, with all the mounts below it."""
    attributes = struct.pack("4Q", _MOUNT_ATTR_RDONLY, 0, 0, 0)
    _call("syscall", _MOUNT_SETATTR, AT_FDCWD, path, _AT_RECURSIVE, attributes, len(attributes), name="mount_setattr")


def drop_capabilities() -> None:
    _call("capset", ctypes.create_string_buffer(struct.pack("Ii", _CAPABILITY_VERSION_3, 0)).raw, bytes(24))


def exchange(first: str, second: str) -> None:
    """Swaps two entries in one step, whatever their kinds."""
    _call("renameat2", AT_FDCWD, first, AT_FDCWD, second, _RENAME_EXCHANGE)


def landlock_version() -> int:
    return _call("syscall", _LANDLOCK_CREATE_RULESET, None, 0, 1, name="Landlock")


def confine_writes(paths: Iterable[str], version: int) -> None:
    """Has Landlock refuse, to this process and all that it starts, any write that is not below one of `paths`."""
    on_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    on_folders = on_files | _EDIT_FOLDER | (_REFER if version >= 2 else 0)
    ruleset = _call("syscall", _LANDLOCK_CREATE_RULESET, struct.pack("Q", on_folders), 8, 0, name="Landlock")
    for path in paths:
        place = os.open(path, os.O_PATH)
        rule = struct.pack("=Qi", on_folders if os.path.isdir(path) else on_files, place)
        _call("syscall", _LANDLOCK_ADD_RULE, ruleset, 1, rule, 0, name="Landlock")
        os.close(place)
    _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _call("syscall", _LANDLOCK_RESTRICT_SELF, ruleset, 0, name="Landlock")
    os.close(ruleset)


def add_seccomp_filter(instructions: list[tuple[int, int, int, int]], flags: int = 0) -> int:
    """Puts a classic BPF program in front of each system call of this process and of all that it starts."""
    if (machine := os.uname().machine) not in _SECCOMP:
        raise OSError(f"kbisect does not know the system calls of {machine}")
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    try:
        return _call("syscall", _SECCOMP[machine], 1, flags, program, name="seccomp")
    except PermissionError:  # only a process that can gain no privileges may do this without being root
        _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        return _call("syscall", _SECCOMP[machine], 1, flags, program, name="seccomp")
