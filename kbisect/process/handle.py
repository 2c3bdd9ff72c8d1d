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
from typing import Any

import msgpack
import psutil

from kbisect import wire
from kbisect.errors import could_not_compare
from kbisect.model import failures
from kbisect.model.failures import frames_at, frames_from_dump
from kbisect.model.places import remove_tree
from kbisect.model.ranks import with_each_rank
from kbisect.model.trial import Frame, Status, SuiteRow, Verdict
from kbisect.process.jobs import Order
from kbisect.process.messages import (
    Decided,
    Done,
    Exited,
    Fallback,
    Forked,
    Imported,
    Note,
    Notice,
    Phase,
    Progress,
    Stack,
    Wrote,
)
from kbisect.process.runner import Task

_READ_BYTES = _LEAST_FREE_BYTES = 1 << 20
_SECONDS_FOR_A_DUMP = 0.15
_COMPILERS = {"cc1", "cc1plus", "clang", "clang++", "nvcc", "cicc", "ptxas", "hipcc", "ninja", "ld"}
_COMPILER_PATHS = (
    "/triton/compiler/",
    "/triton/runtime/autotuner",
    "/cpp_extension.py",
    "/_dynamo/convert_frame.py",
    "<frozen importlib",
)

Said = Phase | Decided | Stack | Progress | Fallback | Wrote | Imported | Note | Forked | Exited


class Process:
    """One worker process. A template outlives its task: once that has ended well, it goes on to fork others."""

    def __init__(
        self,
        selector: selectors.BaseSelector,
        task: Task[Any],
        folder: Path,
        channel: socket.socket,
        output: int,
        notify: Callable[[Notice], None],
    ) -> None:
        self.task, self.folder = task, folder
        self.pid: int | None = None
        self.is_template = False
        self.is_gone = False
        self._selector, self._channel, self._output, self._notify = selector, channel, output, notify
        self.done: Done[Any] | None = None
        self._unpacker = wire.unpacker()
        self._done_type: Any = Done[task.job.reply_type()]  # type: ignore[misc]
        self._unforked: deque[Process] = deque()
        self._children: dict[int, Process] = {}
        self._stack: list[tuple[str, int, str]] = []
        self._oom_kills = failures.oom_kills()
        self._fallback: Verdict | None = None  # stands if the process dies in checks that only warn
        self._overdue: float | None = None
        self._compiled_until = 0.0
        self._progressed = self._stretch_began = 0.0
        self._excess: tuple[int, int] | None = None  # the memory in use, and its limit
        self._next_look = 1.0  # when to look for a compiler: that reads all of /proc, which short trials are spared
        os.set_blocking(output, False)
        selector.register(channel, selectors.EVENT_READ, self._read_channel)
        selector.register(output, selectors.EVENT_READ, self._read_output)

    @property
    def is_busy(self) -> bool:
        return any(not child.is_template or child.is_busy for child in [*self._unforked, *self._children.values()])

    def fork(self, task: Task[Any], order: Order) -> "Process":
        ours, theirs = socket.socketpair()
        output, their_output = os.pipe()
        child = Process(self._selector, task, Path(order.folder), ours, output, self._notify)
        self._unforked.append(child)
        try:
            with theirs:
                socket.send_fds(self._channel, [b"f"], [theirs.fileno(), their_output])
            wire.send(ours, order)
        except OSError:
            self.lose()
        finally:
            os.close(their_output)
        return child

    def cancel(self) -> None:
        self.task.cancelled = True
        self._kill()

    def tick(self, seconds: float, most_memory: int | None) -> None:
        """Advances the clock and enforces the limits: first a stack dump, then SIGKILL, which nothing can ignore."""
        task, limit = self.task, self.task.limit
        if self._overdue is not None:
            self._overdue += seconds
            if self._overdue > _SECONDS_FOR_A_DUMP:
                self._kill()
            return
        # Within a shadow run or a step, the limit is for the replacement, not for the original and its float64 run.
        if task.phase in ("load", "waiting", "compare") or (task.progress and task.phase == "reference"):
            task.loading_seconds += seconds
            late = task.loading_seconds > limit.loading
        else:
            task.seconds += seconds
            if (limit.compiling or limit.stretch) and task.seconds > self._next_look:
                self._next_look = task.seconds + 1
                if self._is_compiling():
                    self._stretch_began = task.seconds
                    self._compiled_until = min(task.seconds - self._progressed, limit.compiling)
            late = self._is_stuck or task.seconds - self._progressed > limit.seconds + self._compiled_until
        if most_memory and task.phase != "load" and (used := self._memory()) > most_memory:
            self._excess = (used, most_memory)
        if (late or self._excess) and self.pid and not self.done:
            self._overdue = 0.0
            with suppress(OSError):
                os.kill(self.pid, signal.SIGUSR2)

    def lose(self) -> None:
        """Marks this process, and all that it forked, as gone with no exit status to tell how."""
        for child in [*self._unforked, *self._children.values()]:
            child.lose()
        self._unforked.clear()
        self._children.clear()
        if not self.task.ended:
            self._kill()
            self.task.lost = self.task.ended = True
        self._close()

    @property
    def _is_stuck(self) -> bool:
        return self.task.phase == "run" and 0 < self.task.limit.stretch < self.task.seconds - self._stretch_began

    def _memory(self) -> int:
        """Returns the resident bytes of this process and its descendants that no file backs."""
        if not self.pid:
            return 0
        total = 0
        with suppress(psutil.Error):
            own = psutil.Process(self.pid)
            for each in [own, *own.children(recursive=True)]:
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
            self._unpacker.feed(data)
            messages = wire.convert(list(self._unpacker), list[Said | self._done_type])  # type: ignore[name-defined]
        except BlockingIOError:
            return False
        except (OSError, ValueError, msgpack.UnpackException):
            data, messages = b"", []
        for message in messages:
            self._handle(message)
        if not data:
            self._stop_watching(self._channel)
            if self.is_template:
                self.lose()
        return bool(data)

    def _handle(self, message: Said | Done[Any]) -> None:
        match message:
            case Phase(name) if self._overdue is None:
                self.task.phase, self._stretch_began = name, self.task.seconds
            case Stack(places):
                self._stack = places
            case Progress(key) if self._overdue is None:
                self.task.progress[key], self._progressed = message, self.task.seconds
            case Decided(decision) if decision.is_void:
                self.task.decisions.pop(decision.key, None)
            case Decided(decision):
                self.task.decisions[decision.key] = decision
            case Fallback(verdict):
                self._fallback = verdict
            case Wrote(files):
                self.task.files = files
            case Imported() | Note():
                self._notify(message)
            case Done():
                self.done = message
                if message.is_template and self._overdue is None:
                    self.is_template = self.task.ended = True
            case Forked(pid):
                child = self._children[pid] = self._unforked.popleft()
                child.pid = pid
                if child.task.cancelled:
                    child._kill()
            case Exited(pid, code):
                self._children.pop(pid)._end(code)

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
        with suppress(OSError, ValueError):
            self.done = self.done or wire.unpack((self.folder / "done").read_bytes(), self._done_type)
        if self.done and self._overdue is None:
            task.reply, task.refusal, task.trouble = self.done.reply, self.done.refusal, self.done.trouble
            task.is_fault = self.done.is_fault
            task.verdict = task.reply if isinstance(task.reply, Verdict) else self.done.error
        elif self._overdue is not None or not task.cancelled:
            task.verdict = death = self._death(code)
            task.on_output(f"\n{death.traceback}\n".encode(errors="replace"))
            if self._fallback:
                task.verdict = self._fallback
                row: SuiteRow = {"suite": "odd shapes and strides", "status": "warning", "detail": death.detail}
                task.verdict.suites.append(row)
                text = "It crashes or hangs on odd shapes or strides. That is only a warning; --strict hunts it."
                self._notify(Note(text))
        has_failed = task.verdict.status.failed if task.verdict else task.trouble
        if has_failed and (why := self._own_trouble(task.verdict)):
            task.trouble, task.is_fault = could_not_compare(why), False
        task.ended = True
        self._close()

    def _own_trouble(self, verdict: Verdict | None) -> str:
        if shutil.disk_usage(self.folder.parent).free < _LEAST_FREE_BYTES:
            return f"the temporary folder {self.folder.parent.parent} is full. Make room there, or set TMPDIR"
        is_starved = verdict and verdict.status in (Status.OUT_OF_MEMORY, Status.TIMEOUT) and not self._excess
        return verdict.detail if verdict and is_starved and self.task.phase == "compare" else ""

    def _death(self, code: int) -> Verdict:
        if self._overdue is None:
            return failures.died(code, self._last_frames(), failures.oom_kills() != self._oom_kills)
        if self._excess:
            return failures.over_memory_limit(*self._excess, self._last_frames())
        phase, limit = self.task.phase, self.task.limit
        seconds = limit.loading if phase in ("load", "compare") else limit.seconds + self._compiled_until
        hang = failures.timed_out(limit.stretch if self._is_stuck else seconds, phase, self._last_frames())
        return with_each_rank(hang, self.folder)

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
            remove_tree(self.folder)
