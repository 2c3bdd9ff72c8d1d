"""One slot of a cluster, inside its Ray actor: a local runner on a mirror of the user's files.

Messages in both directions speak of the user's own paths. They are translated here.
"""

import os
import queue
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from kbisect.errors import KbisectError
from kbisect.model.plain import each_text, to_plain
from kbisect.process.local import LocalRunner
from kbisect.process.runner import Hooks
from kbisect.process.task import Limit, Task
from kbisect.wire import Message

_TICK = 0.02
_MOST_PENDING_OUTPUT = 4 << 20


class _ClosingError(Exception):
    pass


class Slot:
    def __init__(self, home: str, setup: Message) -> None:
        self._mirror, self._roots, self._their_scratch = f"{home}/files", setup["roots"], setup["scratch"]
        self._commands: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._events: queue.SimpleQueue[tuple[Any, ...]] = queue.SimpleQueue()
        self._task: Task | None = None
        self._is_cancelled = self._is_closing = False
        self._pending_output = 0
        hooks = Hooks(
            note=lambda text: self._tell("note", text),
            output=lambda data: self._tell_output("output", data),
            source=lambda path, content: self._tell("source", path, content),
            packages=lambda names: self._tell("packages", names),
            waiting=self._obey,
        )
        os.environ.update(setup["environment"])
        shipped = [self._inward(entry) for entry in setup["search_path"] if self._inward(entry) != entry]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*shipped, os.environ.get("PYTHONPATH")]))
        spec = each_text(setup["spec"], self._inward)
        self._runner = LocalRunner(spec, self._mirror + (setup["cwd"] or "/empty"), hooks, Path(home))
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def exchange(self, commands: list[Message], seconds: float) -> list[tuple[Any, ...]]:
        """What has happened since the last time. It waits a moment if nothing has."""
        for command in commands:
            if "job" in command or "discard" in command:
                self._commands.put(command)
            self._is_cancelled = command.get("cancel", self._is_cancelled)
            if "limit" in command and self._task:
                self._task.limit = Limit(*command["limit"])
        events = []
        with suppress(queue.Empty):
            events.append(self._events.get(timeout=seconds))
            while True:
                events.append(self._events.get_nowait())
        self._pending_output = 0
        if task := self._task:
            events.insert(0, ("clock", task.phase, task.seconds))
        return events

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
            self._tell("broken", str(error) if isinstance(error, KbisectError) else traceback.format_exc())
        finally:
            self._runner.close()

    def _do(self, command: Message) -> None:
        if "discard" in command:
            self._runner.discard(Path(self._inward(command["discard"])))
            return
        self._runner.warms_up = command["warms_up"]
        for job, limit in command["first"]:  # the reference, which another slot has computed for itself already
            before = self._runner.run(Task(each_text(job, self._inward), Limit(*limit), lambda _: None))
            if before.verdict or before.lost:
                raise KbisectError(f"the reference failed there: {before.verdict and before.verdict.detail}")
        job = {
            key: item if key in ("on", "swaps") else each_text(item, self._inward)
            for key, item in command["job"].items()
        }
        task = Task(job, Limit(*command["limit"]), lambda data: self._tell_output("printed", data))
        task.environment, task.clean = command["environment"], command["clean"]
        self._task = task
        self._runner.run(task)
        self._task = None
        fields = ("clean", "phase", "seconds", "loading_seconds", "answer", "progress", "cancelled", "lost")
        ending = {name: getattr(task, name) for name in fields} | {"verdict": task.verdict and to_plain(task.verdict)}
        self._tell("ended", ending, self._runner.warms_up)

    def _obey(self) -> None:
        if self._is_closing:
            raise _ClosingError
        if self._is_cancelled and self._task and not self._task.cancelled:
            self._runner.cancel(self._task)

    def _tell(self, *event: Any) -> None:
        self._events.put(each_text(event, lambda text: text.replace(self._mirror, "")))

    def _tell_output(self, kind: str, data: bytes) -> None:
        before, self._pending_output = self._pending_output, self._pending_output + len(data)
        if self._pending_output <= _MOST_PENDING_OUTPUT:
            self._events.put((kind, data.replace(os.fsencode(self._mirror), b"")))
        elif before <= _MOST_PENDING_OUTPUT:
            self._events.put((kind, b"\n[kbisect: output cut here, as it came faster than it could be sent]\n"))

    def _inward(self, text: str) -> str:
        if text.startswith(self._their_scratch):
            return str(self._runner.scratch) + text.removeprefix(self._their_scratch)
        return self._mirror + text if any(f"{text}/".startswith(f"{root}/") for root in self._roots) else text
