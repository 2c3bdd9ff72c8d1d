"""One run of a command: its output relayed and scanned, and the events of its Python processes gathered."""

import faulthandler
import os
import re
import select
import signal
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Any

from kbisect.model.spread import MAX_VALUES
from kbisect.model.trial import Status
from kbisect.process.messages import Message, Progress
from kbisect.process.reporter import Reporter
from kbisect.workloads.script.events import Event, PhaseEntered, Said, Summary, read_events
from kbisect.workloads.script.forked import ForkedScript

_TICK = 0.05
_LONGEST_LINE = 1 << 16
_SOUNDS_LIKE_AN_ERROR = re.compile(r"error|fatal|fail|assert|abort", re.IGNORECASE)


class CommandRun:
    def __init__(
        self,
        argv: list[str],
        environment: dict[str, str],
        events: Path,
        fail_regex: str | None,
        metric: str | None,
        reporter: Reporter,
        is_forked: bool = False,
    ) -> None:
        self.events: list[Event] = []
        self.values: list[str] = []
        self.matched_line: str | None = None
        self.error_line = ""
        self._events_path, self._reporter = events, reporter
        self.fail_regex = re.compile(fail_regex) if fail_regex is not None else None
        self.metric = re.compile(metric) if metric is not None else None
        self._partial, self._read_upto = b"", 0
        # The stack that matters at a timeout is the command's, not this process's.
        reporter.sampling = False
        faulthandler.unregister(signal.SIGUSR2)
        signal.signal(signal.SIGUSR2, lambda *_: self._ask_for_stacks())
        self._failed: set[str] = set()
        pipes: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._process = (
            ForkedScript(argv, environment) if is_forked else subprocess.Popen(argv, env=environment, **pipes)
        )

    @property
    def status(self) -> int:
        return self._process.returncode or 0

    def wait(self) -> None:
        """Until the command itself ends. A daemon that it started may hold the pipe open for ever."""
        assert self._process.stdout is not None
        pipes, reads_left = [self._process.stdout.fileno()], 64
        while reads_left:
            if not pipes:  # its output closes a moment before it can be reaped
                with suppress(subprocess.TimeoutExpired):
                    self._process.wait(_TICK)
            ended = self._process.poll() is not None
            data = b""
            for pipe in select.select(pipes, [], [], _TICK if pipes and not ended else 0)[0]:
                data = os.read(pipe, 1 << 16)
                pipes = pipes if data else []
            self._relay(data)
            self._take_events()
            reads_left = (reads_left - 1 if data else 0) if ended else reads_left
        self._scan(self._partial)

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
