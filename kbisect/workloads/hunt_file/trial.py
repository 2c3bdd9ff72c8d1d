"""One trial of a hunt file: its changes are turned on, and its model or its test is run and judged."""

import copy
import dataclasses
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import cast

from kbisect.changes.applying import AppliedChanges
from kbisect.changes.configs import resolve
from kbisect.execution.instance import ModelInstance
from kbisect.execution.judging import Judge, warnings_in
from kbisect.execution.lockstep import Lockstep
from kbisect.execution.observing import observe, plain_call, wait_for_device
from kbisect.execution.onlooker import nested
from kbisect.execution.random_swaps import RandomSwaps
from kbisect.model import spread
from kbisect.model.changes import Patch, Patcher, Replace
from kbisect.model.rows import Steps
from kbisect.model.trial import Status, Verdict
from kbisect.oracle.suites import GIVEN
from kbisect.oracle.tape import BACKWARD
from kbisect.oracle.timing import race, timer_of
from kbisect.process.jobs import RunTrial, Worker
from kbisect.process.messages import Note
from kbisect.workloads.hunt_file import compiling
from kbisect.workloads.hunt_file.answers import verdict_of_answer
from kbisect.workloads.hunt_file.baseline_timer import BaselineDiedError, BaselineTimer
from kbisect.workloads.hunt_file.building import Builder, Run


class HuntTrial:
    def __init__(self, build: Builder, job: RunTrial, worker: Worker) -> None:
        self.build, self.job, self.worker = build, job, worker
        self.hunt, self.options = build.hunt, build.options
        self.compiles = self.hunt.compiles and job.parts != []
        self._settings = {each.id for each in self.hunt.changes if not isinstance(each, Replace | Patch | Patcher)}

    def run(self) -> Verdict:
        job, worker, hunt, reporter = self.job, self.worker, self.hunt, self.worker.reporter
        baseline = (
            BaselineTimer(worker, job.warm_up) if job.is_timed or (hunt.slower_than and job.parts is None) else None
        )
        eager, left_off = self._judge_draws_eagerly() if self.compiles else (Verdict(Status.PASS), set())
        if eager.status != Status.PASS:
            return eager
        applied = AppliedChanges(hunt.changes, [change for change in job.on if change not in left_off])
        applied.binds_pieces = job.binds_pieces
        compiling.report_compile_phases(reporter)
        reporter.phase("build")

        def finish(verdict: Verdict, run: Run) -> Verdict:
            if baseline and verdict.status == Status.PASS:
                with applied.patches():
                    verdict = self._race(verdict, baseline, run)
            return dataclasses.replace(verdict, idle=applied.idle)

        if not hunt.test:
            verdict = self._try_model(applied, finish)
            for warning in warnings_in(verdict.suites):
                reporter.send(Note(warning))
            return verdict
        is_followed = job.keeps_step and worker.reference.exists()
        verdict = finish(*(self._follow_test if is_followed else self._try_test)(applied))
        if hunt.compiles and not job.on and verdict.status == Status.PASS and not compiling.has_made_a_graph():
            reporter.send(Note("Dynamo made no graph of the test, so nothing that Inductor does is being tried."))
        if verdict.values and job.sizes:
            verdict = spread.not_finite(verdict) or Verdict(Status.INVALID, "there is no baseline at these sizes")
            verdict.values = None
        return verdict

    def _trial_judge(self, applied: AppliedChanges, compiles: bool) -> tuple[Judge, RandomSwaps | None]:
        """Before any change is applied."""
        judge, reporter = self.build.judge(self.worker), self.worker.reporter
        judge.enter, judge.scope, judge.lifted = reporter.phase, applied.patches, partial(applied.lifted, False)
        has_swaps = bool(set(self.job.on).difference(self._settings))
        judge.criteria = dataclasses.replace(judge.criteria, allows_autocast=has_swaps)
        if compiles and judge.given.observed.draws:
            _draw_as_eager_does()
        swaps = None
        if judge.given.observed.draws and not compiles:
            has_backward = self.hunt.judges_gradients or judge.given.tape.has(BACKWARD)
            swaps = RandomSwaps(lambda: judge.running, reporter, has_backward)
        applied.around = nested(
            judge.onlooker.around if judge.onlooker and not compiles else None, swaps.around if swaps else None
        )
        return judge, swaps

    def _judge_draws_eagerly(self) -> tuple[Verdict, set[str]]:
        """No swap can be judged inside a graph. Returns those that must stay out of it, since they draw otherwise."""
        job, worker = self.job, self.worker
        others = self._settings
        applied = AppliedChanges(self.hunt.changes, [each for each in job.on if each not in others])
        has_swaps = not others.issuperset(job.on)
        if not (has_swaps and worker.reference.exists() and self.build.judge(worker).given.observed.draws):
            return Verdict(Status.PASS), set()
        judge, swaps = self._trial_judge(applied, compiles=False)
        judge.onlooker = None
        applied.apply_before_build(has_model=not self.hunt.test)
        with applied.patches():
            shared = copy.deepcopy(self.build.shared)
            instance = self.build.test_instance(False) if self.hunt.test else ModelInstance.build(self.hunt, shared)
        applied.apply_to(None if self.hunt.test else instance.model)
        verdict = judge.judge_given(instance, instance.model)[0]
        return (verdict, swaps.found) if swaps and swaps.found else (Verdict(Status.PASS), set())

    def _follow_test(self, applied: AppliedChanges) -> tuple[Verdict, Run]:
        judge, _ = self._trial_judge(applied, self.compiles)
        applied.apply_before_build(has_model=False)
        instance = self.build.test_instance(self.hunt.compile if self.compiles else False)
        return judge.judge_given(instance, instance.model)[0], instance.model

    def _try_model(self, applied: AppliedChanges, finish: Callable[[Verdict, Run], Verdict]) -> Verdict:
        job, hunt, reporter = self.job, self.hunt, self.worker.reporter
        judge, _ = self._trial_judge(applied, self.compiles)
        applied.apply_before_build()
        with applied.patches():
            if self.options.fuzz is not None and job.on:
                reporter.phase("reference")  # a flag can break eager too, and that is another kind of bug
                eager = ModelInstance.build(hunt, copy.deepcopy(self.build.shared))
                observe(eager, eager.model)
                reporter.phase("build")
            instance = self.build.model_instance()
        applied.apply_to(instance.model)
        if job.parts is not None:
            compiling.compile_parts(instance.model, job.parts, hunt.compile)
        call = instance.model if job.parts is not None else self.build.compiled(instance.model)
        is_reference_again = not job.on and not self.compiles
        # Calibration cannot tell rounding from a difference between two runs, and would make room for both.
        judge.criteria = dataclasses.replace(judge.criteria, is_repeat=is_reference_again)
        verdict, observed = judge.judge_given(instance, call)
        if job.measures and observed:
            verdict.report = judge.given.absolute_errors(observed)
        before = judge.given.observed.before.items() if observed else ()
        unlike = next((name for name, value in before if observed and observed.before.get(name) != value), None)
        del observed
        if unlike and not applied.may_alter_the_build:
            reason = (
                f"{unlike} differs from the reference's before the call. Seed whatever makes it, or make it in setup=."
            )
            return Verdict(Status.INVALID, reason, "invalid: unseeded build")
        if verdict.status == Status.PASS and not (is_reference_again and judge.uses_suites):
            reporter.restart_clock()
            if failure := judge.judge_others(instance, lambda: call, advisory=False):
                verdict = dataclasses.replace(failure, report=verdict.report)
            calls = sum(row["status"] == Status.PASS for row in judge.rows)
            verdict.judged = cast(Steps, {name: cast(int, count) * calls for name, count in verdict.judged.items()})
        if verdict.status != Status.PASS and is_reference_again:
            return verdict.of_the_reference_again()
        if verdict.status.failed and unlike:
            verdict.detail += f". The changes also altered {unlike} before the call"
        if verdict.status == Status.PASS and judge.uses_suites:
            instance.load(GIVEN)
        verdict = finish(verdict, plain_call(instance, call))
        if is_reference_again:
            return verdict
        return judge.judge_advisory(verdict, instance, lambda: call, reporter, self.options.strict)

    def _try_test(self, applied: AppliedChanges) -> tuple[Verdict, Run]:
        job, reporter, lockstep = self.job, self.worker.reporter, Lockstep()
        applied.apply_before_build(has_model=False)
        test = self.build.prepared_test(self.hunt.compile)

        def outcome(run: Run, phase: str) -> Verdict:
            reporter.phase(phase)
            with applied.patches(), lockstep.steps(None, meets_calls=True) if job.counts_steps else nullcontext():
                answer = run()
                wait_for_device()
            return dataclasses.replace(verdict_of_answer(answer), steps=lockstep.counts if job.counts_steps else {})

        if self.options.fuzz is None:
            return outcome(test, "run"), test
        # A fuzz always compares with eager, and never with a baseline that was itself compiled.
        _draw_as_eager_does()
        if (eager := outcome(self.build.prepared_test(False), "reference")).status != Status.PASS:
            return eager, test
        verdict = outcome(test, "run")
        if eager.values and verdict.values:
            verdict = spread.not_finite(verdict) or spread.judge(
                verdict, [eager.values] * 2, self.hunt.atol, self.hunt.rtol
            )
        return dataclasses.replace(verdict, values=None), test

    def _race(self, verdict: Verdict, baseline: BaselineTimer, run: Run) -> Verdict:
        job, reporter, limit = self.job, self.worker.reporter, self.hunt.slower_than or 1.0
        reporter.phase("run")
        reporter.sampling = False
        try:
            times = race(baseline.timer(), timer_of(run, job.warm_up), limit, job.rounds)
        except BaselineDiedError:
            return Verdict(
                Status.INVALID, "the untouched workload that it was timed against died", "invalid: no baseline"
            )
        finally:
            reporter.sampling = True
        if not self.hunt.slower_than:
            return dataclasses.replace(verdict, report=verdict.report | times.report)
        low, high = times.bounds
        detail = (
            f"{times.ratio:.2f} times as long as with no change on ({low:.2f} to {high:.2f}); the limit is {limit:g}"
        )
        # Only when the whole interval is over the limit: a hunt must not chase noise.
        status = Status.SLOW if low > limit else Status.PASS
        return Verdict(status, detail, margin=times.ratio / limit, values=verdict.values)


def _draw_as_eager_does() -> None:
    resolve("torch._inductor.config.fallback_random").set(True)
