"""A job's line to kbisect, and the traces that it leaves in case it dies without a word."""

import faulthandler
import os
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from kbisect import wire
from kbisect.model.trial import Status, Verdict
from kbisect.process.messages import Done, Message, Phase, Progress, Stack

_SAMPLE_SECONDS = 0.2
_real_exit = os._exit


class Reporter:
    """Says nothing: for a job that nobody listens to."""

    current_phase = "load"
    sampling = True

    def send(self, message: Message) -> bool:
        return True

    def phase(self, name: str) -> None:
        self.current_phase = name
        self.send(Phase(name))

    def restart_clock(self) -> None:
        self.send(Progress("call", Verdict(Status.PASS)))


class ChannelReporter(Reporter):
    def __init__(self, channel: socket.socket, folder: Path) -> None:
        self._channel, self._folder = channel, folder
        self._identity = (os.getpid(), os.fstat(channel.fileno()).st_ino)
        self._lock = threading.RLock()
        self._dump = (folder / "dump").open("w")
        faulthandler.enable(self._dump)
        faulthandler.register(signal.SIGUSR2, self._dump)
        os._exit = self._exit_with_stack

    def send(self, message: Message) -> bool:
        # The workload may have forked, or closed the descriptor and opened something else in its place.
        with suppress(OSError):
            if self._identity == (os.getpid(), os.fstat(self._channel.fileno()).st_ino):
                with self._lock:
                    wire.send(self._channel, message)
                return True
        return False

    def finish(self, done: Done[Any]) -> None:
        """The job's last word. It goes by file if the channel is gone."""
        self.sampling = False
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        if not self.send(done) and os.getpid() == self._identity[0]:
            (self._folder / "done").write_bytes(wire.pack(done))
        os._exit = _real_exit

    def watch(self) -> None:
        """SIGKILL leaves no time for a dump, so the stack is sent as it changes. Not in a template: it is a thread."""
        threading.Thread(target=self._sample_stacks, args=(threading.get_ident(),), daemon=True).start()

    def _sample_stacks(self, thread: int) -> None:
        last = None
        while True:
            time.sleep(_SAMPLE_SECONDS)
            if self.sampling and (stack := _places(sys._current_frames().get(thread))) != last:
                self.send(Stack(last := stack))

    def _exit_with_stack(self, status: int) -> NoReturn:
        self.sampling = False
        self.send(Stack(_places(sys._getframe(1))))
        _real_exit(status)


def _places(frame: FrameType | None) -> list[tuple[str, int, str]]:
    places = []
    while frame:
        places.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return places[::-1]
