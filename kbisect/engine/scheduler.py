"""Starting trials, and recording how each one ended."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kbisect.engine.events import Event, Finished, RunningTrial, Started
from kbisect.engine.planner import SessionPlanner
from kbisect.engine.timeouts import RETRY_ALONE
from kbisect.engine.view import KILLED
from kbisect.engine.workers import Steps, Workers, lacks_reference, prepare_reference
from kbisect.model.trial import Status, Trial, Verdict
from kbisect.process.gpus import gpus_variable, visible_gpus
from kbisect.process.jobs import Job, JobState
from kbisect.process.messages import Output
from kbisect.process.runner import Limit, Task
from kbisect.search.model import Request
from kbisect.session import logs
from kbisect.session.logs import LogWriter

CANCELLED = "cancelled: no longer needed"
_LOSSES_TO_BLAME_THE_TRIAL = 3


class Scheduler:
    def __init__(self, planner: SessionPlanner, workers: Workers, emit: Callable[[Event], None]) -> None:
        self.workers, self.session, self._planner, self._emit = workers, workers.session, planner, emit
        self.running: list[RunningTrial] = []
        self.started = 0
        self._held: list[RunningTrial] = []  # until their references are there
        self._preparing: dict[str, tuple[Steps[Task[Any] | None], Task[Any] | None]] = {}
        self._logs: dict[int, LogWriter] = {}
        self._losses: Counter[tuple[int, str]] = Counter()
        self._last_number = max(self.session.history.trials, default=0)
        options = self.session.state.options
        self._usual_jobs = planner.workload.usual_jobs
        is_shared_out = ((options.jobs or self._usual_jobs) > 1 or options.gpus_per_trial) and not options.ray
        self._gpus = visible_gpus() if is_shared_out else []

    @property
    def jobs(self) -> int:
        options, slots = self.session.state.options, self.workers.runner.slots if self.workers.runner else 1
        if options.manual:
            return 1
        if options.ray:
            return min(options.jobs or slots, slots)
        if self._runs_ahead_unasked:
            return self.workers.runner.room if self.workers.runner else 1
        jobs = options.jobs or self._usual_jobs
        return max(1, min(jobs, len(self._gpus) // options.gpus_per_trial)) if options.gpus_per_trial else jobs

    @property
    def _runs_ahead_unasked(self) -> bool:
        """Whether the machine's room sets the number of jobs. One trial that had to be run again alone ends that."""
        options, workers = self.session.state.options, self.workers
        if options.jobs or options.ray or options.gpus_per_trial or options.max_trials is not None:
            return False
        return self._planner.workload.may_run_ahead(workers.view) and not workers.timeouts.has_been_crowded

    def must_run_alone(self, request: Request) -> bool:
        """Tells whether nothing may run beside this trial. Without --jobs, that holds for each control and proof."""
        is_deciding = request.purpose != "search" and self._runs_ahead_unasked
        return is_deciding or self.workers.timeouts.must_run_alone(request.on)

    def limit(self, job: Job[Any], on: int) -> Limit:
        return self._planner.workload.limit(self.workers.view, job, self.workers.timeouts.limit(job, on))

    def launch(self, request: Request, job: Job[Any] | None = None, speculative: bool = False) -> None:
        self.workers.load()
        job = self._planner.job_for(request, job)
        if (most := self.session.state.options.max_trials) is not None:
            job = job.cut_to(most - self.started)
        task = Task(job, self.limit(job, request.on), clean=request.clean)
        failed = None
        if lacks_reference(self.workers, job):
            beside = [each.task.job for each in self.running]
            if self.jobs > 1 and not self.must_run_alone(request):
                beside.append(job)
            steps = prepare_reference(self.workers, job, beside)
            if job.subject and not job.at and self.jobs > 1 and not self.session.state.options.ray:
                self._held.append(self._add(request, task, speculative))
                self._preparing.setdefault(job.reference, (steps, None))
                return
            failed = self.workers.finish(steps)
        self._start(self._add(request, task, speculative), failed)
        self.workers.status("")

    def _start(self, trial: RunningTrial, failed: Task[Any] | None) -> None:
        """Starts the trial or, if its reference has failed, ends it with that failure."""
        if failed:
            trial.task.on_output((failed.verdict.traceback if failed.verdict else "").encode(errors="replace"))
            trial.task = replace(failed, job=trial.task.job, clean=True, progress={})
        else:
            self._assign_gpu(trial.task)
            self.workers.load().start(trial.task)

    def _advance_references(self) -> None:
        """Moves each pending reference on, and starts the trials that waited for one. References run side by side."""
        for name, (steps, task) in list(self._preparing.items()):
            if task and not task.ended:
                continue
            try:
                self._preparing[name] = steps, (task := next(steps))
                self.workers.load().start(task)
            except StopIteration as end:
                del self._preparing[name]
                for trial in [each for each in self._held if each.task.job.reference == name]:
                    self._held.remove(trial)
                    self._start(trial, end.value)

    def record_discovery(self) -> None:
        if self.workers.discovery:
            (task, output), self.workers.discovery = self.workers.discovery, None
            if not (purpose := self.workers.view.traits.discovery_counts_as):
                return
            on = 0 if task.job.at or purpose == "baseline" else self.session.present
            self._add(Request(on, purpose, variant=purpose if purpose == "discovery" else ""), task, announce=False)
            self._logs[self._last_number].write(output)
            self.collect()

    def cancel(self, trial: RunningTrial, by_hand: bool = False) -> None:
        trial.killed = by_hand
        if trial in self._held:
            self._held.remove(trial)
            trial.task.cancelled = trial.task.ended = True
        elif self.workers.runner:
            self.workers.runner.cancel(trial.task)

    def collect(self) -> bool:
        """Records the trials that have ended, and returns whether there were any."""
        self._advance_references()
        ended = [each for each in self.running if each.task.ended]
        for running in ended:
            self._remove(running)
            self.workers.check(running.task)
            job = running.task.job
            self.started -= job.trial_count
            for order, (ids, state) in enumerate(job.trials(running.task)):
                number = self._number(job) if order else running.number
                trial = self._trial(running, number, running.on if ids is job.on else self.session.mask(ids), state)
                self.session.record("trial", **trial.to_record())
                if number:
                    if state.files:
                        logs.keep(self.session.folder, number, state.files)
                    self.started += 1
                    self._emit(Finished(self.session.history.trials[number]))
        return bool(ended)

    def abandon(self) -> None:
        """Drops the running trials unrecorded, as the workers are going away."""
        self._held, self._preparing = [], {}
        for running in list(self.running):
            self._remove(running)

    def _number(self, job: Job[Any]) -> int:
        if not job.is_trial:
            return 0
        self._last_number += 1
        return self._last_number

    def _add(self, request: Request, task: Task[Any], speculative: bool = False, announce: bool = True) -> RunningTrial:
        number = self._number(task.job)
        trial = RunningTrial(number, request, task, speculative, alone=not self.running)
        trial.is_unasked = self._runs_ahead_unasked
        for other in self.running:
            other.alone = False
        self.running.append(trial)
        self.started += task.job.trial_count
        if number:
            log = self._logs[number] = LogWriter(self.session.log_path(number))

            def output(data: bytes) -> None:
                log.write(data)
                self._emit(Output(number, data))

            task.on_output = output
            if announce:
                self._emit(Started(number))
        return trial

    def _remove(self, running: RunningTrial) -> None:
        self.running.remove(running)
        if running.number:
            self._logs.pop(running.number).close()

    def _trial(self, running: RunningTrial, number: int, on: int, state: JobState[Any]) -> Trial:
        job, limit, variant = running.task.job, running.task.limit, running.request.variant
        verdict, set_aside = state.verdict, ""
        if state.lost:
            self._losses[on, variant] += 1
            verdict = Verdict(Status.INVALID, "the process that it was forked from died", "invalid: lost worker")
            set_aside = "" if self._losses[on, variant] >= _LOSSES_TO_BLAME_THE_TRIAL else "its worker was lost"
        elif verdict is None:
            set_aside = KILLED if running.killed else CANCELLED
            verdict = Verdict(Status.INVALID, set_aside, "invalid: skipped")
        elif job.is_retried:
            set_aside = self.workers.timeouts.reason_to_retry(state, on, limit, running.alone)
            if running.is_unasked and not running.alone and self._is_new_failure(verdict):
                set_aside = RETRY_ALONE  # a neighbour may have caused it, as by holding a port
        verdict.decisions = list(state.decisions.values()) or verdict.decisions
        read, verdict.reads = set(verdict.reads or []), None
        if read and verdict.status.failed:
            verdict.reads = [each.id for each in self.session.state.changes if each.target.partition("[")[0] in read]
        return Trial(
            number,
            on,
            verdict,
            phase=state.phase,
            purpose=running.request.purpose,
            seconds=state.seconds + state.loading_seconds,
            timeout=min(limit.seconds, self.session.state.options.timeout or limit.seconds),
            fingerprint=self.workers.record_fingerprint(),
            clean=state.clean,
            speculative=running.speculative,
            variant=variant,
            at=job.at,
            replayed=job.replay.step if job.replay else None,
            until=job.until,
            instrumented=job.is_instrumented,
            set_aside=set_aside,
            in_turn=running.request.in_turn,
        )

    def _is_new_failure(self, verdict: Verdict) -> bool:
        known = (seen.outcome for seen in self.workers.view.observations)
        return verdict.status != Status.PASS and verdict.signature not in known

    def _assign_gpu(self, task: Task[Any]) -> None:
        variable = gpus_variable()
        is_chosen = ":" in self.workers.view.traits.device.split(" ")[0] or variable in task.job.environment
        if len(self._gpus) > 1 and not is_chosen:
            busy = Counter(",".join(other.task.variables.get(variable, "") for other in self.running).split(","))
            count = self.session.state.options.gpus_per_trial or 1
            task.variables[variable] = ",".join(sorted(self._gpus, key=busy.__getitem__)[:count])
