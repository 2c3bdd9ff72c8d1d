"""What must be in place before a trial can run: workers, and the list of changes."""

import copy
from collections.abc import Callable, Generator
from dataclasses import replace
from functools import cached_property
from typing import Any, TypeVar, cast

from kbisect import wire
from kbisect.engine import timeouts
from kbisect.engine.conclusion import conclude
from kbisect.engine.events import Event
from kbisect.engine.fingerprints import WORKERS, Fingerprinter, digest
from kbisect.engine.parts import Workload
from kbisect.engine.planning import SessionPlanner
from kbisect.engine.rechecks import as_recorded
from kbisect.errors import KbisectError, TroubleError, UsageError, did_you_mean, name_some, resume_command
from kbisect.model import secrets
from kbisect.model.frames import blamed_frame
from kbisect.model.trial import Status, Verdict
from kbisect.process.gpus import gpus_variable, visible_gpus
from kbisect.process.jobs import Describe, Description, Job, Spec
from kbisect.process.local import LocalRunner
from kbisect.process.messages import Imported, Note, Notice, Output, Preparing
from kbisect.process.runner import Runner
from kbisect.process.task import Limit, Task
from kbisect.session.logs import HEAD_BYTES, LogWriter
from kbisect.session.session import Session

R = TypeVar("R")
Steps = Generator[Task[Any], None, R]  # each task has ended by the time that the next is asked for

_TRIES_WHEN_LOST = 3


def located(session: Session, workload: Workload) -> Workload:
    """Ready to load, from any folder and after the project has moved."""
    if names := secrets.lacking([workload, session.state.options]):
        raise UsageError(
            f"The hunt was given a secret, which no session keeps. Set {' and '.join(f'${each}' for each in names)} to "
            "it, or run this in a terminal to be asked."
        )
    return workload.located(session.folder)


class Workers:
    def __init__(self, planner: SessionPlanner, emit: Callable[[Event], None], waiting: Callable[[], None]) -> None:
        self.session, self.view, self._workload = planner.session, planner.view, planner.workload
        self._planner, self._emit, self._waiting = planner, emit, waiting
        self.timeouts = timeouts.Timeouts(self.view)
        self.runner: Runner | None = None
        self.references: set[str] = set()  # those that the runner holds
        self.discovery: tuple[Task[Any], bytes] | None = None  # with its output, yet to be recorded
        self._said: set[str] = set()
        self._log: LogWriter | None = None

    @cached_property
    def workload(self) -> Workload:
        return located(self.session, self._workload)

    @cached_property
    def fingerprinter(self) -> Fingerprinter:
        return Fingerprinter(self.workload.folder, self.session.state.options, self.workload.settings)

    def note(self, text: str) -> None:
        """Said once."""
        if text not in self._said:
            self._said.add(text)
            if text not in self.session.history.notes:
                self.session.record("note", text=text)
            self._emit(Note(text))

    def load(self) -> Runner:
        if self.runner is None:
            self._log = LogWriter(self.session.log_path("loading"))
            try:
                spec = Spec.of(located(self.session, self._workload), self.session.state.options, self.view.traits)
                self.runner = self._new_runner(spec)
                self.fingerprinter.saw_machine(self.runner.machine)
                self._describe(self.runner)
            except BaseException as error:
                self.session.was_refused = isinstance(error, UsageError) and not isinstance(error, TroubleError)
                self.unload()
                raise
            finally:
                self.status("")
        return self.runner

    def _new_runner(self, spec: Spec) -> Runner:
        if not spec.options.ray:
            return LocalRunner(spec, self._notice, self._waiting)
        from kbisect.process.cluster.runner import ClusterRunner  # late, for the sake of the first frame

        used_before = self.session.state.fingerprint.get("settings", {}).get(WORKERS)
        return ClusterRunner(spec, self._notice, self._waiting, used_before=used_before)

    def unload(self) -> None:
        if self.runner:
            self.runner.close()
            self.fingerprinter.forget()
        self.runner, self.references = None, set()
        if self._log:
            self._log.close()
            self._log = None

    def record_fingerprint(self) -> str:
        """Of what the workers have loaded so far."""
        parts = self.fingerprinter.loaded
        if (name := digest(parts)) not in self.session.history.fingerprints:
            self.session.record("fingerprint", id=name, parts=copy.deepcopy(parts))
        return name

    def findings(self) -> list[dict[str, Any]]:
        """As they stand, to be kept in view through an edit."""
        return as_recorded(conclude(self._planner, self._planner.plan())[0].failures)

    def review_results(self) -> None:
        """Decide anew which recorded results still hold, and say what changed."""
        history, keep = self.session.history, self.session.state.options.keep_results
        outdated: set[str] = set()
        kept: set[str] = set()
        changed: dict[str, None] = {}
        for name, parts in history.fingerprints.items():
            if differences := self.fingerprinter.differences(parts):
                # Vouching for old results covers the sources as they are now, and no later edit.
                voucher = f"{name}:{digest(self.fingerprinter.present_state(parts))}"
                kept |= {voucher} if keep or voucher in history.kept else set()
                outdated |= set() if voucher in kept else {name}
                if voucher not in history.kept and (name not in history.outdated or keep):
                    changed |= dict.fromkeys(differences)
        if (outdated, kept) != (history.outdated, history.kept):
            self.session.record("outdated", fingerprints=sorted(outdated), kept=sorted(kept), findings=self.findings())
        if changed:
            fate = "still count, as you asked" if keep else "are kept as hints only (--keep-results makes them count)"
            last = max(history.trials, default=0)
            self.note(f"Changed since trial {last}: {name_some(list(changed))}. Earlier results {fate}.")

    def run(self, job: Job[R], limit: Limit, refusal_is_fatal: bool = True, kept: bytearray | None = None) -> Task[R]:
        return self.finish(self.attempts(job, limit, refusal_is_fatal, kept))

    def finish(self, steps: Steps[R]) -> R:
        while True:
            try:
                task = next(steps)
            except StopIteration as end:
                return cast(R, end.value)
            self.load().run(task)

    def attempts(
        self, job: Job[R], limit: Limit, refusal_is_fatal: bool = True, kept: bytearray | None = None
    ) -> Steps[Task[R]]:
        """A job that trials have to wait for. The end of its output is left in `kept`."""

        def output(data: bytes) -> None:
            self._notice(Output(None, data))
            if kept is not None:
                kept.extend(data)
                del kept[:-HEAD_BYTES]

        for _ in range(_TRIES_WHEN_LOST):
            task, options = Task(job, limit, output, clean=kept is not None), self.session.state.options
            if options.gpus_per_trial and not options.ray:  # a reference must have as many ranks as its trials
                task.variables[gpus_variable()] = ",".join(visible_gpus()[: options.gpus_per_trial])
            yield task
            self.check(task)
            if refusal_is_fatal and task.refusal:
                frame = blamed_frame(task.verdict.frames) if task.verdict else None
                place = f"\n  {frame.path}, line {frame.line}" if frame and frame.mine else ""
                raise UsageError(task.refusal + place)
            if not task.lost:
                return task
        raise KbisectError(f"The worker keeps dying before it can answer. See {self.session.log_path('loading')}.")

    def check(self, task: Task[Any]) -> None:
        """kbisect's own trouble is never recorded as a verdict on a change, so a resume tries again."""
        if not task.trouble:
            return
        if not task.job.subject:
            error = KbisectError if task.is_fault else TroubleError
            raise error(f"{task.trouble} {resume_command(self.session.name)} tries again.")
        # The other models can still be judged.
        task.verdict = Verdict(Status.INVALID, task.trouble.rpartition("\n")[2], "invalid: own trouble")

    def status(self, text: str) -> None:
        self._emit(Preparing(text))

    def _describe(self, runner: Runner) -> None:
        state, job = self.session.state, Describe()
        if discovery := self._workload.discovery(self.view):
            if state.fingerprint and not self.fingerprinter.differences(state.fingerprint):
                self.fingerprinter.loaded = copy.deepcopy(state.fingerprint)  # it would discover the same
                runner.warms_up = self.view.traits.warms_up
                return
            self.status("Running the command to see what it changes")
            task = self.run(discovery, timeouts.trial_limit(self.timeouts.chosen), kept=(output := bytearray()))
            self.discovery, job.needs = (task, bytes(output)), discovery.leaves
        described = self.run(job, timeouts.preparation_limit(None))
        if verdict := described.verdict:
            frame = blamed_frame(verdict.frames)
            place = f"\n  {frame.path}, line {frame.line}: {frame.source}" if frame else ""
            doing = "Loading the hunt" if described.phase == "load" else "Building the model"
            raise UsageError(f"{doing} failed: {verdict.detail}{place}\nMend that and run again.")
        assert described.reply is not None
        self._save(self.workload.described(described.reply))
        runner.spec, runner.warms_up = (
            replace(runner.spec, traits=wire.Tagged(self.view.traits)),
            self.view.traits.warms_up,
        )

    def _save(self, description: Description) -> None:
        state, traits = self.session.state, description.traits.value
        found = {change.id: change for change in description.changes}
        for typed in {typed for exact in state.options.only for typed in exact} - {*found, *traits.meanings}:
            raise UsageError(f"The hunt has no change {typed!r}.{did_you_mean(typed, list(found))}")
        for path in description.watch:
            self.fingerprinter.saw_file(path)
        traits.variables = [change.id for change in description.changes if change.kind == "env"]
        known = [found.pop(change.id, replace(change, present=False)) for change in state.changes]
        state.changes, state.traits = [*known, *found.values()], wire.to_builtins(traits)
        state.fingerprint = copy.deepcopy(self.fingerprinter.loaded)
        self.session.save_state()
        self.view.update()

    def _notice(self, notice: Notice) -> None:
        if isinstance(notice, Note):
            self.note(notice.text)
        elif isinstance(notice, Imported):
            for each in self.workload.heard(notice):
                self.note(each.text) if isinstance(each, Note) else self.fingerprinter.saw(each)
        else:
            if isinstance(notice, Output) and self._log:
                self._log.write(notice.data)
            self._emit(notice)
