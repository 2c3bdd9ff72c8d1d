"""One slot of a cluster, inside its Ray actor: a local runner on a mirror of the user's files."""

import os
import queue
import threading
import traceback
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, TypeVar

from kbisect import wire
from kbisect.errors import KbisectError
from kbisect.process.cluster.messages import Broken, Clock, Discard, Ended, Printed, Setup, Start, Update
from kbisect.process.jobs import JobState
from kbisect.process.local import LocalRunner
from kbisect.process.messages import Message, Output
from kbisect.process.runner import Task

T = TypeVar("T")

_TICK = 0.02
_MOST_PENDING_OUTPUT = 4 << 20


class _ClosingError(Exception):
    pass


class Slot:
    def __init__(self, home: str, packed_setup: bytes) -> None:
        setup = wire.unpack(packed_setup, Setup)
        self._mirror, self._roots = f"{home}/files", setup.roots
        self._commands: queue.SimpleQueue[Start | Discard] = queue.SimpleQueue()
        self._events: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._task: Task[Any] | None = None
        self._is_cancelled = self._is_closing = False
        self._pending_output = 0
        os.environ.pop("OMP_NUM_THREADS", None)  # Ray's own setting, which would change how sums are rounded
        os.environ.update(setup.environment)
        shipped = [self._path(entry) for entry in setup.search_path if self._path(entry) != entry]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*shipped, os.environ.get("PYTHONPATH")]))
        cwd = self._mirror + (setup.spec.source.value.cwd or "/empty")
        self._runner = LocalRunner(self._inward(setup.spec), self._tell, self._obey, home=Path(home), cwd=cwd)
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def exchange(self, commands: bytes, seconds: float) -> bytes:
        """Takes commands, and returns the events since the last exchange. If there are none, it waits for `seconds`."""
        for command in wire.unpack(commands, list[Start | Update | Discard]):
            if not isinstance(command, Update):
                self._commands.put(command)
                continue
            self._is_cancelled = command.cancelled
            if self._task:
                self._task.limit = command.limit
        events = []
        with suppress(queue.Empty):
            events.append(self._events.get(timeout=seconds))
            while True:
                events.append(self._events.get_nowait())
        self._pending_output = 0
        if task := self._task:
            events.insert(0, Clock(task.phase, task.seconds))
        return wire.pack(wire.map_strings(wire.to_builtins(events), lambda text: text.replace(self._mirror, "")))

    def close(self) -> None:
        self._is_closing = True
        self._thread.join()

    def _work(self) -> None:
        try:
            while True:
                self._obey()
                try:
                    self._do(self._commands.get(timeout=_TICK))
                except queue.Empty:
                    self._runner.pump(0)
        except _ClosingError:
            pass
        except Exception as error:
            self._tell(Broken(str(error) if isinstance(error, KbisectError) else traceback.format_exc()))
        finally:
            self._runner.close()

    def _do(self, command: Start | Discard) -> None:
        if isinstance(command, Discard):
            self._runner.discard(command.name)
            return
        mirrored = self._inward(command)
        self._runner.spec, self._runner.warms_up = mirrored.spec, command.warms_up
        for job, limit in mirrored.first:
            before = self._runner.run(Task(job.value, limit))
            if before.verdict or before.lost:
                raise KbisectError(f"the reference failed there: {before.verdict and before.verdict.detail}")
        own = replace(mirrored.job.value, on=command.job.value.on)  # an id may look like a path
        task = self._task = Task(own, command.limit, lambda data: self._tell(Printed(data)), clean=command.clean)
        self._runner.run(task)
        self._task = None
        state: JobState[Any] = JobState(**{each.name: getattr(task, each.name) for each in fields(JobState)})
        self._tell(Ended(state, self._runner.warms_up))

    def _obey(self) -> None:
        if self._is_closing:
            raise _ClosingError
        if self._is_cancelled and self._task and not self._task.cancelled:
            self._runner.cancel(self._task)

    def _tell(self, event: Message) -> None:
        if isinstance(event, Output | Printed):
            before, self._pending_output = self._pending_output, self._pending_output + len(event.data)
            if before > _MOST_PENDING_OUTPUT:
                return
            event.data = event.data.replace(os.fsencode(self._mirror), b"")
            if self._pending_output > _MOST_PENDING_OUTPUT:
                event.data = b"\n[kbisect: output cut here, as it came faster than it could be sent]\n"
        self._events.put(event)

    def _inward(self, message: T) -> T:
        return wire.convert(wire.map_strings(wire.to_builtins(message), self._path), type(message))

    def _path(self, text: str) -> str:
        return self._mirror + text if any(f"{text}/".startswith(f"{root}/") for root in self._roots) else text
