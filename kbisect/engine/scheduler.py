"""Trials in flight: starting them, and recording how each one ended."""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from kbisect.analyses.shrink.parent import Step
from kbisect.bits import singles
from kbisect.engine import variants
from kbisect.engine.assessing import Assessor
from kbisect.engine.events import Event, Finished, Output, Preparing, RunningTrial, Started
from kbisect.engine.experience import Experience
from kbisect.engine.view import JournalView
from kbisect.engine.workers import Workers
from kbisect.model.trial import Status, Trial, Verdict
from kbisect.process.gpus import visible_gpus
from kbisect.process.task import Task
from kbisect.search.model import Request
from kbisect.session.logs import LogWriter
from kbisect.workloads.cuda import parent as batches
from kbisect.workloads.cuda.planner import MUTANTS

_GPUS = "CUDA_VISIBLE_DEVICES"


class Scheduler:
    def __init__(self, workers: Workers, view: JournalView, emit: Callable[[Event], None]) -> None:
        self.workers, self.session, self._emit = workers, workers.session, emit
        self.attempts: list[RunningTrial] = []
        self.started = 0
        self._logs: dict[RunningTrial, LogWriter] = {}
        self.experience = Experience(workers, view)
        self._assessor = Assessor(self.experience)
        self._last_number = max(self.session.history.trials, default=0)
        options = self.session.state.options
        is_shared_out = ((options.jobs or 1) > 1 or options.gpus_per_trial) and not options.ray
        self._gpus = visible_gpus() if is_shared_out else []

    @property
    def jobs(self) -> int:
        options, slots = self.session.state.options, self.workers.runner.slots if self.workers.runner else 1
        if options.manual:
            return 1
        if options.ray:
            return min(options.jobs or slots, slots)
        jobs = options.jobs or 1
        return max(1, min(jobs, len(self._gpus) // options.gpus_per_trial)) if options.gpus_per_trial else jobs

    def launch(self, request: Request, speculative: bool = False) -> None:
        runner = self.workers.load()
        if request.purpose == MUTANTS and (most := self.session.state.options.max_trials) is not None:
            request = request._replace(on=sum(singles(request.on)[: most - self.started]))
        failed_reference = self.workers.references.prepare(request, [attempt.request for attempt in self.attempts])
        self._last_number = number = self._last_number + 1
        log = LogWriter(self.session.log_path(number))

        def output(data: bytes) -> None:
            log.write(data)
            self._emit(Output(number, data))

        task = failed_reference or self.workers.task(request, self.experience.limit_for(request), output)
        attempt = RunningTrial(number, request, task, speculative, alone=not self.attempts)
        self._assign_gpu(task)
        for other in self.attempts:
            other.alone = False
        self.attempts.append(attempt)
        self._logs[attempt] = log
        self.started += _trials_in(request)
        self._emit(Started(attempt))
        if failed_reference and failed_reference.verdict:
            failed_reference.clean = True
            output(failed_reference.verdict.traceback.encode(errors="replace"))
        else:
            runner.start(task)
            self._emit(Preparing(""))

    def take_step(self, step: Step) -> None:
        """Run one variation of a captured call, wait for it, and record it."""
        task = self.workers.task(step.capture, self.experience.limit(step.capture.on), lambda _: None)
        task.job |= {"do": "step", "variation": step.variation}
        verdict = self.workers.load().run(task).verdict
        if verdict is None or (task.phase != "run" and not task.answer) or "call" not in task.progress:
            verdict = Verdict(Status.INVALID, verdict.detail if verdict else "its worker was lost")
        self.session.record(
            "step",
            call=step.call,
            variation=step.variation,
            **{name: getattr(verdict, name) for name in ("status", "signature", "detail", "margin")},
            **task.progress.get("call", {}),
            seconds=task.seconds + task.loading_seconds,
            fingerprint=self.workers.record_fingerprint(),
        )

    def record_discovery(self) -> None:
        if self.workers.discovery:
            (task, output), self.workers.discovery = self.workers.discovery, None
            self._last_number += 1
            self.started += 1
            attempt = RunningTrial(self._last_number, Request(self.session.present, "all"), task)
            self.attempts.append(attempt)
            self._logs[attempt] = LogWriter(self.session.log_path(attempt.number))
            self._logs[attempt].write(output)
            self.land()
            # With all that the command imported, so that a later run can tell whether to look for flags again.
            self.session.state.fingerprint = copy.deepcopy(self.workers.fingerprinter.loaded)
            self.session.save_state()

    def cancel(self, attempt: RunningTrial, by_hand: bool = False) -> None:
        attempt.killed = by_hand
        if self.workers.runner:
            self.workers.runner.cancel(attempt.task)

    def land(self) -> bool:
        """Record the trials that have ended. True if there were any."""
        ended = [attempt for attempt in self.attempts if attempt.task.ended]
        for attempt in ended:
            self.attempts.remove(attempt)
            self._logs.pop(attempt).close()
            is_batch = self.session.state.source["kind"] == "cuda" and attempt.request.variant != variants.SANITIZE
            parts = batches.parts_of(attempt, self.session) if is_batch else [attempt]
            self.started += len(parts) - _trials_in(attempt.request)
            for order, part in enumerate(parts):
                self._last_number += bool(order)
                trial = self._trial(replace(part, number=self._last_number) if order else part)
                self.session.record("trial", **trial.to_record())
                self._emit(Finished(trial))
        return bool(ended)

    def abandon(self) -> None:
        """The workers are going away, and what they were running with them."""
        for attempt in self.attempts:
            self._logs.pop(attempt).close()
        self.attempts = []

    def _trial(self, attempt: RunningTrial) -> Trial:
        task = attempt.task
        verdict, set_aside = self._assessor.assess(attempt)
        for note in task.answer.get("notes", []):
            self.workers.note(note)
        return Trial(
            attempt.number,
            attempt.on,
            verdict,
            phase=task.phase,
            purpose=attempt.purpose,
            seconds=task.seconds + task.loading_seconds,
            timeout=task.limit.seconds,
            fingerprint=self.workers.record_fingerprint(),
            clean=task.clean,
            speculative=attempt.speculative,
            variant=attempt.request.variant,
            set_aside=set_aside,
        )

    def _assign_gpu(self, task: Task) -> None:
        state, variables = self.session.state, task.job.setdefault("environment", {})
        count = state.options.gpus_per_trial or 1
        chosen = ":" in state.traits["device"].split(" ")[0] or _GPUS in task.environment | variables
        if len(self._gpus) > 1 and not chosen:
            given = (other.task.job["environment"].get(_GPUS, "") for other in self.attempts)
            busy = Counter(",".join(given).split(","))
            variables[_GPUS] = ",".join(sorted(self._gpus, key=busy.__getitem__)[:count])


def _trials_in(request: Request) -> int:
    return request.on.bit_count() if request.purpose == MUTANTS else 1
