"""One run of a command: it is started or forked, its output and events are gathered, and its end is judged."""

import atexit
import faulthandler
import io
import os
import re
import runpy
import select
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import psutil

from kbisect.files.process import ViewedProcess, execute
from kbisect.files.view import Access, View
from kbisect.instrument import process
from kbisect.instrument.process import OUTPUT_VARIABLE
from kbisect.model import failures, quirks
from kbisect.model.failures import frames_from_dump, scrub, verdict_of, without_tracker
from kbisect.model.ranks import PREFIX, stack_files
from kbisect.model.spread import MAX_VALUES, as_value
from kbisect.model.trial import UNMET, Status, Verdict
from kbisect.process.messages import Message, Phase, Progress, Reporter
from kbisect.workloads.script.events import (
    Joined,
    OwnOutput,
    PhaseEntered,
    Probed,
    ProcessEvent,
    Said,
    Summary,
    Uncaught,
    read_events,
)

_TICK = 0.05
_SECONDS_FOR_PEERS, _SECONDS_FOR_JUDGING = 2.0, 30.0
_LONGEST_LINE = 1 << 16
_SOUNDS_LIKE_AN_ERROR = re.compile(r"error|fatal|fail|assert|abort", re.IGNORECASE)
_HARMLESS_OPTIONS = ("-u", "-B")
_CANNOT_BE_JUDGED = 125
_SHELL_SIGNAL_BASE = 128
_FATAL = {
    "Segmentation fault": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating": signal.SIGFPE,
}


@dataclass
class Invocation:
    """A command as one trial runs it."""

    argv: list[str]
    environment: dict[str, str]
    access: Access
    reset: str | None = None
    is_forked: bool = False  # this process has imported its libraries, and a fork of it takes Python's place


@dataclass
class _Stream:
    """The output of one rank, or of all else in the command."""

    prefix: bytes = b""
    unfinished: bytes = b""  # its last line so far


class _Peers:
    """The ranks of a job. Once one has ended early the others would wait for it, perhaps for ever, so all are ended."""

    def __init__(self, folder: Path) -> None:
        self.status: int | None = None  # stands for the command's own, once kbisect has ended that
        self._folder = folder
        self._running: dict[int, str] = {}  # each one's phase, by its process
        self._first_end: tuple[float, Status] | None = None

    def note(self, event: ProcessEvent) -> None:
        if isinstance(event, Joined) and event.size > 1:
            self._running[event.pid] = "run"
        elif event.pid not in self._running:
            return
        elif isinstance(event, Summary):
            del self._running[event.pid]
        elif isinstance(event, Said) and isinstance(event.message, Phase):
            self._running[event.pid] = event.message.name
        elif isinstance(event, Uncaught) and not event.test:
            self._first_end = self._first_end or (time.monotonic(), Status.EXCEPTION)
        elif isinstance(event, Probed) and event.was_ended and not event.was_cut:
            self._first_end = self._first_end or (time.monotonic(), event.verdict.status)

    def end_if_due(self, command: int) -> None:
        """Kills the command once the other ranks have had time to say whether they fail alike."""
        if self._running and not self._first_end and _crashes(self._folder):
            self._first_end = time.monotonic(), Status.CRASH
        if self._first_end is None or self.status is not None:
            return
        since, status = self._first_end
        is_judging = status.is_wrong and "compare" in self._running.values()
        has_waited = time.monotonic() - since > (_SECONDS_FOR_JUDGING if is_judging else _SECONDS_FOR_PEERS)
        if has_waited if self._running else status != Status.PASS:
            self.status = int(status in (Status.EXCEPTION, Status.CRASH))
            with suppress(psutil.Error):
                for each in [own := psutil.Process(command), *own.children(recursive=True)]:
                    with suppress(psutil.Error):
                        each.kill()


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
        self.events: list[ProcessEvent] = []
        self._values: dict[bytes, list[str]] = {}  # by the stream's prefix
        self.matched_line: str | None = None
        self.error_line = ""
        self._events_path, self._reset_path, self._reporter = events, folder / "reset-status", reporter
        self.fail_regex = re.compile(fail_regex) if fail_regex is not None else None
        self.metric = re.compile(metric) if metric is not None else None
        self.folder, self._read_upto = folder, 0
        self._peers = _Peers(folder)
        # The stack that matters at a timeout is the command's, not this process's.
        reporter.sampling = False
        faulthandler.unregister(signal.SIGUSR2)
        signal.signal(signal.SIGUSR2, lambda *_: self._ask_for_stacks())
        self._failing_ranks: dict[str, set[str | None]] = {}  # by the key of a report of progress
        self._output, theirs = os.pipe()
        self.process = ViewedProcess(str(folder), invocation.access, partial(self._become, invocation, theirs))
        os.close(theirs)
        self._streams = {self._output: _Stream()}

    @property
    def status(self) -> int:
        return (self.process.returncode or 0) if self._peers.status is None else self._peers.status

    @property
    def values(self) -> list[str]:
        """What `--metric` has captured, rank by rank, so that their order is the same in each run."""
        return [value for _, values in sorted(self._values.items()) for value in values]

    @property
    def reset_status(self) -> int:
        return int(self._reset_path.read_text()) if self._reset_path.exists() else 0

    def wait(self) -> None:
        """Relays output until the command itself ends, or its view refuses it. A daemon may hold the pipe for ever."""
        closed, reads_left = set[int](), 64
        while reads_left:
            if not (pipes := self._streams.keys() - closed):  # its output closes a moment before it can be reaped
                self.process.wait(_TICK)
            ended = self.process.poll() is not None or bool(self.process.trouble)
            ready = select.select(pipes, [], [], _TICK if pipes and not ended else 0)[0]
            for pipe in ready:
                if data := os.read(pipe, 1 << 16):
                    self._relay(self._streams[pipe], self.process.view.outward(data))
                else:
                    closed.add(pipe)
            self._take_events()
            if not ended:
                self._peers.end_if_due(self.process.pid)
            reads_left = (reads_left - 1 if ready else 0) if ended else reads_left
        for stream in self._streams.values():
            self._scan(stream.unfinished, stream.prefix)
            if stream.prefix and stream.unfinished:
                _write(stream.prefix + stream.unfinished + b"\n")

    def _become(self, invocation: Invocation, output: int, view: View) -> NoReturn:
        """Turns a fork that has entered the view into the command."""
        argv = [invocation.argv[0], *map(view.inward, invocation.argv[1:])]
        environment = view.environment(invocation.environment) | {OUTPUT_VARIABLE: str(os.fstat(output).st_ino)}
        if invocation.reset and (status := subprocess.call(view.inward(invocation.reset), shell=True, env=environment)):
            self._reset_path.write_text(str(status))
            os._exit(0)
        for descriptor in (1, 2):
            os.dup2(output, descriptor)
        for descriptor in (output, self._output):
            os.close(descriptor)
        (be_python if invocation.is_forked else execute)(argv, environment)

    def _relay(self, stream: _Stream, data: bytes) -> None:
        """Passes output on. A rank's goes in whole lines, each with the rank's number."""
        lines = (stream.unfinished[-_LONGEST_LINE:] + data).splitlines(keepends=True)
        stream.unfinished = lines.pop() if lines and not lines[-1].endswith((b"\n", b"\r")) else b""
        for line in lines:
            self._scan(line.rstrip(b"\r\n"), stream.prefix)
        _write(b"".join(stream.prefix + line for line in lines) if stream.prefix else data)

    def _scan(self, raw: bytes, source: bytes) -> None:
        line = raw[:_LONGEST_LINE].decode(errors="replace")
        if self.fail_regex and self.matched_line is None and self.fail_regex.search(line):
            self.matched_line = line.strip()
        if self.metric and len(self._values.get(source, ())) <= MAX_VALUES:
            values = self._values.setdefault(source, [])
            values += [found.group(1 if self.metric.groups else 0) or "" for found in self.metric.finditer(line)]
        if _SOUNDS_LIKE_AN_ERROR.search(line):
            self.error_line = line.strip()

    def _take_events(self) -> None:
        events, self._read_upto = read_events(self._events_path, self._read_upto)
        self.events += events
        for event in events:
            self._peers.note(event)
            if isinstance(event, OwnOutput):
                pipe = os.open(self.folder / event.name, os.O_RDONLY | os.O_NONBLOCK)
                self._streams[pipe] = _Stream(PREFIX.format(event.rank).encode())
            elif isinstance(event, PhaseEntered):
                self._reporter.phase(event.phase)
            elif isinstance(event, Said):
                self._pass_on(event.message, event.rank)

    def _pass_on(self, message: Message, rank: str | None) -> None:
        if isinstance(message, Progress):  # what one rank has found, another's pass must not undo
            failed = [row for row in message.verdict.sites if Status(row["status"]).failed]
            if message.key in self._failing_ranks and not failed:
                return
            for row in failed:
                self._failing_ranks.setdefault(message.key, set()).add(rank)
                if ranks := _numbers(self._failing_ranks[message.key]):
                    row["ranks"] = ranks
        self._reporter.send(message)

    def _ask_for_stacks(self) -> None:
        events, _ = read_events(self._events_path)
        for pid in {each.pid for each in events} - {each.pid for each in events if isinstance(each, Summary)}:
            with suppress(OSError):
                os.kill(pid, signal.SIGUSR2)


def _write(data: bytes) -> None:
    while data:
        data = data[os.write(1, data) :]


def _numbers(ranks: Iterable[str | None]) -> list[int]:
    return sorted({int(each) for each in ranks if each and each.isdigit()})


def _crashes(folder: Path) -> list[tuple[float, int, str, int | None]]:
    """Returns the time, the signal, the dump and the rank of each process that a signal has killed, the first first."""
    dumps: dict[int | None, Path] = {None: folder / "dump"}
    found = []
    for rank, path in [*dumps.items(), *stack_files(folder).items()]:
        text = path.read_text(errors="replace")
        if number := next((each for words, each in _FATAL.items() if f"Fatal Python error: {words}" in text), None):
            found.append((path.stat().st_mtime, int(number), text, rank))
    return sorted(found, key=lambda each: each[0])


def script_words(argv: list[str]) -> list[str] | None:
    """Returns the words after the interpreter, if that is this very one and is only given a script or a module."""
    found = shutil.which(argv[0]) or ""
    is_ours = os.path.dirname(found) == os.path.dirname(sys.executable) and os.path.samefile(found, sys.executable)
    words = argv[1:]
    while words and words[0] in _HARMLESS_OPTIONS:
        words = words[1:]
    return words if is_ours and words and (words[0].endswith(".py") or (words[0] == "-m" and words[1:])) else None


def be_python(argv: list[str], environment: dict[str, str]) -> NoReturn:
    """Runs the command in this process, and ends the process as Python would."""
    code: object = 1
    try:
        sys.stdout, sys.stderr = (
            io.TextIOWrapper(io.FileIO(each, "w", False), errors="backslashreplace", write_through=True)
            for each in (1, 2)
        )
        # In a stand-in for the file system, a folder of the user's on PYTHONPATH is another.
        before, after = (each.get("PYTHONPATH", "").split(os.pathsep) for each in (os.environ, environment))
        moved = dict(zip(map(os.path.abspath, before), after[1:], strict=False))
        sys.path[:] = [moved.get(entry) or entry for entry in sys.path]
        os.environ.clear()
        os.environ.update(environment)
        tempfile.tempdir = None
        signal.signal(signal.SIGINT, signal.default_int_handler)
        sys.dont_write_bytecode = True
        atexit._clear()
        _run(script_words(argv) or [])
        code = 0
    except SystemExit as end:
        code = end.code
    except BaseException as error:
        sys.audit("sys.excepthook", sys.excepthook, type(error), error, error.__traceback__)
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        if not isinstance(code, int | None):
            print(code, file=sys.stderr)
        threading._shutdown()  # type: ignore[attr-defined]
        atexit._run_exitfuncs()
        os._exit(code if isinstance(code, int) else code is not None)


def _run(words: list[str]) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    is_module = words[0] == "-m"
    sys.argv = [words[0], *words[1 + is_module :]]
    sys.path.insert(0, os.getcwd() if is_module else os.path.dirname(os.path.realpath(words[0])))
    process.start()
    if is_module:
        runpy._run_module_as_main(words[1])  # type: ignore[attr-defined]
        return
    main.__file__ = os.path.abspath(words[0])
    with open(main.__file__, "rb") as file:
        code = compile(file.read(), main.__file__, "exec", dont_inherit=True)
    exec(code, vars(main))


def judge(run: CommandRun, tapes: set[str]) -> Verdict:
    """Judges a run by what its probes made of its tensors, and by how it ended. Each of `tapes` must be followed."""
    ended, probed = _by_its_end(run), [each for each in run.events if isinstance(each, Probed)]
    verdicts = [each.verdict for each in sorted(probed, key=lambda each: each.rank or "")]
    # A rank that is ended at a wrong step takes the others with it.
    if wrong := next((each for each in verdicts if each.status.failed), None):
        return replace(wrong, ranks=_numbers(each.rank for each in probed if each.verdict.status.failed))
    invalid = [each for each in probed if each.verdict.status == Status.INVALID]
    if invalid and (ended.status == Status.PASS or any(each.was_ended for each in invalid)):
        return invalid[0].verdict
    ended.kernels = [row for each in verdicts for row in each.kernels]
    if ended.status != Status.PASS or not (verdicts or tapes):
        return ended
    is_relaid = any(each.is_in_another_layout for each in probed)
    if not is_relaid and (lacking := sorted(tapes - {each.process for each in probed})):
        return Verdict(Status.INVALID, f"the reference ran a process ({lacking[0]}) that this trial did not run", UNMET)
    counts = [each.compared for each in verdicts if each.compared is not None]
    judged = [each.judged for each in verdicts]
    return replace(
        ended,
        detail=verdicts[0].detail,
        compared=max(counts, default=None),
        margin=max((each.margin for each in verdicts if each.margin is not None), default=None),
        steps=max((each.steps for each in verdicts), key=lambda each: each.get("calls", 0)),
        judged=max(judged, key=lambda each: (each.get("backwards", 0), each.get("calls", 0))),
        effect=next((each.effect for each in verdicts if each.effect), None),
        batch=verdicts[0].batch,
        processes=len(counts),
        not_finite=next((each.not_finite for each in verdicts if each.not_finite), ""),
    )


def _by_its_end(run: CommandRun) -> Verdict:
    if run.reset_status:
        return Verdict(Status.INVALID, f"--reset exited with status {run.reset_status}", "invalid: reset")
    if run.status == _CANNOT_BE_JUDGED:
        return Verdict(Status.INVALID, "the command exited with status 125", "invalid: exit 125")
    if run.matched_line is not None:
        verdict = _failure(run) if run.status else Verdict(Status.WRONG_RESULT)
        # The pattern says what the failure is, however else the runs differ.
        return replace(verdict, detail=run.matched_line[:500], signature="matches --fail-regex", family="")
    if run.status:
        verdict = _failure(run)
        if run.fail_regex:
            verdict.status = Status.INVALID
            verdict.detail = f"it failed, but not as --fail-regex says: {verdict.detail}"
        return verdict
    if not run.metric:
        return Verdict(Status.PASS)
    if len(run.values) > MAX_VALUES:
        return Verdict(Status.INVALID, f"--metric matched more than {MAX_VALUES:,} numbers", "invalid: too large")
    if not run.values:
        return Verdict(Status.INVALID, "--metric matched nothing in the output", "invalid: no metric")
    try:
        return Verdict(Status.PASS, values=list(map(as_value, run.values)))
    except ValueError as error:
        return Verdict(Status.INVALID, f"--metric must capture a number: {error}", "invalid: no metric")


def _is_echo(error: Uncaught) -> bool:
    return bool(re.search(quirks.ECHOES, error.chain[-1]["name"] + error.chain[-1]["message"][:500]))


def _failure(run: CommandRun) -> Verdict:
    """Returns the verdict on the first thing that went wrong, in whichever process."""
    errors = [event for event in run.events if isinstance(event, Uncaught) and not _is_echo(event)]
    first = min(errors, key=lambda event: event.time, default=None)
    if (crashes := _crashes(run.folder)) and (first is None or crashes[0][0] < first.time):
        _, fatal, text, _ = crashes[0]
        ranks = sorted(rank for _, each, _, rank in crashes if each == fatal and rank is not None)
        return replace(failures.died(-fatal, frames_from_dump(text), killed_for_memory=False), ranks=ranks)
    if first:
        verdict = verdict_of(first.chain)
        if first.tracker:
            return without_tracker(first.tracker, verdict)
        verdict.detail += f" (rank {first.rank})" if first.rank is not None else ""
        verdict.ranks = _numbers(each.rank for each in errors if verdict_of(each.chain).family == verdict.family)
        if first.test:
            verdict.detail = f"{first.test}: {verdict.detail}"
            verdict.signature += f" in {first.test}"
            verdict.family += f" in {first.test}"
        return verdict
    with suppress(ValueError):
        number = signal.Signals(-run.status if run.status < 0 else run.status - _SHELL_SIGNAL_BASE)
        if run.status < 0 or number in (signal.SIGKILL, *_FATAL.values()):
            return failures.died(-number, [], killed_for_memory=False)
    family = f"exception: exit status {run.status}"
    said = f": {run.error_line[:300]}" if run.error_line and not any(event.rank for event in run.events) else ""
    return Verdict(Status.EXCEPTION, f"the command exited with status {run.status}{said}", family + scrub(said), family)
