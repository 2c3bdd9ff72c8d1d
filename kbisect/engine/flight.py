"""Trials in flight: starting them, and recording how each one ended."""

import copy
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import islice

from kbisect.bits import singles
from kbisect.engine import batches, shadowing, timeouts, variants
from kbisect.engine.bench import Bench
from kbisect.engine.events import Attempt, Event, Finished, Output, Preparing, Started
from kbisect.engine.reading import KILLED, Reading
from kbisect.engine.shrinking import Step
from kbisect.hunt import spread
from kbisect.hunt.trial import Status, Trial, Verdict
from kbisect.runner.gpus import visible_gpus
from kbisect.runner.task import Limit, Task
from kbisect.search.model import Request
from kbisect.search.mutation import MUTANTS
from kbisect.session.logs import LogWriter

CANCELLED = "cancelled: no longer needed"
RETRY_ALONE = "tried again alone"
RETRY_LONGER = "tried again with more time"
_LOSSES_TO_BLAME_THE_TRIAL = 3
_GPUS = "CUDA_VISIBLE_DEVICES"


class Flight:
    def __init__(self, bench: Bench, reading: Reading, emit: Callable[[Event], None]) -> None:
        self.bench, self.reading, self.session, self._emit = bench, reading, bench.session, emit
        self.attempts: list[Attempt] = []
        self.started = 0
        self._logs: dict[Attempt, LogWriter] = {}
        self._losses: Counter[int] = Counter()
        self._last_number = max(self.session.history.trials, default=0)
        options = self.session.state.options
        is_shared_out = ((options.jobs or 1) > 1 or options.gpus_per_trial) and not options.ray
        self._gpus = visible_gpus() if is_shared_out else []
        self._revision: int | None = None

    @property
    def jobs(self) -> int:
        options, slots = self.session.state.options, self.bench.runner.slots if self.bench.runner else 1
        if options.manual:
            return 1
        if options.ray:
            return min(options.jobs or slots, slots)
        jobs = options.jobs or 1
        return max(1, min(jobs, len(self._gpus) // options.gpus_per_trial)) if options.gpus_per_trial else jobs

    def must_run_alone(self, on: int) -> bool:
        self._review()
        return bool(self.session.state.traits.get("slower_than")) or on in self._crowded

    def lacks_baseline_values(self) -> bool:
        self._review()
        return self._saw_values and spread.sample(self._baseline_values) is None and self._baseline_gives_values

    def limit(self, on: int) -> Limit:
        self._review()
        return timeouts.trial_limit(self.bench.chosen_timeout, self._slowest, on in self._hurried)

    def launch(self, request: Request, speculative: bool = False) -> None:
        runner = self.bench.load()
        if request.purpose == MUTANTS and (most := self.session.state.options.max_trials) is not None:
            request = request._replace(on=sum(singles(request.on)[: most - self.started]))
        failed_reference = self.bench.references.prepare(request, [attempt.request for attempt in self.attempts])
        self._last_number = number = self._last_number + 1
        log = LogWriter(self.session.log_path(number))

        def output(data: bytes) -> None:
            log.write(data)
            self._emit(Output(number, data))

        task = failed_reference or self.bench.task(request, self._limit_for(request), output)
        attempt = Attempt(number, request, task, speculative, alone=not self.attempts)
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
        task = self.bench.task(step.capture, self.limit(step.capture.on), lambda _: None)
        task.job |= {"do": "step", "variation": step.variation}
        verdict = self.bench.load().run(task).verdict
        if verdict is None or (task.phase != "run" and not task.answer) or "call" not in task.progress:
            verdict = Verdict(Status.INVALID, verdict.detail if verdict else "its worker was lost")
        self.session.record(
            "step",
            call=step.call,
            variation=step.variation,
            **{name: getattr(verdict, name) for name in ("status", "signature", "detail", "margin")},
            **task.progress.get("call", {}),
            seconds=task.seconds + task.loading_seconds,
            fingerprint=self.bench.record_fingerprint(),
        )

    def _limit_for(self, request: Request) -> Limit:
        limit = self.limit(request.on)
        if request.purpose == MUTANTS:
            return timeouts.for_mutants(self.session.state.options.timeout, self._slowest_gate)
        return timeouts.for_instruments(limit) if request.variant in (variants.SPEED, variants.SANITIZE) else limit

    def record_discovery(self) -> None:
        if self.bench.discovery:
            (task, output), self.bench.discovery = self.bench.discovery, None
            self._last_number += 1
            self.started += 1
            attempt = Attempt(self._last_number, Request(self.session.present, "all"), task)
            self.attempts.append(attempt)
            self._logs[attempt] = LogWriter(self.session.log_path(attempt.number))
            self._logs[attempt].write(output)
            self.land()
            # With all that the command imported, so that a later run can tell whether to look for flags again.
            self.session.state.fingerprint = copy.deepcopy(self.bench.freshness.loaded)
            self.session.save_state()

    def cancel(self, attempt: Attempt, by_hand: bool = False) -> None:
        attempt.killed = by_hand
        if self.bench.runner:
            self.bench.runner.cancel(attempt.task)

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

    def _trial(self, attempt: Attempt) -> Trial:
        task = attempt.task
        verdict, set_aside = self._judge(attempt)
        for note in task.answer.get("notes", []):
            self.bench.note(note)
        return Trial(
            attempt.number,
            attempt.on,
            verdict,
            phase=task.phase,
            purpose=attempt.purpose,
            seconds=task.seconds + task.loading_seconds,
            timeout=task.limit.seconds,
            fingerprint=self.bench.record_fingerprint(),
            clean=task.clean,
            speculative=attempt.speculative,
            variant=attempt.request.variant,
            set_aside=set_aside,
        )

    def _judge(self, attempt: Attempt) -> tuple[Verdict, str]:
        """The verdict, and the reason if it is not to be believed."""
        task, verdict = attempt.task, attempt.task.verdict
        self._review()
        if task.lost:
            self._losses[attempt.on] += 1
            lost = Verdict(Status.INVALID, "the process that it was forked from died", "invalid: lost worker")
            return lost, "" if self._losses[attempt.on] >= _LOSSES_TO_BLAME_THE_TRIAL else "its worker was lost"
        if verdict is None:
            reason = KILLED if attempt.killed else CANCELLED
            return Verdict(Status.INVALID, reason, "invalid: skipped"), reason
        if variants.looks_at_calls(attempt.request.variant):
            return replace(verdict, sites=shadowing.rows_of(task.progress, verdict)), ""
        if attempt.request.variant == variants.SANITIZE:
            return verdict, ""
        verdict = self._with_compile_facts(verdict, task)
        if verdict.status in (Status.TIMEOUT, Status.OUT_OF_MEMORY) and not attempt.alone:
            return verdict, RETRY_ALONE
        if verdict.status == Status.TIMEOUT and task.limit.compiling and attempt.on not in self._hurried:
            return verdict, RETRY_LONGER
        if verdict.values and attempt.request.variant.startswith("sizes"):
            return spread.not_finite(verdict) or Verdict(Status.INVALID, "there is no baseline at these sizes"), ""
        if verdict.values is None or verdict.status != Status.PASS:
            return verdict, ""
        if broken := spread.not_finite(verdict):
            return broken, ""
        if runs := spread.sample(self._baseline_values):
            traits = self.session.state.traits
            return spread.judge(verdict, runs, traits.get("atol"), traits.get("rtol")), ""
        return verdict, "the baseline's spread was not known yet" if attempt.on and self._baseline_gives_values else ""

    def _with_compile_facts(self, verdict: Verdict, task: Task) -> Verdict:
        state = self.session.state
        facts = verdict.compile = task.answer.get("compile", {})
        if verdict.status.failed and "reads" in task.answer:
            read = set(task.answer["reads"])
            verdict.reads = [change.id for change in state.changes if change.target.partition("[")[0] in read]
        should_compile = self._baseline_compiles or (state.traits["compiles"] and state.traits["has_reference"])
        if (
            state.traits["compiles"]
            and not should_compile
            and verdict.status == Status.PASS
            and not facts.get("graphs")
        ):
            self.bench.note("Dynamo made no graph of the test, so nothing that Inductor does is being tried.")
        lost = facts.get("fallbacks") or (
            ["no graph was compiled"] if should_compile and not facts.get("graphs") else []
        )
        if verdict.status != Status.PASS or not lost or state.options.allow_fallback:
            return verdict
        reason = f"it passed, but ran eagerly: {lost[0]} (--allow-fallback accepts that)"
        return replace(verdict, status=Status.INVALID, detail=reason, signature="invalid: compilation lost")

    def _assign_gpu(self, task: Task) -> None:
        state, variables = self.session.state, task.job.setdefault("environment", {})
        count = state.options.gpus_per_trial or 1
        chosen = ":" in state.traits["device"].split(" ")[0] or _GPUS in task.environment | variables
        if len(self._gpus) > 1 and not chosen:
            given = (other.task.job["environment"].get(_GPUS, "") for other in self.attempts)
            busy = Counter(",".join(given).split(","))
            variables[_GPUS] = ",".join(sorted(self._gpus, key=busy.__getitem__)[:count])

    def _review(self) -> None:
        """Keep up with what the recorded trials say about limits and baselines."""
        history = self.session.history
        self.reading.update()
        if self._revision != history.revision:
            self._revision, self._reviewed = history.revision, 0
            self._slowest: float | None = None
            self._slowest_gate = 0.0
            self._hurried: set[int] = set()
            self._crowded: set[int] = set()
            self._baseline_values: list[list[float]] = []
            self._baseline_compiles = False
            self._saw_values, self._valueless_baselines = False, 0
        unseen = islice(reversed(history.trials.values()), len(history.trials) - self._reviewed)
        for trial in reversed(list(unseen)):
            if self.reading.is_current(trial):
                self._take_in(trial)
        self._reviewed = len(history.trials)

    @property
    def _baseline_gives_values(self) -> bool:
        """A baseline that keeps failing has no spread, and then any finite value passes."""
        return self._valueless_baselines <= 1 + 2 * len(self._baseline_values)

    def _take_in(self, trial: Trial) -> None:
        verdict = trial.verdict
        if variants.looks_at_calls(trial.variant) or trial.variant in (variants.SPEED, variants.SANITIZE):
            return
        if trial.purpose == "gate" and verdict.status == Status.PASS:
            self._slowest_gate = max(self._slowest_gate, trial.seconds)
        if verdict.status in (Status.PASS, Status.WRONG_RESULT, Status.WRONG_GRADIENT, Status.SLOW):
            self._slowest = max(self._slowest or 0.0, trial.seconds)
        if trial.set_aside == RETRY_LONGER:
            self._hurried.add(trial.on)
        if trial.set_aside in (RETRY_LONGER, RETRY_ALONE):
            self._crowded.add(trial.on)
        self._saw_values |= verdict.values is not None
        if not (trial.on or trial.set_aside or trial.variant):
            self._baseline_compiles |= bool(verdict.compile.get("graphs")) or (
                verdict.status == Status.COMPILE_ERROR and bool(verdict.compile)
            )
            if verdict.values is not None and verdict.status == Status.PASS:
                self._baseline_values.append(verdict.values)
            else:
                self._valueless_baselines += 1


def _trials_in(request: Request) -> int:
    return request.on.bit_count() if request.purpose == MUTANTS else 1
