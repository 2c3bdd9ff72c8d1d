"""The jobs that a loaded hunt file can do."""

import copy
import dataclasses
import importlib
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kbisect.changes import inventory
from kbisect.changes.applying import AppliedChanges
from kbisect.changes.configs import resolve
from kbisect.changes.gathering import gather
from kbisect.errors import UsageError, name_some
from kbisect.execution.instance import (
    ModelInstance,
    as_dtype,
    autocast_of,
    build_model,
    device_in_words,
    seed_everything,
)
from kbisect.execution.judging import Judge, warnings_in
from kbisect.execution.lockstep import Lockstep
from kbisect.execution.observing import observe, plain_call, wait_for_device
from kbisect.execution.onlooker import nested, onlooker_of
from kbisect.execution.programs import run_program
from kbisect.execution.random_swaps import RandomSwaps
from kbisect.execution.swapping import Swapping
from kbisect.model import spread
from kbisect.model.changes import Flag, Patch, Patcher, Replace
from kbisect.model.declaration import Hunt
from kbisect.model.options import Options
from kbisect.model.scripts import Framing
from kbisect.model.trial import UNSTABLE_REFERENCE, Status, Verdict
from kbisect.oracle.leaves import flatten
from kbisect.oracle.rules import Criteria
from kbisect.oracle.suites import GIVEN
from kbisect.oracle.tape import BACKWARD, PartedError
from kbisect.oracle.timing import race, timer_of
from kbisect.process.jobs import Calibrate, Calibration, Description, Interposed, RunTrial, Worker
from kbisect.process.messages import Note
from kbisect.process.reporter import Reporter
from kbisect.wire import Tagged
from kbisect.workloads.hunt_file import compiling
from kbisect.workloads.hunt_file.answers import as_output, verdict_of_answer
from kbisect.workloads.hunt_file.baseline_timer import BaselineDiedError, BaselineTimer, Timeable
from kbisect.workloads.hunt_file.repro import model_script

Run = Callable[[], object]


class _TestInstance(ModelInstance):
    def seed_call(self) -> None:
        seed_everything(self.hunt.seed)


class LoadedHunt(Timeable, Swapping):
    def __init__(self, hunt: Hunt, path: Path, options: Options) -> None:
        gathered = gather(list(hunt.changes), options)
        given: dict[str, Any] = {"device": options.device, "seed": options.seed, "dtype": options.dtype}
        given["compile"] = True if options.compile and not hunt.compiles else None
        given = {name: value for name, value in given.items() if value is not None}
        self.hunt = hunt = dataclasses.replace(hunt, changes=gathered.changes, **given).sized({})
        self.options, self.traits = options, gathered.traits
        self.hunt_file, self.folder = str(path), path.parent
        # Checked before the slow setup, and imported once for all trials.
        for change in hunt.changes:
            if isinstance(change, Flag):
                resolve(change.dotted_name)
        if hunt.compiles:
            compiling.import_compiler()
        if hunt.optimizer:
            importlib.import_module("torch._dynamo")  # or each optimizer would
        if hunt.judges_gradients:
            importlib.import_module("torch.fx.experimental.symbolic_shapes")  # or each backward would
        seed_everything(hunt.seed)
        self.shared = (hunt.setup(),) if hunt.setup else ()

    @property
    def criteria(self) -> Criteria:
        return Judge.of(Path(), self.options, self.hunt.atol, self.hunt.rtol, uses_suites=False).criteria

    @property
    def picks(self) -> dict[str, Callable[..., Any]]:
        picks = {name: pick for name in ("outputs", "loss") if (pick := getattr(self.hunt, name))}
        return picks if self.hunt.generate is None else {}

    @property
    def judges_gradients(self) -> bool:
        return self.hunt.judges_gradients

    def apply_settings(self, on: list[str]) -> None:
        AppliedChanges(self.hunt.changes, on).apply_before_build()

    def adapt(self, worker: Worker) -> None:
        self.hunt = self.hunt.sized(worker.job.sizes)

    def describe(self, worker: Worker) -> Description:
        hunt, cures = self.hunt, self.options.cure
        if not (hunt.changes or hunt.compiles or self.options.may_lack_changes):
            raise UsageError("The hunt has no changes. List some in changes=, or set compile=True.")
        device_in_words(hunt.device)
        as_dtype(hunt.dtype, "dtype=")
        autocast_of(hunt, "cpu")
        worker.reporter.phase("build")
        has_sites = any(isinstance(change, Replace) for change in hunt.changes)
        model = build_model(hunt, self.shared) if has_sites or (cures and hunt.model) else None
        if hunt.model and any(isinstance(change, Patcher) for change in hunt.changes):
            model = ModelInstance.build(hunt, self.shared).model  # on its device, which a patcher may go by
        backend = hunt.compile.get("backend", "inductor") if isinstance(hunt.compile, dict) else "inductor"
        traits = dataclasses.replace(
            self.traits,
            device=device_in_words(hunt.device),
            compiles=hunt.compiles,
            warms_up=hunt.compiles and backend == "inductor" and not torch.cuda.is_initialized(),
            children=compiling.compilable_parts(model) if cures and hunt.compiles else {},
            has_reference=hunt.model is not None,
            calibrates=self.criteria.is_calibrated,
            patchers=[change.id for change in hunt.changes if isinstance(change, Patcher)],
            sizes=dict(hunt.sizes),
            **{name: getattr(hunt, name) for name in ("timeout", "atol", "rtol", "slower_than")},
        )
        watched = [
            self.folder / path if (self.folder / path).exists() else Path(path).absolute() for path in hunt.watch
        ]
        for path in watched:
            if not path.exists():
                raise UsageError(f"watch= names {path}, which does not exist.")
        infos = inventory.describe(hunt.changes, model, self.folder)
        targets = Counter(info.target for info in infos)
        same = [
            each.id
            for each in infos
            if each.kind == "flag" and each.value == each.default and targets[each.target] == 1
        ]
        if same and not (cures or self.options.fuzz):
            worker.reporter.send(Note(f"{name_some(same)} changes nothing: the flag has that value anyway."))
        return Description(infos, Tagged(traits), list(map(str, watched)))

    def reference(self, worker: Worker) -> str:
        instance, judge = self._untouched_instance(worker.reporter), self._judge(worker)
        judge.enter = lambda phase: worker.reporter.phase(phase if phase == "compare" else "reference")
        judge.record(instance)
        return "cuda" if torch.cuda.is_initialized() else instance.device_type

    def calibrate(self, job: Calibrate, worker: Worker) -> Calibration:
        with suppress(PartedError):  # an onlooker has seen enough
            return self._judge(worker).calibrate(self._untouched_instance(worker.reporter), job.whole, job.flip)
        return Calibration()

    def trial(self, job: RunTrial, worker: Worker) -> Verdict:
        hunt, reporter = self.hunt, worker.reporter
        baseline = (
            BaselineTimer(worker, job.warm_up) if job.is_timed or (hunt.slower_than and job.parts is None) else None
        )
        compiles = hunt.compiles and job.parts != []
        eager, left_off = self._judge_draws_eagerly(job, worker) if compiles else (Verdict(Status.PASS), set())
        if eager.status != Status.PASS:
            return eager
        applied = AppliedChanges(hunt.changes, [change for change in job.on if change not in left_off])
        applied.binds_pieces = job.binds_pieces
        compiling.report_compile_phases(reporter)
        reporter.phase("build")

        def finish(verdict: Verdict, run: Run) -> Verdict:
            if baseline and verdict.status == Status.PASS:
                with applied.patches():
                    verdict = self._race(verdict, baseline, run, reporter, job)
            return dataclasses.replace(verdict, idle=applied.idle)

        if not hunt.test:
            verdict = self._try_model(job, applied, worker, finish)
            for warning in warnings_in(verdict.suites):
                reporter.send(Note(warning))
            return verdict
        is_followed = job.keeps_step and worker.reference.exists()
        verdict = finish(*(self._follow_test if is_followed else self._try_test)(job, applied, worker))
        if hunt.compiles and not job.on and verdict.status == Status.PASS and not compiling.has_made_a_graph():
            reporter.send(Note("Dynamo made no graph of the test, so nothing that Inductor does is being tried."))
        if verdict.values and job.sizes:
            verdict = spread.not_finite(verdict) or Verdict(Status.INVALID, "there is no baseline at these sizes")
            verdict.values = None
        return verdict

    def interposed(self, job: Interposed, worker: Worker) -> Verdict:
        hunt, interposition = self.hunt, job.interposition(worker)
        applied = AppliedChanges(hunt.changes, job.on, interposition.interpose)
        worker.reporter.phase("build")
        applied.apply_before_build(has_model=hunt.model is not None)
        with applied.patches():
            instance = self._test_instance(False) if hunt.test else ModelInstance.build(hunt, self.shared)
        if hunt.model:
            applied.apply_to(instance.model)
        interposition.model, autocast = instance.model, partial(autocast_of, hunt, instance.device_type)
        worker.reporter.phase("run")
        with applied.patches(), interposition.running(applied.lifted):
            instance.seed_call()
            if hunt.is_one_call:
                with torch.set_grad_enabled(hunt.judges_gradients), autocast():
                    flatten(instance.outputs_of(instance.model), "output", drains=True)
            else:
                run_program(instance, instance.model, autocast)
        return interposition.verdict

    def model_script(self, framing: Framing, cwd: str | None, atol: float) -> str | None:
        return model_script(self.hunt, self.shared, self.hunt_file, framing, cwd, atol)

    def untouched(self) -> Run:
        if self.hunt.test:
            return self.prepared_test(self.hunt.compile)
        instance = ModelInstance.build(self.hunt, self.shared)
        return plain_call(instance, self._compiled(instance.model))

    def _compiled(self, model: Any) -> Any:
        if self.hunt.compiles and self.hunt.generate is not None:  # generate calls the model itself
            compiling.compile_parts(model, [""], self.hunt.compile)
            return model
        return compiling.compiled(model, self.hunt.compile)

    def _judge(self, worker: Worker) -> Judge:
        uses_suites = self.options.suites or self.options.strict
        judge = Judge.of(worker.reference, self.options, self.hunt.atol, self.hunt.rtol, uses_suites)
        judge.note = lambda text: worker.reporter.send(Note(text))
        judge.onlooker = onlooker_of(worker)
        return judge

    def _untouched_instance(self, reporter: Reporter) -> ModelInstance:
        reporter.phase("build")
        instance = self._test_instance(False) if self.hunt.test else ModelInstance.build(self.hunt, self.shared)
        reporter.phase("reference")
        return instance

    def _test_instance(self, compile_with: bool | dict[str, Any]) -> ModelInstance:
        test = self.prepared_test(compile_with)
        return _TestInstance(self.hunt, self.shared, lambda: as_output(test()))

    def _trial_judge(self, applied: AppliedChanges, worker: Worker, compiles: bool) -> tuple[Judge, RandomSwaps | None]:
        """Before any change is applied."""
        judge, reporter = self._judge(worker), worker.reporter
        judge.enter, judge.scope, judge.lifted = reporter.phase, applied.patches, partial(applied.lifted, False)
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

    def _judge_draws_eagerly(self, job: RunTrial, worker: Worker) -> tuple[Verdict, set[str]]:
        """No swap can be judged inside a graph. Returns those that must stay out of it, since they draw otherwise."""
        others = {change.id for change in self.hunt.changes if not isinstance(change, Replace | Patch | Patcher)}
        applied = AppliedChanges(self.hunt.changes, [each for each in job.on if each not in others])
        if others.issuperset(job.on) or not (worker.reference.exists() and self._judge(worker).given.observed.draws):
            return Verdict(Status.PASS), set()
        judge, swaps = self._trial_judge(applied, worker, compiles=False)
        judge.onlooker = None
        applied.apply_before_build(has_model=not self.hunt.test)
        with applied.patches():
            shared = copy.deepcopy(self.shared)
            instance = self._test_instance(False) if self.hunt.test else ModelInstance.build(self.hunt, shared)
        applied.apply_to(None if self.hunt.test else instance.model)
        verdict = judge.judge_given(instance, instance.model)[0]
        return (verdict, swaps.found) if swaps and swaps.found else (Verdict(Status.PASS), set())

    def _follow_test(self, job: RunTrial, applied: AppliedChanges, worker: Worker) -> tuple[Verdict, Run]:
        compile_with = False if job.parts == [] else self.hunt.compile
        judge, _ = self._trial_judge(applied, worker, compile_with is not False)
        applied.apply_before_build(has_model=False)
        instance = self._test_instance(compile_with)
        return judge.judge_given(instance, instance.model)[0], instance.model

    def _try_model(
        self, job: RunTrial, applied: AppliedChanges, worker: Worker, finish: Callable[[Verdict, Run], Verdict]
    ) -> Verdict:
        hunt, reporter = self.hunt, worker.reporter
        judge, _ = self._trial_judge(applied, worker, hunt.compiles and job.parts != [])
        applied.apply_before_build()
        with applied.patches():
            if self.options.fuzz is not None and job.on:
                reporter.phase("reference")  # a flag can break eager too, and that is another kind of bug
                eager = ModelInstance.build(hunt, copy.deepcopy(self.shared))
                observe(eager, eager.model)
                reporter.phase("build")
            instance = ModelInstance.build(hunt, self.shared)
        applied.apply_to(instance.model)
        if job.parts is not None:
            compiling.compile_parts(instance.model, job.parts, hunt.compile)
        call = instance.model if job.parts is not None else self._compiled(instance.model)
        is_reference_again = not job.on and (job.parts == [] or not hunt.compiles)
        # Calibration cannot tell rounding from a difference between two runs, and would make room for both.
        judge.criteria = dataclasses.replace(judge.criteria, by_dtype=is_reference_again)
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
        if verdict.status != Status.PASS and is_reference_again:
            reason = f"The reference disagrees with itself from run to run: {verdict.detail}"
            return Verdict(Status.INVALID, reason, UNSTABLE_REFERENCE, mismatch=verdict.mismatch)
        if verdict.status.failed and unlike:
            verdict.detail += f". The changes also altered {unlike} before the call"
        if verdict.status == Status.PASS and judge.uses_suites:
            instance.load(GIVEN)
        verdict = finish(verdict, plain_call(instance, call))
        if is_reference_again:
            return verdict
        return judge.judge_advisory(verdict, instance, lambda: call, reporter, self.options.strict)

    def _try_test(self, job: RunTrial, applied: AppliedChanges, worker: Worker) -> tuple[Verdict, Run]:
        reporter, lockstep = worker.reporter, Lockstep()
        applied.apply_before_build(has_model=False)
        test = self.prepared_test(self.hunt.compile)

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
        if (eager := outcome(self.prepared_test(False), "reference")).status != Status.PASS:
            return eager, test
        verdict = outcome(test, "run")
        if eager.values and verdict.values:
            verdict = spread.not_finite(verdict) or spread.judge(
                verdict, [eager.values] * 2, self.hunt.atol, self.hunt.rtol
            )
        return dataclasses.replace(verdict, values=None), test

    def prepared_test(self, compile_with: bool | dict[str, Any]) -> Run:
        hunt = self.hunt
        assert hunt.test is not None
        if hunt.device:
            torch.set_default_device(hunt.device)
        if dtype := as_dtype(hunt.dtype, "dtype="):
            torch.set_default_dtype(dtype)
        test = compiling.compiled(hunt.test, compile_with)
        seed_everything(hunt.seed)

        def run() -> object:
            with autocast_of(hunt, torch.device(hunt.device or "cpu").type):
                return test(*self.shared)

        return run

    def _race(self, verdict: Verdict, baseline: BaselineTimer, run: Run, reporter: Reporter, job: RunTrial) -> Verdict:
        limit = self.hunt.slower_than or 1.0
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
