"""The parent's handle on one worker process: its channel, its output, its clock and its end."""

import os
import selectors
import shutil
import signal
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from kbisect import wire
from kbisect.model import deaths
from kbisect.model.frames import frames_at, frames_from_dump
from kbisect.model.plain import from_plain
from kbisect.model.trial import Frame, Verdict
from kbisect.process.task import Task

_READ_BYTES = 1 << 20
_SECONDS_FOR_A_DUMP = 0.15
_COMPILERS = {"cc1", "cc1plus", "clang", "clang++", "nvcc", "cicc", "ptxas", "hipcc", "ninja", "ld"}
_COMPILER_PATHS = (
    "/triton/compiler/",
    "/triton/runtime/autotuner",
    "/cpp_extension.py",
    "/_dynamo/convert_frame.py",
    "<frozen importlib",
)


class Process:
    """A template outlives its task: once that has ended well, the process goes on to fork others."""

    def __init__(
        self,
        selector: selectors.BaseSelector,
        task: Task,
        folder: Path,
        channel: socket.socket,
        output: int,
        on_source: Callable[[str, str], None],
    ) -> None:
        self.task, self.folder = task, folder
        self.pid: int | None = None
        self.is_template = False
        self.is_gone = False
        self._selector, self._channel, self._output, self._on_source = selector, channel, output, on_source
        self._decoder = wire.Decoder()
        self._unforked: deque[Process] = deque()
        self._children: dict[int, Process] = {}
        self._stack: list[tuple[str, int, str]] = []
        self._oom_kills = deaths.oom_kills()
        self._fallback: Verdict | None = None  # stands if the process dies in checks that only warn
        self._overdue: float | None = None
        self._compiled_until = 0.0
        self._progressed = 0.0
        self._excess: tuple[int, int] | None = None  # the memory in use, and its limit
        self._next_look = 1.0  # a look reads all of /proc, and a short trial needs none
        os.set_blocking(output, False)
        selector.register(channel, selectors.EVENT_READ, self._read_channel)
        selector.register(output, selectors.EVENT_READ, self._read_output)

    @property
    def is_busy(self) -> bool:
        return any(not child.is_template or child.is_busy for child in [*self._unforked, *self._children.values()])

    def fork(self, task: Task, folder: Path) -> "Process":
        ours, theirs = socket.socketpair()
        output, their_output = os.pipe()
        child = Process(self._selector, task, folder, ours, output, self._on_source)
        self._unforked.append(child)
        try:
            with theirs:
                socket.send_fds(self._channel, [b"f"], [theirs.fileno(), their_output])
            wire.send(ours, {**task.job, "folder": str(folder)})
        except OSError:
            self.lose()
        finally:
            os.close(their_output)
        return child

    def cancel(self) -> None:
        self.task.cancelled = True
        self._kill()

    def tick(self, seconds: float, most_memory: int | None) -> None:
        """Advance the clock, and enforce the limit: first a stack dump, then SIGKILL, which nothing can ignore."""
        task, limit = self.task, self.task.limit
        if self._overdue is not None:
            self._overdue += seconds
            if self._overdue > _SECONDS_FOR_A_DUMP:
                self._kill()
            return
        # Within a shadow run or a step, the limit is for the replacement, not for the original and its float64 run.
        if task.phase in ("load", "waiting") or (task.progress and task.phase == "reference"):
            task.loading_seconds += seconds
            late = task.loading_seconds > limit.loading
        else:
            task.seconds += seconds
            if limit.compiling and task.seconds > self._next_look:
                self._next_look = task.seconds + 1
                if self._is_compiling():
                    self._compiled_until = min(task.seconds - self._progressed, limit.compiling)
            late = task.seconds - self._progressed > limit.seconds + self._compiled_until
        if most_memory and task.phase != "load" and (used := self._memory()) > most_memory:
            self._excess = (used, most_memory)
        if (late or self._excess) and self.pid and not task.answer:
            self._overdue = 0.0
            with suppress(OSError):
                os.kill(self.pid, signal.SIGUSR2)

    def lose(self) -> None:
        """This process is gone, and nobody will say how. So are all that it forked."""
        for child in [*self._unforked, *self._children.values()]:
            child.lose()
        self._unforked.clear()
        self._children.clear()
        if not self.task.ended:
            self._kill()
            self.task.lost = self.task.ended = True
        self._close()

    def _memory(self) -> int:
        """Resident and not backed by a file, with that of all its descendants."""
        total = 0
        with suppress(psutil.Error):
            for each in [own := psutil.Process(self.pid), *own.children(recursive=True)] if self.pid else []:
                memory = each.memory_info()
                total += memory.rss - memory.shared
        return total

    def _is_compiling(self) -> bool:
        if self.task.phase == "compile" or any(part in path for path, _, _ in self._stack for part in _COMPILER_PATHS):
            return True
        with suppress(psutil.Error):
            return any(child.name() in _COMPILERS for child in psutil.Process(self.pid).children(recursive=True))
        return False

    def _kill(self) -> None:
        if self.pid and not self.is_gone:
            for kill in (os.killpg, os.kill):  # it may not have made its group yet
                with suppress(OSError):
                    kill(self.pid, signal.SIGKILL)

    def _read_output(self) -> bool:
        if self.is_gone:
            return False
        try:
            data = os.read(self._output, _READ_BYTES)
        except BlockingIOError:
            return False
        if data:
            self.task.on_output(data)
        else:
            self._stop_watching(self._output)
        return bool(data)

    def _read_channel(self) -> bool:
        if self.is_gone:
            return False
        try:
            data = self._channel.recv(_READ_BYTES, socket.MSG_DONTWAIT)
            messages = self._decoder.feed(data)
        except BlockingIOError:
            return False
        except (OSError, wire.WireError):
            data, messages = b"", []
        for message in messages:
            self._handle(message)
        if not data:
            self._stop_watching(self._channel)
            if self.is_template:
                self.lose()
        return bool(data)

    def _handle(self, message: wire.Message) -> None:
        match message.get("type"):
            case "phase":
                if self._overdue is None:
                    self.task.phase = message["phase"]
            case "stack":
                self._stack = [(path, line, function) for path, line, function in message["stack"]]
            case "progress":
                if self._overdue is None:
                    self.task.progress[message["key"]], self._progressed = message["row"], self.task.seconds
            case "fallback":
                self._fallback = from_plain(Verdict, message["verdict"])
            case "source":
                self._on_source(message["path"], message["hash"])
            case "done":
                self.task.answer = message
                if message.get("ready") and self._overdue is None:
                    self.is_template = self.task.ended = True
            case "forked":
                child = self._children[message["pid"]] = self._unforked.popleft()
                child.pid = message["pid"]
                if child.task.cancelled:
                    child._kill()
            case "exited":
                self._children.pop(message["pid"])._end(message["code"])

    def _end(self, code: int) -> None:
        while self._read_channel():
            pass
        for _ in range(64):  # bounded, in case something that could not be killed still writes
            if not self._read_output():
                break
        task = self.task
        if task.ended:
            self.lose()
            return
        with suppress(OSError, wire.WireError):
            task.answer = task.answer or wire.unpack((self.folder / "done").read_bytes())
        if "verdict" in task.answer and self._overdue is None:
            task.verdict = from_plain(Verdict, task.answer["verdict"])
        elif self._excess and self._overdue is not None:
            task.verdict, task.answer = deaths.over_memory_limit(*self._excess, self._last_frames()), {}
        elif self._overdue is not None:
            seconds = task.limit.loading if task.phase == "load" else task.limit.seconds + self._compiled_until
            task.verdict, task.answer = deaths.timed_out(seconds, task.phase, self._last_frames()), {}
        elif not task.answer and not task.cancelled:
            task.verdict = deaths.died(code, self._last_frames(), deaths.oom_kills() != self._oom_kills)
        if task.verdict and not task.answer:
            task.on_output(f"\n{task.verdict.traceback}\n".encode(errors="replace"))
            if self._fallback:
                self._fallback.suites.append(
                    {"suite": "odd shapes and strides", "status": "warning", "detail": task.verdict.detail}
                )
                warning = "It crashes or hangs on odd shapes or strides. That is only a warning; --strict hunts it."
                task.verdict, task.answer = self._fallback, {"notes": [warning]}
        task.ended = True
        self._close()

    def _last_frames(self) -> list[Frame]:
        with suppress(OSError):
            if frames := frames_from_dump((self.folder / "dump").read_text(errors="replace")):
                return frames
        return frames_at(self._stack)

    def _stop_watching(self, source: socket.socket | int) -> None:
        with suppress(KeyError, ValueError):
            self._selector.unregister(source)

    def _close(self) -> None:
        if not self.is_gone:
            self.is_gone = True
            self._stop_watching(self._channel)
            self._stop_watching(self._output)
            self._channel.close()
            os.close(self._output)
            shutil.rmtree(self.folder, ignore_errors=True)
