"""The messages that a worker sends to kbisect, its channel, and the stacks that it leaves in case it dies."""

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
from typing import Any, Generic, NoReturn, TypeVar

from msgspec import Struct

from kbisect import wire
from kbisect.instrument.patches import patch
from kbisect.instrument.steering.decisions import Decision
from kbisect.model.trial import Status, Verdict

R = TypeVar("R")
_SAMPLE_SECONDS = 0.2
_real_exit = os._exit


class Message(Struct, tag=True, omit_defaults=True):
    """Anything that one of kbisect's processes sends to another, tagged with its class."""


class Note(Message):
    """Something that the user should be told."""

    text: str


class Preparing(Message):
    """News of slow work before a trial. Empty text means that it is over."""

    text: str


class Output(Message):
    trial: int | None  # None for loading and the reference
    data: bytes


class Interpreter(Struct):
    """A Python other than kbisect's own."""

    version: str
    path: list[str]


class Imported(Message):
    """The imported files and modules that a result depends on."""

    files: dict[str, str] = {}  # the user's own, each with its hash
    modules: list[str] = []
    interpreter: Interpreter | None = None


Notice = Note | Preparing | Output | Imported


class Phase(Message):
    name: str


class Stack(Message):
    places: list[tuple[str, int, str]]


class Progress(Message):
    """What is known so far of one part of a job. It stands even if the job dies, and the job's clock starts anew."""

    key: str
    verdict: Verdict
    running: str = ""  # what is under way, and so to blame if the job dies
    seconds: float | None = None


class Decided(Message):
    """A decision that the compiler is about to carry out."""

    decision: Decision


class Wrote(Message):
    """The files that a command has written, by their paths."""

    files: dict[str, bytes]


class Fallback(Message):
    """The verdict that stands if the job dies in the checks that follow, which only warn."""

    verdict: Verdict


class Done(Message, Generic[R]):
    """A job's last word: its reply, or else its error."""

    reply: R | None = None
    error: Verdict | None = None
    refusal: str = ""  # the error is bad input, and this says so
    trouble: str = ""
    is_fault: bool = False  # the trouble is a bug in kbisect
    is_template: bool = False
    used_caches: bool = False
    would_gain_from_warm_up: bool = False
    libraries: list[str] = []  # what a reference imported, and its template had not


class Forked(Message):
    pid: int


class Exited(Message):
    pid: int
    code: int


class Reporter:
    """A job's way to report. This base sends nothing, and serves a job that nobody listens to."""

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
        patch(os, "_exit", self._exit_with_stack)

    def send(self, message: Message) -> bool:
        # The workload may have forked, or closed the descriptor and opened something else in its place.
        with suppress(OSError):
            if self._identity == (os.getpid(), os.fstat(self._channel.fileno()).st_ino):
                with self._lock:
                    wire.send(self._channel, message)
                return True
        return False

    def finish(self, done: Done[Any]) -> None:
        """Sends the job's last message, or writes it to a file if the channel is gone."""
        self.sampling = False
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        if not self.send(done) and os.getpid() == self._identity[0]:
            (self._folder / "done").write_bytes(wire.pack(done))
        os._exit = _real_exit

    def watch(self) -> None:
        """Starts a thread that sends the stack as it changes, since SIGKILL allows no dump. Not for a template."""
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
