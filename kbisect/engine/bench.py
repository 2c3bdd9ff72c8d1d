"""Everything that must be in place before a trial can run: workers, the list of changes and the reference."""

import copy
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from kbisect.bits import members
from kbisect.engine import origins, timeouts
from kbisect.engine.conclusion import name_some
from kbisect.engine.events import Event, Note, Output, Preparing
from kbisect.engine.freshness import Freshness, digest
from kbisect.errors import KbisectError, UsageError
from kbisect.hunt.changes import ChangeInfo
from kbisect.hunt.frames import blamed_frame
from kbisect.hunt.plain import from_plain, to_plain
from kbisect.runner.local import Hooks, LocalRunner
from kbisect.runner.task import Limit, Task
from kbisect.session.logs import LogWriter
from kbisect.session.session import Session
from kbisect.wire import Message

_TRIES_WHEN_LOST = 3


class Bench:
    def __init__(self, session: Session, emit: Callable[[Event], None], waiting: Callable[[], None]) -> None:
        self.session, self._emit, self._waiting = session, emit, waiting
        self.runner: LocalRunner | None = None
        self._freshness: Freshness | None = None
        self._said: set[str] = set()
        self._has_reference = False
        self._log: LogWriter | None = None
        self._declared: list[str] = []

    @property
    def freshness(self) -> Freshness:
        if self._freshness is None:
            root = Path(origins.locate(self.session)["path"]).parent
            self._freshness = Freshness(root, self.session.state.options)
        return self._freshness

    @property
    def chosen_timeout(self) -> float | None:
        return self.session.state.options.timeout or self.session.state.traits.get("timeout")

    def note(self, text: str) -> None:
        """Said once."""
        if text not in self._said:
            self._said.add(text)
            if text not in self.session.history.notes:
                self.session.record("note", text=text)
            self._emit(Note(text))

    def load(self) -> LocalRunner:
        if self.runner is None:
            source = origins.locate(self.session)
            hooks = Hooks(
                self.note,
                self._status,
                self._output,
                self.freshness.saw_file,
                self.freshness.saw_modules,
                self._waiting,
            )
            spec = {"source": source, "options": to_plain(self.session.state.options)}
            self._log = LogWriter(self.session.log_path("loading"))
            self.runner = LocalRunner(spec, source["cwd"], hooks)
            try:
                self._describe(self.runner)
            except BaseException:
                self.unload()
                raise
            finally:
                self._status("")
        return self.runner

    def unload(self) -> None:
        if self.runner:
            self.runner.close()
            self.freshness.forget()
        self.runner, self._has_reference = None, False
        if self._log:
            self._log.close()
            self._log = None

    def prepare_reference(self) -> Task | None:
        """Returns the task that failed, if the untouched model does not run."""
        traits = self.session.state.traits
        if self._has_reference or not traits["has_reference"]:
            return None
        try:
            self._status("Computing the reference")
            task = self._run({"do": "reference"}, timeouts.preparation_limit(self.chosen_timeout))
            if task.verdict:
                return task
            if task.answer["device"] != "cpu":
                self.load().warms_up = False
            if traits["calibrates"]:
                self._status("Calibrating against float64")
                self._calibrate()
            self._has_reference = True
            return None
        finally:
            self._status("")

    def task(self, on: int, limit: Limit, clean: bool, on_output: Callable[[bytes], None]) -> Task:
        changes = [self.session.state.changes[index] for index in members(on)]
        rank = {change: place for place, change in enumerate(self._declared)}
        variables = sorted((change for change in changes if change.kind == "env"), key=lambda change: rank[change.id])
        job = {"do": "trial", "on": [change.id for change in changes], "reference": self._reference_folder}
        return Task(job, limit, on_output, {change.target: change.value for change in variables}, clean)

    def record_fingerprint(self) -> str:
        """Of what the workers have loaded so far."""
        parts = self.freshness.loaded
        if (name := digest(parts)) not in self.session.history.fingerprints:
            self.session.record("fingerprint", id=name, parts=copy.deepcopy(parts))
        return name

    def review_results(self) -> None:
        """Decide anew which recorded results still hold, and say what changed."""
        history, keep = self.session.history, self.session.state.options.keep_results
        outdated: set[str] = set()
        kept: set[str] = set()
        changed: dict[str, None] = {}
        for name, parts in history.fingerprints.items():
            if differences := self.freshness.differences(parts):
                # Vouching for old results covers the sources as they are now, and no later edit.
                voucher = f"{name}:{digest(self.freshness.present_state(parts))}"
                kept |= {voucher} if keep or voucher in history.kept else set()
                outdated |= set() if voucher in kept else {name}
                if voucher not in history.kept and (name not in history.outdated or keep):
                    changed |= dict.fromkeys(differences)
        if (outdated, kept) != (history.outdated, history.kept):
            self.session.record("outdated", fingerprints=sorted(outdated), kept=sorted(kept))
        if changed:
            fate = "still count, as you asked" if keep else "are kept as hints only (--keep-results makes them count)"
            last = max(history.trials, default=0)
            self.note(f"Changed since trial {last}: {name_some(list(changed))}. Earlier results {fate}.")

    @property
    def _reference_folder(self) -> str:
        return str(self.load().scratch / "reference")

    def _describe(self, runner: LocalRunner) -> None:
        task = self._run({"do": "describe"}, timeouts.preparation_limit(None))
        if verdict := task.verdict:
            frame = blamed_frame(verdict.frames)
            place = f"\n  {frame.path}, line {frame.line}: {frame.source}" if frame else ""
            doing = "Loading the hunt" if task.phase == "load" else "Building the model"
            raise UsageError(f"{doing} failed: {verdict.detail}{place}\nMend that and run again.")
        state = self.session.state
        found = {change["id"]: from_plain(ChangeInfo, change) for change in task.answer["changes"]}
        self._declared = list(found)
        known = [found.pop(change.id, replace(change, present=False)) for change in state.changes]
        for path in task.answer["watch"]:
            self.freshness.saw_file(path)
        state.changes, state.traits = [*known, *found.values()], task.answer["traits"]
        state.fingerprint = copy.deepcopy(self.freshness.loaded)
        self.session.save_state()
        runner.warms_up = state.traits["warms_up"]

    def _calibrate(self) -> None:
        limit = timeouts.preparation_limit(self.chosen_timeout, in_float64=True)
        task = self._run({"do": "calibrate", "whole": False}, limit)
        if task.verdict and task.verdict.status == "exception":
            task = self._run({"do": "calibrate", "whole": True}, limit)
        if task.verdict:
            self.note(f"The model does not run in float64 ({task.verdict.detail}), so tolerances go by dtype alone.")
        elif failed := task.answer["failed"]:
            self.note(
                f"Float64 gave another result for {name_some(failed)}, so the tolerance there goes by dtype alone."
            )

    def _run(self, job: Message, limit: Limit) -> Task:
        runner = self.load()
        for _ in range(_TRIES_WHEN_LOST):
            task = runner.run(Task({**job, "reference": self._reference_folder}, limit, self._output))
            if refusal := task.answer.get("refusal"):
                frame = blamed_frame(task.verdict.frames) if task.verdict else None
                raise UsageError(refusal + (f"\n  {frame.path}, line {frame.line}" if frame and frame.mine else ""))
            if not task.lost:
                return task
        raise KbisectError(f"The worker keeps dying before it can answer. See {self.session.log_path('loading')}.")

    def _status(self, text: str) -> None:
        self._emit(Preparing(text))

    def _output(self, data: bytes) -> None:
        if self._log:
            self._log.write(data)
        self._emit(Output(None, data))
