"""What a person can ask of a running engine. Safe to call from any thread."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Concatenate, ParamSpec

from kbisect.engine.loop import Engine
from kbisect.errors import UsageError
from kbisect.model.result import Result
from kbisect.process.messages import Note
from kbisect.search.model import Request

P = ParamSpec("P")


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
        """Turn on an analysis by its options, and run what it needs."""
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
        """And pause, or the search would start the same trial again."""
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
        """`state` is on, off or free."""
        self.session.record("pin", changes=self.session.ids(changes), state=state)

    @_posted
    def undo(self) -> None:
        if not self.session.history.decisions:
            raise UsageError("There is nothing to undo.")
        last = self.session.history.decisions[-1]
        self.session.record("undo")
        what = {"mark": f"the verdict on trial {last.get('trial')}", "pin": "the last pin", "focus": "the narrowing"}
        self.engine.emit(Note(f"Undid {what[last['type']]}."))

    @_posted
    def select(self, on: int) -> None:
        self.session.state.selection = None if on == self.session.present else self.session.ids(on)
        self.session.save_state()

    @_posted
    def edit_flag(self, change_id: str, text: str) -> None:
        """Another value is another change. The old one is excluded, so its trials keep their meaning."""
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
