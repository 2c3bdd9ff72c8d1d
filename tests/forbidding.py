"""Runs a command on a machine that lacks something, as a container does: `forbidding.py namespaces,landlock CMD...`."""

import errno
import os
import sys

from kbisect.files import linux

SYSTEM_CALLS = {"namespaces": {"x86_64": 272, "aarch64": 97}[os.uname().machine], "landlock": 444}
LOAD, IF_EQUAL, RETURN, FAIL, ALLOW = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000


def forbid(*names):
    """Makes the system call that each needs fail, in this process and in all that it starts."""
    program = [(LOAD, 0, 0, 0)]
    for name in names:
        program += [(IF_EQUAL, 0, 1, SYSTEM_CALLS[name]), (RETURN, 0, 0, FAIL | errno.EPERM)]
    linux.add_seccomp_filter([*program, (RETURN, 0, 0, ALLOW)])


if __name__ == "__main__":
    forbid(*sys.argv[1].split(","))
    os.execvp(sys.argv[2], sys.argv[2:])
