"""A second process that runs the workload with no change on, for a trial to time itself against, turn by turn.

Run as a module, it is such a process in a new interpreter; with `--repeat`, it only runs a trial's workload a few
times, for a profiler to watch.
"""

import os
import socket
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from kbisect import wire
from kbisect.model.places import python_calling
from kbisect.oracle.timing import Timer, timer_of


class BaselineDiedError(Exception):
    pass


def standalone(job: wire.Message, *arguments: str) -> list[str]:
    """The command for a new interpreter that loads this job's workload."""
    path = Path(job["folder"], "job")
    path.write_bytes(wire.pack(job))
    return python_calling(__name__, str(path), *arguments)


class BaselineTimer:
    def __init__(self, job: wire.Message, untouched: Callable[[], Callable[[], object]], may_fork: bool) -> None:
        """Make it before any change is applied."""
        self._channel, theirs = socket.socketpair()
        if not may_fork:
            environment = {name: value for name, value in (os.environ | job["untouched"]).items() if value is not None}
            subprocess.Popen(standalone(job, str(theirs.fileno())), env=environment, pass_fds=[theirs.fileno()])
        elif os.fork() == 0:
            try:
                self._channel.close()
                _serve(theirs, untouched)
            finally:
                os._exit(0)
        theirs.close()

    def timer(self) -> Timer:
        def turn() -> float:
            try:
                wire.send(self._channel, {})
                return float(wire.receive(self._channel)["seconds"])
            except (EOFError, OSError) as error:
                raise BaselineDiedError from error

        turn()  # the first one builds the model and warms it up
        return turn


def _serve(channel: socket.socket, untouched: Callable[[], Callable[[], object]]) -> None:
    wire.receive(channel)
    timer = timer_of(untouched())
    while True:
        wire.send(channel, {"seconds": timer()})
        wire.receive(channel)


def main() -> None:
    from kbisect.workloads.loading import load_workload  # here, since the workload imports this module

    job = wire.unpack(Path(sys.argv[1]).read_bytes())
    repeats, last = "--repeat" in sys.argv, int(sys.argv[-1])
    workload = load_workload(job["spec"])
    if repeats:
        workload.repeat(job, last)
        return
    workload.adapt(job)
    try:
        _serve(socket.socket(fileno=last), workload.untouched)
    except (EOFError, ConnectionError):
        return
