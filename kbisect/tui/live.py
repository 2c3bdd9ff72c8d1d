"""The hunt that is on screen. A thread runs it and posts messages, from which the screen keeps a state of its own."""

import threading
from collections.abc import Callable
from contextlib import closing, suppress
from itertools import islice
from statistics import median
from typing import NamedTuple

from textual.message import Message

from kbisect import hunts
from kbisect.engine.conclusion import conclude
from kbisect.engine.events import Activity, Event, Finished, Halted, Planned, Started
from kbisect.engine.loop import Controls, Engine
from kbisect.engine.planner import SessionPlanner
from kbisect.engine.view import JournalView
from kbisect.errors import UsageError
from kbisect.followups import SECONDS_BETWEEN_LOOKS, SaveWatcher
from kbisect.model.result import Finding, Outcome, Result
from kbisect.process.messages import Output, Preparing
from kbisect.search.model import Plan
from kbisect.session.logs import read_log
from kbisect.session.session import Session

_LIVE_BYTES = 128 << 10
_SECONDS_BETWEEN_REFRESHES = 0.25
_RECENT_TRIALS = 20


class Recorded(NamedTuple):
    """News that the session has changed, with a snapshot of it."""

    session: Session


class Followed(NamedTuple):
    """News that another process is running the session, or has ceased to."""

    is_running: bool


class Crashed(NamedTuple):
    fault: BaseException


News = Event | Recorded | Followed | Crashed


class HuntThread(threading.Thread):
    """The thread that owns the session and its engine. Without the right to write, it follows another process's run."""

    def __init__(self, planner: SessionPlanner, post: Callable[[News], object]) -> None:
        super().__init__(daemon=True)
        self._planner, self._session, self._post = planner, planner.session, post
        self._engine = Engine(planner, self._tell) if planner.session.is_writable else None
        self.controls = Controls(self._engine) if self._engine else None
        self.closing = threading.Event()
        self._result: Result | None = None

    def run(self) -> None:
        try:
            if self._engine:
                with closing(self._engine):
                    self._engine.serve()
            else:
                self._follow()
        except BaseException as error:
            self._post(Crashed(error))

    def stop(self) -> Result | None:
        """Waits for the thread to end, lets the session go, and returns the last result."""
        self.closing.set()
        if self._engine:
            self._engine.stop()
        if self.is_alive():
            self.join()
        hunts.release(self._session)
        return self._result

    def _tell(self, event: Event) -> None:
        if isinstance(event, Planned | Finished | Halted):
            self._post(Recorded(self._session.snapshot()))
        self._result = event.result if isinstance(event, Planned) else self._result
        self._post(event)

    def _follow(self) -> None:
        has_changed, was_running = True, True
        while not self.closing.is_set():
            if (is_running := self._session.is_running_elsewhere) or was_running:
                self._post(Followed(was_running := is_running))
            with suppress(UsageError):  # renamed or deleted under us: keep showing what was there
                has_changed |= self._session.refresh()
            if has_changed:
                self._tell(Planned(plan := self._planner.plan(), conclude(self._planner, plan)[0]))
                has_changed = False
            self.closing.wait(_SECONDS_BETWEEN_REFRESHES)


class LiveHunt:
    """What the screens know of the hunt. Only the app's own thread reads or writes it."""

    class Heard(Message):
        def __init__(self, live: "LiveHunt", news: News) -> None:
            super().__init__()
            self.live, self.news = live, news

    def __init__(self, session: Session, post: Callable[[Message], object]) -> None:
        planner = hunts.planner_of(session)
        self.session, self.workload = session.snapshot(), planner.workload
        self.plan: Plan | None = None
        self.result = session.history.result
        self.is_searching, self.awaiting, self.running = Activity()
        self.is_running_elsewhere = session.is_running_elsewhere
        self.watcher: SaveWatcher | None = None
        self.preparing = self.halted = ""
        self._output: dict[int | None, bytearray] = {}
        self._thread = HuntThread(planner, lambda news: post(self.Heard(self, news)))
        self.controls = self._thread.controls

    def begin(self) -> None:
        if not self._thread.closing.is_set():
            self._thread.start()

    def close(self) -> None:
        self.result = self._thread.stop() or self.result

    def hear(self, news: News) -> bool:
        """Takes a message in. Returns whether more has changed than the output or a clock."""
        before = self.is_searching, self.awaiting, self.is_running_elsewhere, [each[:4] for each in self.running]
        match news:
            case Output(trial, data):
                tail = self._output.setdefault(trial, bytearray())
                tail += data[-_LIVE_BYTES:]
                del tail[:-_LIVE_BYTES]
            case Activity():
                self.is_searching, self.awaiting, self.running = news
            case Followed(is_running):
                self.is_running_elsewhere = is_running
            case Recorded(session):
                self.session = session
                if self.watcher:
                    self.watcher.session = session
            case Preparing(text):
                self.preparing, self.halted = text, "" if text else self.halted
            case Planned(plan, result):
                self.plan, self.result = plan, result
            case Started(number):
                self._output[number], self.halted = bytearray(), ""
            case Finished(trial):
                self._output.pop(trial.number, None)
            case Halted(message):
                self.halted = message
        after = self.is_searching, self.awaiting, self.is_running_elsewhere, [each[:4] for each in self.running]
        return before != after or not isinstance(news, Output | Activity | Followed)

    @property
    def findings(self) -> list[Finding]:
        return self.result.failures + self.result.earlier_findings if self.result else []

    @property
    def view(self) -> JournalView:
        return JournalView(self.session, self.workload, self.workload.traits_type)

    @property
    def usual_seconds(self) -> float | None:
        recent = list(islice(reversed(self.session.history.trials.values()), _RECENT_TRIALS))
        return median(trial.seconds for trial in recent) if recent else None

    def watch(self) -> None:
        """Rechecks on each save, until `watcher` is taken away."""
        watcher = self.watcher = SaveWatcher(self.session)

        def look() -> None:
            while not self._thread.closing.wait(SECONDS_BETWEEN_LOOKS) and self.watcher is watcher:
                if self.controls and watcher.has_saved():
                    self.controls.recheck()

        threading.Thread(target=look, daemon=True).start()

    def output(self, trial: int | None) -> bytes:
        if trial in self._output:
            return bytes(self._output[trial])
        if trial is None and self.is_running_elsewhere:
            trial = max(self.session.history.trials, default=0) + 1
        return read_log(self.session.log_path("loading" if trial is None else trial))

    def standings(self, present: int) -> dict[str, int]:
        """Returns the changes that stand each way in the hunt: suspect, cleared, culprit and so on."""
        session, plan, result = self.session, self.plan, self.result
        if plan is None or result is None:
            return {}
        found = {"culprit": 0, "cure": 0}
        for discovery in plan.discoveries:
            if (kind := "culprit" if discovery.kind == "range" else discovery.kind) in found:
                found[kind] |= discovery.changes | sum(discovery.wide.values())
        doubtful = any(discovery.kind == "cumulative" for discovery in plan.discoveries)
        unsettled = doubtful or result.outcome in (Outcome.INCONCLUSIVE, Outcome.BASELINE_FAILS)
        # Among commits or values, what follows a bad one is bad too, and so is not cleared.
        is_ordered = any(trial.at for trial in islice(session.history.trials.values(), 1))
        return found | {
            "pinned": session.mask(result.pinned),
            "excluded": session.mask(result.excluded),
            "suspect": plan.suspects,
            "never ran": plan.never_ran,
            "cleared": 0 if unsettled or is_ordered else present,
        }
