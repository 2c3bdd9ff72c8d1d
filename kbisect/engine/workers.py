"""What must be in place before a trial can run: workers, the list of changes, and a calibrated reference."""

import copy
from collections.abc import Callable, Generator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar, cast

from kbisect import wire
from kbisect.engine import timeouts
from kbisect.engine.conclusion import conclude
from kbisect.engine.events import Event
from kbisect.engine.fingerprints import WORKERS, Fingerprinter, digest
from kbisect.engine.parts import Workload
from kbisect.engine.planner import SessionPlanner
from kbisect.errors import KbisectError, TroubleError, UsageError, did_you_mean, name_some, resume_command
from kbisect.model import secrets
from kbisect.model.divergence import TraceMode
from kbisect.model.failures import blamed_frame
from kbisect.model.trial import Status, Verdict
from kbisect.process.gpus import gpus_variable, visible_gpus
from kbisect.process.jobs import Calibrate, Calibration, ComputeReference, Describe, Description, Job, RunTrial, Spec
from kbisect.process.local import LocalRunner
from kbisect.process.messages import Imported, Note, Notice, Output, Preparing
from kbisect.process.runner import Limit, Runner, Task
from kbisect.session.logs import HEAD_BYTES, LogWriter
from kbisect.session.session import Session

R = TypeVar("R")
Steps = Generator[Task[Any], None, R]  # each task has ended by the time that the next is asked for

_TRIES_WHEN_LOST = 3


def located(session: Session, workload: Workload) -> Workload:
    """Returns the workload ready to load, from any folder and after the project has moved."""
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
        """Records and emits a note, but only once."""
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
        """Records the fingerprint of what the workers have loaded so far, and returns its id."""
        parts = self.fingerprinter.loaded
        if (name := digest(parts)) not in self.session.history.fingerprints:
            self.session.record("fingerprint", id=name, parts=copy.deepcopy(parts))
        return name

    def findings(self) -> list[dict[str, Any]]:
        """Returns the findings as they stand, in the form in which the journal keeps them through an edit."""
        result, _ = conclude(self._planner, self._planner.plan())
        return [wire.to_builtins(replace(each, now=None, rechecked=None)) for each in result.failures]

    def review_results(self) -> None:
        """Decides anew which recorded results still hold, and says what changed."""
        history, keep = self.session.history, self.session.state.options.keep_results
        outdated: set[str] = set()
        kept: set[str] = set()
        changed: dict[str, None] = {}
        for name, parts in history.fingerprints.items():
            if differences := self.fingerprinter.differences(parts):
                # Vouching for old results covers the sources as they are now, and no later edit.
                voucher = f"{name}:{digest(self.fingerprinter.present_state(parts))}"
                if keep or voucher in history.kept:
                    kept.add(voucher)
                else:
                    outdated.add(name)
                if voucher not in history.kept and (name not in history.outdated or keep):
                    changed |= dict.fromkeys(differences)
        if (outdated, kept) != (history.outdated, history.kept):
            self.session.record("outdated", fingerprints=sorted(outdated), kept=sorted(kept), findings=self.findings())
        if changed:
            fate = "still count, as you asked" if keep else "are kept as hints only (--keep-results makes them count)"
            last = max(history.trials, default=0)
            self.note(f"Changed since trial {last}: {name_some(list(changed))}. Earlier results {fate}.")

    def run(self, job: Job[R], limit: Limit, kept: bytearray | None = None) -> Task[R]:
        return self.finish(self.attempts(job, limit, kept=kept))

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
        """Yields tries at a job that trials wait for, and returns the last. The end of its output is left in `kept`."""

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
        """Raises if a task met kbisect's own trouble. That is no verdict on a change, so a resume tries again."""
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
        description = self.workload.described(described.reply)
        if discovery and task.verdict and task.verdict.status != Status.TIMEOUT:
            description.traits.value.discovery_seconds = task.seconds
        self._save(description)
        runner.spec = replace(runner.spec, traits=wire.Tagged(self.view.traits))
        runner.warms_up = self.view.traits.warms_up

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
        notices: Sequence[Notice] = self.workload.heard(notice) if isinstance(notice, Imported) else [notice]
        for each in notices:
            if isinstance(each, Note):
                self.note(each.text)
            elif isinstance(each, Imported):
                self.fingerprinter.saw(each)
            else:
                if isinstance(each, Output) and self._log:
                    self._log.write(each.data)
                self._emit(each)


def lacks_reference(workers: Workers, job: Job[Any]) -> bool:
    """Returns whether the job's reference is yet to be computed. Each model has one for each choice of sizes."""
    reads_one = _is_optional(workers, job) or (job.reads_reference and workers.view.traits.has_reference)
    return reads_one and job.reference not in workers.references


def _is_optional(workers: Workers, job: Job[Any]) -> bool:
    traits = workers.view.traits
    return isinstance(job, RunTrial) and (traits.may_lack_reference if traits.has_reference else job.keeps_step)


def prepare_reference(workers: Workers, job: Job[Any], running: list[Job[Any]]) -> Steps[Task[Any] | None]:
    """Computes the job's reference. Returns the task that failed, if the model does not run or repeat itself."""
    is_optional = _is_optional(workers, job)
    for unused in workers.references - {each.reference for each in running}:
        workers.load().discard(unused)
        workers.references.remove(unused)
    try:
        failed = yield from _compute(workers, job, is_optional, is_crowded=bool(running))
    finally:
        workers.status("")
    if is_optional and failed and failed.verdict and not job.focus:
        workers.load().discard(job.reference)
        if not job.is_shrunk:
            is_a_test = not workers.view.traits.has_reference
            rule = "their numbers are compared with the baseline's" if is_a_test else "their exit status is judged"
            workers.note(
                f"Trials cannot be compared with a reference step by step, so only {rule}. With every change off: "
                f"{failed.verdict.detail}"
            )
        failed = None
    if failed is None:
        workers.references.add(job.reference)
    elif running and _ran_out_of_memory(failed):
        return failed  # to be tried again alone
    elif failed.verdict and (job.is_shrunk or (job.subject and not job.at)):
        whose = "The problem itself" if job.subject else "At these sizes the untouched model"
        detail = f"{whose} fails: {failed.verdict.detail}"
        failed.verdict = replace(failed.verdict, status=Status.INVALID, detail=detail, signature="invalid: reference")
    return failed


def _compute(workers: Workers, job: Job[Any], is_optional: bool, is_crowded: bool) -> Steps[Task[Any] | None]:
    subject, sizes, focus, replay = job.subject, job.sizes, job.focus, job.replay
    traits, is_main = workers.view.traits, not (subject or job.is_shrunk)
    limit = timeouts.preparation_limit(workers.timeouts.chosen)
    if not job.is_shrunk:
        workers.status("Computing the reference" + (f" for {Path(subject).stem}" if subject and not job.at else ""))
    reference = ComputeReference(subject=subject, sizes=sizes, focus=focus, replay=replay)
    task = yield from workers.attempts(reference, limit, refusal_is_fatal=is_main and not is_optional)
    if task.verdict and is_main and workers.workload.starts_interpreter and (runner := workers.load()).warms_up:
        # A script may prepare something before it imports a library, and a template has imported that without it.
        runner.warms_up = False
        runner.discard(job.reference)
        task = yield from workers.attempts(reference, limit, refusal_is_fatal=not is_optional)
        runner.warms_up = bool(task.verdict)
        if not task.verdict:
            workers.note("The script fails if its libraries are imported ahead, so each trial starts from scratch.")
    if task.verdict:
        return task
    if task.reply != "cpu":
        workers.load().warms_up = False
    if focus:
        yield from _in_float64(workers, Calibrate(focus=replace(focus, mode=TraceMode.OWN), replay=replay))
        yield from _calibrate(workers, Calibrate(focus=replace(focus, mode=TraceMode.FREE), replay=replay), False)
        return None
    if traits.calibrates:
        starved = yield from _calibrate(workers, Calibrate(subject=subject, sizes=sizes, replay=replay), is_crowded)
        if starved:
            return starved
    # In an eager hunt the baseline is the reference's second run. Otherwise that takes a run of its own.
    if (traits.compiles and is_main) or subject or is_optional:
        second_run = RunTrial(parts=[], keeps_step=is_optional, subject=subject, sizes=sizes, replay=replay)
        again = yield from workers.attempts(second_run, limit)
        return again if again.verdict and again.verdict.status != Status.PASS else None
    return None


def _in_float64(workers: Workers, job: Calibrate, is_crowded: bool = False) -> Steps[Task[Calibration]]:
    workers.status("" if job.is_shrunk or job.subject else "Calibrating against float64")
    limit = timeouts.preparation_limit(workers.timeouts.chosen, in_float64=True)
    task = yield from workers.attempts(job, limit)
    if task.verdict and task.verdict.status == Status.EXCEPTION:
        task = yield from workers.attempts(replace(job, whole=True), limit)
    # Only a script's reference may hold kernels, such as Triton's, that take no float64 at all.
    is_refused = task.verdict and task.verdict.status == Status.EXCEPTION and workers.workload.starts_interpreter
    if is_refused or (_ran_out_of_memory(task) and not is_crowded):
        task = yield from workers.attempts(replace(job, nudges=True), limit)
    return task


def _calibrate(workers: Workers, job: Calibrate, is_crowded: bool) -> Steps[Task[Any] | None]:
    """Calibrates. Returns the task if it lacked memory that others held, as limits must not depend on neighbours."""
    task = yield from _in_float64(workers, job, is_crowded)
    if is_crowded and _ran_out_of_memory(task):
        return task
    for sign in (1, -1) if task.reply and task.reply.has_ties else ():
        yield from workers.attempts(replace(job, flip=sign), task.limit)
    if job.is_shrunk:
        return None
    model = f"The model of {Path(job.subject).stem}" if job.subject else "The model"
    if task.verdict:
        workers.note(f"{model} does not run in float64 ({task.verdict.detail}), so tolerances go by dtype alone.")
    elif task.reply and task.reply.failed:
        names = name_some(task.reply.failed)
        workers.note(
            f"The model computes something else in float64 for {names}, so those get their dtype's fixed tolerance."
        )
    return None


def _ran_out_of_memory(task: Task[Any]) -> bool:
    return task.verdict is not None and task.verdict.status == Status.OUT_OF_MEMORY
