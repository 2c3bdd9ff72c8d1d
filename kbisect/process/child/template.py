"""A template: a process that has done some slow work once, and forks a child for each job.

A child that only prepares (loads the hunt, say) becomes a template in its turn, so templates form a tree.
"""

import gc
import os
import select
import signal
import socket
import traceback
from contextlib import suppress
from typing import NoReturn

from kbisect import wire
from kbisect.process.child import dispatch, reaping
from kbisect.process.messages import Exited, Forked


def serve(control: socket.socket) -> NoReturn:
    try:
        while True:
            channel = _fork_on_request(control)
            control.close()
            if not dispatch.perform(channel):
                break
            control = channel
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
        os._exit(70)
    os._exit(0)


def _fork_on_request(control: socket.socket) -> socket.socket:
    """Returns only in a new child, with that child's channel to kbisect."""
    mine = reaping.child_ids()  # started by the hunt's own import or setup
    running: set[int] = set()
    gc.freeze()  # or each child's collector would touch, and so copy, every page that it has inherited
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    usual_handler = signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    while True:
        readable, _, _ = select.select([control.fileno(), woken], [], [])
        if woken in readable:
            os.read(woken, 4096)
            _report_exits(control, running, mine)
        if control.fileno() in readable:
            request, descriptors, _, _ = socket.recv_fds(control, 1, 2)
            if not request:
                raise EOFError
            template = os.getpid()
            if (pid := os.fork()) == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, usual_handler)
                os.close(woken)
                os.close(wake)
                return _become_child(template, *descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
            running.add(pid)
            wire.send(control, Forked(pid))


def _become_child(template: int, channel: int, output: int) -> socket.socket:
    os.setsid()
    reaping.die_with(template)
    # While a trial lives it keeps its own orphans. So any orphan that reaches the template is a dead trial's.
    reaping.adopt_orphans()
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    os.set_inheritable(channel, False)
    return socket.socket(fileno=channel)


def _report_exits(control: socket.socket, running: set[int], mine: set[int]) -> None:
    exits = {}
    for pid in list(running):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            running.remove(pid)
            exits[pid] = os.waitstatus_to_exitcode(status)
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
    if exits:
        reaping.kill_children(spared=running | mine)
    for pid, code in exits.items():
        wire.send(control, Exited(pid, code))
