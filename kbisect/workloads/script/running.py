"""One run of a command: its output relayed and scanned, and the events of its Python processes gathered."""

import faulthandler
import os
import re
import select
import signal
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NoReturn

from kbisect.files.process import ViewedProcess, execute
from kbisect.files.view import Access, View
from kbisect.model.spread import MAX_VALUES
from kbisect.model.trial import Status
from kbisect.process.messages import Message, Progress
from kbisect.process.reporter import Reporter
from kbisect.workloads.script.events import Event, PhaseEntered, Said, Summary, read_events
from kbisect.workloads.script.forked import be_python

_TICK = 0.05
_LONGEST_LINE = 1 << 16
_SOUNDS_LIKE_AN_ERROR = re.compile(r"error|fatal|fail|assert|abort", re.IGNORECASE)


@dataclass
class Invocation:
    """A command as one trial runs it."""

    argv: list[str]
    environment: dict[str, str]
    access: Access
    reset: str | None = None
    is_forked: bool = False  # this process has imported its libraries, and a fork of it takes Python's place


class CommandRun:
    def __init__(
        self,
        invocation: Invocation,
        folder: Path,
        events: Path,
        fail_regex: str | None,
        metric: str | None,
        reporter: Reporter,
    ) -> None:
        """Starts the command in a private view of the files, which lies in `folder`."""
        self.events: list[Event] = []
        self.values: list[str] = []
        self.matched_line: str | None = None
        self.error_line = ""
        self._events_path, self._reset_path, self._reporter = events, folder / "reset-status", reporter
        self.fail_regex = re.compile(fail_regex) if fail_regex is not None else None
        self.metric = re.compile(metric) if metric is not None else None
        self._partial, self._read_upto = b"", 0
        # The stack that matters at a timeout is the command's, not this process's.
        reporter.sampling = False
        faulthandler.unregister(signal.SIGUSR2)
        signal.signal(signal.SIGUSR2, lambda *_: self._ask_for_stacks())
        self._failed: set[str] = set()
        self._output, theirs = os.pipe()
        self.process = ViewedProcess(str(folder), invocation.access, partial(self._become, invocation, theirs))
        os.close(theirs)

    @property
    def status(self) -> int:
        return self.process.returncode or 0

    @property
    def reset_status(self) -> int:
        return int(self._reset_path.read_text()) if self._reset_path.exists() else 0

    def wait(self) -> None:
        """Until the command itself ends, or its view has refused it. A daemon may hold the pipe open for ever."""
        pipes, reads_left = [self._output], 64
        while reads_left:
            if not pipes:  # its output closes a moment before it can be reaped
                self.process.wait(_TICK)
            ended = self.process.poll() is not None or bool(self.process.trouble)
            data = b""
            for pipe in select.select(pipes, [], [], _TICK if pipes and not ended else 0)[0]:
                data = os.read(pipe, 1 << 16)
                pipes = pipes if data else []
            self._relay(self.process.view.outward(data))
            self._take_events()
            reads_left = (reads_left - 1 if data else 0) if ended else reads_left
        self._scan(self._partial)

    def _become(self, invocation: Invocation, output: int, view: View) -> NoReturn:
        """Turns a fork that has entered the view into the command."""
        argv = [invocation.argv[0], *map(view.inward, invocation.argv[1:])]
        environment = view.environment(invocation.environment)
        if invocation.reset and (status := subprocess.call(view.inward(invocation.reset), shell=True, env=environment)):
            self._reset_path.write_text(str(status))
            os._exit(0)
        for descriptor in (1, 2):
            os.dup2(output, descriptor)
        for descriptor in (output, self._output):
            os.close(descriptor)
        (be_python if invocation.is_forked else execute)(argv, environment)

    def _relay(self, data: bytes) -> None:
        *lines, self._partial = re.split(rb"[\r\n]", self._partial[-_LONGEST_LINE:] + data)
        for line in lines:
            self._scan(line)
        while data:
            data = data[os.write(1, data) :]

    def _scan(self, raw: bytes) -> None:
        line = raw[:_LONGEST_LINE].decode(errors="replace")
        if self.fail_regex and self.matched_line is None and self.fail_regex.search(line):
            self.matched_line = line.strip()
        if self.metric and len(self.values) <= MAX_VALUES:
            self.values += [found.group(1 if self.metric.groups else 0) or "" for found in self.metric.finditer(line)]
        if _SOUNDS_LIKE_AN_ERROR.search(line):
            self.error_line = line.strip()

    def _take_events(self) -> None:
        events, self._read_upto = read_events(self._events_path, self._read_upto)
        self.events += events
        for event in events:
            if isinstance(event, PhaseEntered):
                self._reporter.phase(event.phase)
            elif isinstance(event, Said):
                self._pass_on(event.message)

    def _pass_on(self, message: Message) -> None:
        if isinstance(message, Progress):  # what one rank has found, another's pass must not undo
            is_failure = any(Status(row["status"]).failed for row in message.verdict.sites)
            if message.key in self._failed and not is_failure:
                return
            self._failed |= {message.key} if is_failure else set()
        self._reporter.send(message)

    def _ask_for_stacks(self) -> None:
        events, _ = read_events(self._events_path)
        for pid in {each.pid for each in events} - {each.pid for each in events if isinstance(each, Summary)}:
            with suppress(OSError):
                os.kill(pid, signal.SIGUSR2)
