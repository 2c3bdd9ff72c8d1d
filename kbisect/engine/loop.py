"""The engine, which decides, runs and records until the search ends, and the controls that steer it.

It runs in one thread. Other threads steer it through `post`.
"""

import functools
import queue
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec

from kbisect.engine.conclusion import conclude
from kbisect.engine.events import Activity, Event, Halted, Planned
from kbisect.engine.planner import SessionPlanner
from kbisect.engine.scheduler import Scheduler
from kbisect.engine.view import JobNeeded
from kbisect.engine.workers import Workers
from kbisect.errors import KbisectError, UsageError, name_some
from kbisect.model.result import Result
from kbisect.model.trial import Trial
from kbisect.process.messages import Note
from kbisect.search.model import Plan, Request
from kbisect.search.planner import answers, look_ahead

_TICK = 0.05
_QUICK, _PAUSE_OVER_CONCLUDING = 0.01, 20  # after a slow conclusion, the next waits this many times as long
_SECONDS_BETWEEN_LOOKS_AT_SOURCES = 0.5
_MOST_RELOADS_IN_A_ROW = 5
P = ParamSpec("P")


class _StopError(Exception):
    pass


class _InterruptError(Exception):
    """Ends a wait, for a command that replaces the workers."""


class Engine:
    def __init__(self, planner: SessionPlanner, emit: Callable[[Event], None]) -> None:
        self.planner, self.session, self.view, self.emit = planner, planner.session, planner.view, emit
        self.workers = Workers(planner, emit, self._while_waiting)
        self.scheduler = Scheduler(planner, self.workers, emit)
        self.plan = Plan()
        self.awaiting: Trial | None = None  # needs a verdict from a person
        self.searching = False
        self.steps = 0  # trials of the search to run although it is paused
        self.until: Callable[[Result], bool] | None = None  # pause at such a result, whatever else is left to do
        self.requested: deque[Request] = deque()  # the user's own trials, which go first
        self._commands: queue.SimpleQueue[tuple[Callable[[], None], bool]] = queue.SimpleQueue()
        self._between_jobs: deque[Callable[[], None]] = deque()
        self._may_interrupt = True
        self._stopping = self._reviewed = self._must_plan = self._ends_on_time = False
        self._wanted: list[Request] = []
        self._need: JobNeeded | None = None  # of a workload or an analysis
        self._next_look = self._next_conclusion = 0.0
        self._reloads = 0
        self._began, self._activity = time.monotonic(), Activity()

    @property
    def is_out_of_budget(self) -> bool:
        options = self.session.state.options
        return self._is_out_of_time or (options.max_trials is not None and self.scheduler.started >= options.max_trials)

    @property
    def _is_out_of_time(self) -> bool:
        limit = self.session.state.options.time_limit
        return limit is not None and time.monotonic() - self._began > limit

    def post(self, command: Callable[[], None], alters_plan: bool = True) -> None:
        self._commands.put((command, alters_plan))

    def between_jobs(self, command: Callable[[], None]) -> None:
        """Queues a command that reloads. A posted one may run within a wait, where the workers cannot be replaced."""
        self._between_jobs.append(command)

    def recheck(self) -> None:
        """Has the loop run each finding against today's sources, and then pause."""
        self._unload()  # a source that no fingerprint holds may have changed too
        last = max(self.session.history.trials, default=0)
        self.session.record("recheck", after=last, findings=self.workers.findings())
        self.searching, self._reviewed, self._must_plan = True, False, True
        self._reloads, self.until = 0, lambda result: not result.recheck or result.recheck["complete"]

    def stop(self) -> None:
        self._stopping = True

    def run(self) -> Result:
        """Searches until the end, the trial budget, a verdict that only a person can give, or `stop`."""
        self.searching = self._ends_on_time = True
        with suppress(_StopError):
            while self._turn():
                pass
        self.searching = False
        self._replan()
        return self._result

    def serve(self) -> None:
        """Obeys commands until `stop`. Bad input pauses the hunt instead of ending it."""
        self._must_plan = True
        self._mention_edits()
        with suppress(_StopError):
            while True:
                try:
                    if not self._turn():
                        self._idle()
                except KbisectError as error:
                    self.searching, self.steps = False, 0
                    self.requested.clear()
                    self._unload()
                    self.emit(Halted(str(error)))
                    self._wait_for_command()

    def close(self) -> None:
        self._unload()
        if self.session.is_writable and self.session.history.result is None and self.session.history.trials:
            self.searching = False
            with suppress(UsageError):
                self._replan()
                self.session.record("result", result=self._result.to_json())

    def _turn(self) -> bool:
        """Obeys the waiting commands and does one round of work. Returns False when there is nothing to do."""
        self._take_commands()
        while self._between_jobs:
            self._may_interrupt = False
            try:
                self._obey(self._between_jobs.popleft())
            finally:
                self._may_interrupt = True
        try:
            return self._work()
        except _InterruptError:
            self._unload()
            return True

    def _work(self) -> bool:
        if not self.session.state.traits:
            self.reload()
        active = self.searching or self.steps or self.requested
        if active or self.scheduler.running:
            self._look_at_sources()
        if self._must_plan:
            self._replan()
        if active and (self.searching or self.steps or self.requested):
            self._launch()
        if not self.scheduler.running:
            return self._must_plan
        assert self.workers.runner is not None
        if not any(running.task.ended for running in self.scheduler.running):
            self.workers.runner.pump(_TICK)
        if self.scheduler.collect():
            self._must_plan, self._next_look = True, 0.0
        return True

    def _mention_edits(self) -> None:
        """Says which sources have changed since the session last ran. It records nothing: the user is only looking."""
        with suppress(UsageError):
            fingerprint = self.session.state.fingerprint
            if fingerprint and (edited := self.workers.fingerprinter.differences(fingerprint)):
                self.emit(Note(f"Changed since this session last ran: {name_some(edited)}."))

    def _idle(self) -> None:
        if not self.awaiting:
            self.searching, self.steps = False, 0
        self._reviewed = False  # the user may edit before the next run
        if self.workers.runner:
            self.workers.runner.pump(0)
        self._wait_for_command(_TICK)

    def _wait_for_command(self, seconds: float | None = None) -> None:
        self._tell_activity()
        give_up = time.monotonic() + (seconds or float("inf"))
        while not self._stopping and time.monotonic() < give_up:
            with suppress(queue.Empty):
                self._obey(*self._commands.get(timeout=_TICK))
                return

    def _take_commands(self) -> None:
        while not self._commands.empty():
            self._obey(*self._commands.get())
        self._tell_activity()
        if self._stopping or (self._ends_on_time and self._is_out_of_time):
            raise _StopError

    def _while_waiting(self) -> None:
        self._take_commands()
        if self._between_jobs and self._may_interrupt:
            raise _InterruptError

    def _obey(self, command: Callable[[], None], alters_plan: bool = True) -> None:
        try:
            command()
        except UsageError as error:
            self.emit(Note(str(error)))
        self._must_plan |= alters_plan

    def _look_at_sources(self) -> None:
        if self._reviewed and time.monotonic() < self._next_look:
            return
        self._next_look = time.monotonic() + _SECONDS_BETWEEN_LOOKS_AT_SOURCES
        fingerprinter, revision = self.workers.fingerprinter, self.session.history.revision
        loaded = fingerprinter.loaded if self.workers.runner else self.session.state.fingerprint
        edited = fingerprinter.differences(loaded) if loaded else []
        if edited or not self._reviewed:
            self.workers.review_results()
            self._must_plan |= not self._reviewed or revision != self.session.history.revision
            self._reviewed = True
        if not edited:
            if self.scheduler.started and not self.scheduler.running:
                self._reloads = 0
            return
        self._reloads += 1
        if self._reloads > _MOST_RELOADS_IN_A_ROW:
            self._reloads = 0
            raise UsageError(f"{edited[0]} changes on every run, so no result stays valid. Does the hunt write to it?")
        self.reload()

    def reload(self) -> None:
        self._unload()
        self.workers.load()
        self.scheduler.record_discovery()
        self._must_plan, self._reviewed = True, False  # review old results now that the workers are known

    def reload_options(self) -> None:
        """Reloads after a change to an option on which results depend."""
        self._unload()
        vars(self.workers).pop("fingerprinter", None)
        self.reload()

    def _unload(self) -> None:
        self.scheduler.abandon()
        self.workers.unload()

    def _replan(self) -> None:
        self._must_plan = False
        while True:
            self.plan = self.planner.plan()
            request, spare = self.plan.request, self.view.spare()
            ready = next((seen for seen in spare if request and answers(seen, request) and not request.in_turn), None)
            if ready is None:
                break
            self.session.record("adopt", trial=ready.trial)
        self.awaiting = self.view.awaiting_verdict()
        jobs = self.scheduler.jobs
        self._conclude(at_once=request is None or not self.searching or bool(self._need or self.until))
        if self.until and self.until(self._result):
            self.searching, self.until = False, None
        if self._need and not self.awaiting:
            self._wanted = [self._need.request]
            self.plan = replace(self.plan, request=self._need.request, activity=self._need.activity)
        elif self.session.history.baseline.needs_more_runs:
            self._wanted = [Request(0, "baseline")]
        elif request is None or self.awaiting:
            self._wanted = []
        elif (
            jobs == 1
            or self.scheduler.must_run_alone(request)
            or not (self.view.observations or self.plan.in_any_order)
        ):
            self._wanted = [request]
        elif self.plan.in_any_order:
            self._wanted = self.plan.in_any_order[:jobs]
        else:
            ahead = look_ahead(self.planner.search, self.view.observations, spare, jobs)
            self._wanted = [each for each in ahead if not self.scheduler.must_run_alone(each)]
        self.emit(Planned(self.plan, self._result))
        self._tell_activity()

    def _tell_activity(self) -> None:
        clocks = tuple(each.clock for each in self.scheduler.running if each.number)
        if (activity := Activity(self.searching, self.awaiting, clocks)) != self._activity:
            self._activity = activity
            self.emit(activity)

    def _conclude(self, at_once: bool) -> None:
        """Updates the result and what it needs. Where that is slow, it does so less often, unless `at_once`."""
        if at_once or time.monotonic() >= self._next_conclusion:
            began = time.monotonic()
            self._result, need = conclude(self.planner, self.plan)
            runner, needed = self.workers.runner, need and need.job and need.job.needs
            self._need = need.first if need and needed and not (runner and runner.has(needed)) else need
            taken = time.monotonic() - began
            self._next_conclusion = began + _PAUSE_OVER_CONCLUDING * taken if taken > _QUICK else 0.0

    def _launch(self) -> None:
        waiting = list(self._wanted if self.searching else self._wanted[: min(self.steps, 1)])
        for running in self.scheduler.running:
            match = next((each for each in waiting if running.answers(each)), None)
            if match and not running.task.cancelled:
                running.speculative &= match is not self._wanted[0]
                waiting.remove(match)
            elif running.speculative and self.searching:
                self.scheduler.cancel(running)
        is_full = len(self.scheduler.running) >= self.scheduler.jobs
        if is_full or self.is_out_of_budget or not (self.requested or waiting):
            return
        if self.workers.runner is None:
            self.reload()  # the hunt may list other changes than it did, so plan again
            return
        request = self.requested[0] if self.requested else waiting[0]
        beside = [request, *(running.request for running in self.scheduler.running)]
        if self.scheduler.running and any(map(self.scheduler.must_run_alone, beside)):
            return
        if self.requested:
            self.scheduler.launch(self.requested.popleft())
        else:
            self.steps = max(0, self.steps - 1)
            job = self._need.job if self._need and request is self._need.request else None
            self.scheduler.launch(request, job, request is not self._wanted[0] and not self.plan.in_any_order)


def _posted(method: Callable[Concatenate["Controls", P], None]) -> Callable[Concatenate["Controls", P], None]:
    @functools.wraps(method)
    def post(controls: "Controls", /, *args: P.args, **kwargs: P.kwargs) -> None:
        controls.engine.post(lambda: method(controls, *args, **kwargs))

    return post


class Controls:
    def __init__(self, engine: Engine) -> None:
        self.engine, self.session = engine, engine.session

    @_posted
    def search(self) -> None:
        self._lift_budget()
        self.engine.searching, self.engine.until = True, None

    @_posted
    def analyse(self, until: Callable[[Result], bool] | None = None, /, **options: Any) -> None:
        """Turns on an analysis by its options, and runs what it needs."""
        self.engine.planner.ask(options)
        self.engine.until = None if self.engine.searching else until
        self._lift_budget()
        self.engine.searching = True

    @_posted
    def pause(self) -> None:
        self.engine.searching, self.engine.steps = False, 0

    @_posted
    def step(self) -> None:
        self._lift_budget()
        self.engine.searching, self.engine.steps = False, 1

    @_posted
    def kill(self) -> None:
        """Kills the running trials and pauses, or the search would start them again."""
        self.engine.searching, self.engine.steps = False, 0
        for trial in self.engine.scheduler.running:
            self.engine.scheduler.cancel(trial, by_hand=True)

    @_posted
    def set_timeout(self, seconds: float) -> None:
        self.session.set_options(replace(self.session.state.options, timeout=seconds))
        for trial in self.engine.scheduler.running:
            trial.task.limit = self.engine.scheduler.limit(trial.task.job, trial.on)

    @_posted
    def trust(self, kernel: str) -> None:
        options = self.session.state.options
        self.session.set_options(replace(options, trust=[*options.trust, kernel]))

    @_posted
    def add_reference(self, words: str) -> None:
        options = replace(self.session.state.options, reference=[*self.session.state.options.reference, words])
        self.engine.planner.workload.check_references(options)
        self.session.set_options(options)
        self.engine.between_jobs(self.engine.reload_options)
        self._lift_budget()
        self.engine.searching = True

    @_posted
    def allow_writes(self, path: str) -> None:
        options = self.session.state.options
        self.session.set_options(replace(options, allow_writes=[*options.allow_writes, path]))
        self.engine.emit(Note(f"From now on, writes to {self.session.state.options.allow_writes[-1]} are real."))
        self.engine.between_jobs(self.engine.reload)

    @_posted
    def try_set(self, on: int) -> None:
        self._lift_budget()
        self.engine.requested.append(Request(on & self.session.present, "by hand"))

    @_posted
    def recheck(self) -> None:
        self._lift_budget()
        self.engine.between_jobs(self.engine.recheck)

    @_posted
    def narrow_from(self, on: int) -> None:
        self._lift_budget()
        self.session.record("focus", changes=self.session.ids(on))
        self.engine.searching = True

    @_posted
    def mark(self, trial: int, verdict: str) -> None:
        self.session.mark(trial, verdict)

    @_posted
    def pin(self, changes: int, state: str) -> None:
        """Pins these changes. `state` is on, off or free."""
        self.session.record("pin", changes=self.session.ids(changes), state=state)

    @_posted
    def undo(self) -> None:
        if not self.session.history.decisions:
            raise UsageError("There is nothing to undo.")
        last = self.session.history.decisions[-1]
        self.session.record("undo")
        what = {"mark": f"the verdict on trial {last.get('trial')}", "pin": "the last pin", "focus": "the narrowing"}
        self.engine.emit(Note(f"Undid {what[last['type']]}."))

    def select(self, on: int) -> None:
        def save() -> None:
            self.session.state.selection = None if on == self.session.present else self.session.ids(on)
            self.session.save_state()

        self.engine.post(save, alters_plan=False)

    @_posted
    def edit_flag(self, change_id: str, text: str) -> None:
        """Adds the flag's new value as another change. The old one is excluded, so its trials keep their meaning."""
        old = next(change for change in self.session.state.changes if change.id == change_id)
        if old.target.endswith("]") or not self.engine.planner.workload.is_editable(self.engine.view, old):
            raise UsageError("This value comes from the script or from a dict. Edit it there.")
        self.engine.between_jobs(lambda: self._replace_flag(change_id, f"{old.target}={text}"))

    def _replace_flag(self, change_id: str, assignment: str) -> None:
        state = self.session.state
        before, state.options = state.options, replace(state.options, flags=[*state.options.flags, assignment])
        try:
            self.engine.reload()
        except UsageError:
            state.options = before
            raise
        new = self.engine.view.traits.meanings[assignment]
        if change_id in new:
            return
        if self.session.history.pins.keys() & set(new):
            self.session.record("pin", changes=new, state="free")
        self.session.record("pin", changes=[change_id], state="off")
        if state.selection is not None and change_id in state.selection:
            state.selection = [each for each in state.selection if each != change_id] + new
            self.session.save_state()

    def _lift_budget(self) -> None:
        if self.engine.is_out_of_budget:
            self.session.state.options = replace(self.session.state.options, max_trials=None, time_limit=None)
