"""The hunt that is on screen. A thread runs it, or follows another process's run; the screen only reads from here."""

import threading
import time
from collections import deque
from contextlib import suppress
from statistics import median

from kbisect import hunts
from kbisect.engine.conclusion import conclude
from kbisect.engine.controls import Controls
from kbisect.engine.events import Event, Finished, Halted, Note, Output, Planned, Preparing, RunningTrial, Started
from kbisect.engine.loop import Engine
from kbisect.errors import UsageError
from kbisect.model.result import Finding, Result
from kbisect.model.trial import Trial
from kbisect.rechecking import SECONDS_BETWEEN_LOOKS, SaveWatcher
from kbisect.search.model import Plan
from kbisect.session.logs import read_log
from kbisect.session.session import Session

_LIVE_BYTES = 128 << 10
_SECONDS_BETWEEN_LOOKS = 0.25
_RECENT_TRIALS = 20


class LiveHunt:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.plan: Plan | None = None
        self.result = session.history.result
        self.findings: list[Finding] = _in_view(self.result) if self.result else []
        self.watcher: SaveWatcher | None = None
        self.preparing = ""
        self.halted = ""
        self.fault: BaseException | None = None
        self.messages: deque[Note] = deque()
        self.version = 0  # grows with everything but output
        self.output_version = 0
        self.is_running_elsewhere = session.is_running_elsewhere
        self._output: dict[int | None, bytearray] = {}
        self._closing = threading.Event()
        self.planner = hunts.planner_of(session)
        self.engine = Engine(self.planner, self._hear) if session.is_writable else None
        self.controls = Controls(self.engine) if self.engine else None
        self._thread = threading.Thread(target=self._work, daemon=True)

    def begin(self) -> None:
        if not self._closing.is_set():
            self._thread.start()

    def close(self) -> None:
        self._closing.set()
        if self.engine:
            self.engine.stop()
        if self._thread.is_alive():
            self._thread.join()
        hunts.release(self.session)

    @property
    def running(self) -> list[RunningTrial]:
        return [each for each in list(self.engine.scheduler.running) if each.number] if self.engine else []

    @property
    def is_searching(self) -> bool:
        return bool(self.engine and self.engine.searching)

    @property
    def awaiting(self) -> Trial | None:
        return self.engine.awaiting if self.engine else None

    @property
    def usual_seconds(self) -> float | None:
        recent = list(self.session.history.trials.values())[-_RECENT_TRIALS:]
        return median(trial.seconds for trial in recent) if recent else None

    def watch(self) -> None:
        """Recheck on each save, until `watcher` is taken away."""
        watcher = self.watcher = SaveWatcher(self.session)

        def look() -> None:
            while not self._closing.wait(SECONDS_BETWEEN_LOOKS) and self.watcher is watcher:
                if self.controls and watcher.has_saved():
                    self.controls.recheck()

        threading.Thread(target=look, daemon=True).start()

    def output(self, trial: int | None) -> bytes:
        if trial in self._output:
            return bytes(self._output[trial])
        if trial is None and self.is_running_elsewhere:
            trial = max(self.session.history.trials, default=0) + 1
        return read_log(self.session.log_path("loading" if trial is None else trial))

    def _work(self) -> None:
        try:
            if self.engine:
                try:
                    self.engine.serve()
                finally:
                    self.engine.close()
            else:
                self._follow()
        except BaseException as error:
            self.fault = error

    def _follow(self) -> None:
        changed = True
        while not self._closing.is_set():
            if changed:
                plan = self.planner.plan()
                self._hear(Planned(plan, conclude(self.planner, plan)[0]))
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            was_running, self.is_running_elsewhere = self.is_running_elsewhere, self.session.is_running_elsewhere
            self.output_version += self.is_running_elsewhere
            changed = was_running != self.is_running_elsewhere
            with suppress(UsageError):  # renamed or deleted under us: keep showing what was there
                changed |= self.session.refresh()

    def _hear(self, event: Event) -> None:
        match event:
            case Output(trial, data):
                tail = self._output.setdefault(trial, bytearray())
                tail += data[-_LIVE_BYTES:]
                del tail[:-_LIVE_BYTES]
                self.output_version += 1
                return
            case Preparing(text):
                self.preparing = text
                self.halted = "" if text else self.halted
            case Planned(plan, result):
                self.plan, self.result = plan, result
                self.findings = _in_view(result)
            case Started(started):
                self._output[started.number], self.halted = bytearray(), ""
            case Finished(trial):
                self._output.pop(trial.number, None)
            case Note():
                self.messages.append(event)
            case Halted(message):
                self.halted = message
        self.version += 1


def _in_view(result: Result) -> list[Finding]:
    return result.failures + result.earlier_findings
