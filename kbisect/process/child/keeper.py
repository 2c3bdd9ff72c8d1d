"""The first process of a worker tree. It runs no user code, and outlives kbisect just long enough to clean up.

kbisect holds the other end of the lifeline, so however kbisect ends, the keeper reads the end of that pipe.
"""

import ctypes
import os
import resource
import signal
import socket
import sys
from contextlib import suppress

from kbisect.model.places import remove_tree
from kbisect.process.child import orphans
from kbisect.process.child.template import serve

_UNBUFFERED = 2  # _IONBF


def main() -> None:
    channel, lifeline, scratch = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    resource.setrlimit(resource.RLIMIT_CORE, (0, resource.getrlimit(resource.RLIMIT_CORE)[1]))
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    # C buffers its stdout on a pipe, which would hold back native output and lose it in a crash.
    with suppress(ValueError):
        orphans.libc.setvbuf(ctypes.c_void_p.in_dll(orphans.libc, "stdout"), None, _UNBUFFERED, 0)
    orphans.adopt_orphans()
    keeper = os.getpid()
    if os.fork() == 0:
        os.close(lifeline)
        orphans.die_with(keeper)
        orphans.adopt_orphans()
        os.set_inheritable(channel, False)
        serve(socket.socket(fileno=channel))
    os.close(channel)
    # A `pkill` that hits kbisect hits this process too, and it still has work to do then.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    said_goodbye = os.read(lifeline, 1)
    orphans.kill_children()
    if not said_goodbye:
        remove_tree(scratch)
