"""One trial of a hunt file: its changes are turned on, and its model or its test is built, run and judged."""

import copy
import dataclasses
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, cast

import numpy as np
import torch

from kbisect.changes.declared import DeclaredChanges
from kbisect.changes.flags import resolve
from kbisect.execution.calls import RandomSwaps
from kbisect.execution.driver import Driver, draw_as_eager_does
from kbisect.execution.instance import ModelInstance, as_dtype, autocast_of, seed_everything
from kbisect.execution.lockstep import Lockstep
from kbisect.execution.observation import observe, plain_call, wait_for_device
from kbisect.execution.runner import SuiteRunner, warnings_in
from kbisect.instrument import internals
from kbisect.instrument.compiler import around_each_compile
from kbisect.model import spread
from kbisect.model.changes import Patch, Patcher, Replace
from kbisect.model.declaration import Hunt
from kbisect.model.options import Options
from kbisect.model.spread import MAX_VALUES, as_value
from kbisect.model.trial import Status, Steps, Verdict
from kbisect.oracle.suites import GIVEN
from kbisect.oracle.tape import BACKWARD
from kbisect.oracle.timing import race, timer_of
from kbisect.process.jobs import RunTrial, Worker
from kbisect.process.messages import Note, Reporter
from kbisect.workloads.hunt_file.baseline_timer import BaselineDiedError, BaselineTimer

Run = Callable[[], object]


class _TestInstance(ModelInstance):
    def seed_call(self) -> None:
        seed_everything(self.hunt.seed)


@dataclasses.dataclass
class Builder:
    hunt: Hunt
    shared: tuple[Any, ...]  # what setup= made
    options: Options

    def model_instance(self) -> ModelInstance:
        return ModelInstance.build(self.hunt, self.shared)

    def eager_instance(self) -> ModelInstance:
        return self.test_instance(False) if self.hunt.test else self.model_instance()

    def compiled(self, model: Any) -> Any:
        if self.hunt.compiles and self.hunt.generate is not None:  # generate calls the model itself
            compile_parts(model, [""], self.hunt.compile)
            return model
        return compiled(model, self.hunt.compile)

    def suites(self, worker: Worker) -> SuiteRunner:
        uses_suites = self.options.suites or self.options.strict
        suites = SuiteRunner.of(worker.reference, self.options, self.hunt.atol, self.hunt.rtol, uses_suites)
        suites.driver = Driver.of(worker)
        if worker.job.writes_reference:
            suites.driver.on_phase = lambda name: worker.reporter.phase(name if name == "compare" else "reference")
        return suites

    def untouched_instance(self, reporter: Reporter) -> ModelInstance:
        reporter.phase("build")
        instance = self.eager_instance()
        reporter.phase("reference")
        return instance

    def test_instance(self, compile_with: bool | dict[str, Any]) -> ModelInstance:
        test = self.prepared_test(compile_with)
        return _TestInstance(self.hunt, self.shared, lambda: as_output(test()))

    def prepared_test(self, compile_with: bool | dict[str, Any]) -> Run:
        hunt = self.hunt
        assert hunt.test is not None
        if hunt.device:
            torch.set_default_device(hunt.device)
        if dtype := as_dtype(hunt.dtype, "dtype="):
            torch.set_default_dtype(dtype)
        test = compiled(hunt.test, compile_with)
        seed_everything(hunt.seed)

        def run() -> object:
            with autocast_of(hunt, torch.device(hunt.device or "cpu").type):
                return test(*self.shared)

        return run


def report_compile_phases(reporter: Reporter) -> None:
    outer: list[str] = []

    def start() -> None:
        outer.append(reporter.current_phase)
        reporter.phase("compile")

    def end() -> None:
        if outer:
            reporter.phase(outer.pop())

    around_each_compile(start, end)


def compiled(function: Callable[..., Any], arguments: bool | dict[str, Any]) -> Callable[..., Any]:
    if arguments is False:
        return function
    return torch.compile(function, **({} if arguments is True else arguments))


def compile_parts(model: Any, names: list[str], arguments: bool | dict[str, Any]) -> None:
    # Every part enters through the same few lines of torch, and must not use up their recompiles.
    for limit in (resolve(f"torch._dynamo.config.{each}recompile_limit") for each in ("", "accumulated_")):
        limit.set(limit.get() + len(names))
    for name in names:
        part = model.get_submodule(name)
        part.forward = compiled(_entry_to(part.forward), arguments)


def _entry_to(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a forward in a function of ours, since Dynamo does not start tracing in a frame of torch.nn's own."""
    return lambda *args, **kwargs: forward(*args, **kwargs)


def compilable_parts(model: Any) -> dict[str, list[str]]:
    """Returns, by module, its parts that can be compiled alone. A mere container stands for what it holds."""

    def parts(prefix: str, module: torch.nn.Module) -> list[str]:
        found = []
        for name, child in module.named_children():
            is_container = type(child).forward is torch.nn.Module.forward
            found += parts(f"{prefix}{name}.", child) if is_container else [prefix + name]
        return found

    modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
    return {name: found for name, module in modules if (found := parts(f"{name}." if name else "", module))}


def as_output(answer: Any) -> torch.Tensor | str:
    """Returns a test's answer as an output for the oracle: a tensor of its numbers, or else a text."""
    if not (verdict := verdict_of_answer(answer)).values:
        return verdict.detail or "no number"
    is_float = _array(answer).dtype.kind == "f"  # a Python float nearly always came out of a float32 tensor
    return torch.tensor(verdict.values, dtype=torch.float32 if is_float else torch.int64, device="cpu")


def _numbers(answer: Any) -> list[Any]:
    """Returns an answer's numbers, each in its own type, so that a count beside a loss stays an integer."""
    items = answer if isinstance(answer, list | tuple) else [answer]
    return [int(each) if isinstance(each, bool) else each for item in items for each in _array(item).ravel().tolist()]


def _array(answer: Any) -> np.ndarray[Any, Any]:
    def plain(item: Any) -> Any:
        return item.detach().tolist() if isinstance(item, torch.Tensor) else item

    try:
        return np.asarray([plain(item) for item in answer] if isinstance(answer, list | tuple) else plain(answer))
    except ValueError:
        return np.asarray(None)


def verdict_of_answer(answer: Any) -> Verdict:
    if answer is None:
        return Verdict(Status.PASS)
    array = _array(answer)
    if array.size and array.dtype.kind == "b":
        if array.all():
            return Verdict(Status.PASS)
        return Verdict(Status.WRONG_RESULT, "the test returned False", "wrong_result: false")
    if array.size > MAX_VALUES:
        reason = f"The test returned {array.size:,} numbers, and the limit is {MAX_VALUES:,}."
        return Verdict(Status.INVALID, f"{reason} Judge tensors with model=.", "invalid: too large")
    if array.size and array.dtype.kind in "fiu":
        return Verdict(Status.PASS, values=[as_value(each) for each in _numbers(answer)])
    reason = f"The test returned {answer!r:.60}. It must return None, a boolean, a float or a list of floats."
    return Verdict(Status.INVALID, reason, "invalid: unknown answer")


class HuntTrial:
    def __init__(self, build: Builder, job: RunTrial, worker: Worker) -> None:
        self.build, self.job, self.worker = build, job, worker
        self.hunt, self.options = build.hunt, build.options
        self.compiles = self.hunt.compiles and job.parts != []
        settings = {each.id for each in self.hunt.changes if not isinstance(each, Replace | Patch | Patcher)}
        self._swaps_on = [each for each in job.on if each not in settings]

    def run(self) -> Verdict:
        job, worker, hunt, reporter = self.job, self.worker, self.hunt, self.worker.reporter
        is_timed = job.is_timed or (hunt.slower_than and job.parts is None)
        baseline = BaselineTimer(worker, job.warm_up) if is_timed else None
        eager, left_off = self._judge_draws_eagerly() if self.compiles else (Verdict(Status.PASS), set())
        if eager.status != Status.PASS:
            return eager
        changes = DeclaredChanges(hunt.changes, [change for change in job.on if change not in left_off])
        changes.binds_pieces = job.binds_pieces
        report_compile_phases(reporter)
        reporter.phase("build")

        def finish(verdict: Verdict, run: Run) -> Verdict:
            if baseline and verdict.status == Status.PASS:
                with changes.board.applied():
                    verdict = self._race(verdict, baseline, run)
            return dataclasses.replace(verdict, idle=changes.idle)

        if not hunt.test:
            verdict = self._try_model(changes, finish)
            for warning in warnings_in(verdict.suites):
                reporter.send(Note(warning))
            return verdict
        is_followed = job.keeps_step and worker.reference.exists()
        verdict = finish(*(self._follow_test if is_followed else self._try_test)(changes))
        is_passing_baseline = not job.on and verdict.status == Status.PASS
        if hunt.compiles and is_passing_baseline and not internals.has_compiled():
            reporter.send(Note("Dynamo made no graph of the test, so nothing that Inductor does is being tried."))
        if verdict.values and job.sizes:
            verdict = spread.not_finite(verdict) or Verdict(Status.INVALID, "there is no baseline at these sizes")
            verdict.values = None
        return verdict

    def _suites_for(self, changes: DeclaredChanges, compiles: bool) -> tuple[SuiteRunner, RandomSwaps]:
        """Returns the runner of suites, and the watcher of swaps that draw. Call it before any change is applied."""
        suites = self.build.suites(self.worker)
        suites.driver.board = changes.board
        suites.criteria = dataclasses.replace(suites.criteria, allows_autocast=bool(self._swaps_on))
        swaps = RandomSwaps(suites.driver, self.hunt.judges_gradients or suites.given.tape.has(BACKWARD))
        if not compiles:
            suites.driver.watch_swaps(swaps.around if suites.given.result.observed.draws else None)
        elif suites.given.result.observed.draws:
            draw_as_eager_does()
        return suites, swaps

    def _judge_draws_eagerly(self) -> tuple[Verdict, set[str]]:
        """Judges eagerly the swaps that draw other random numbers, as no graph can. Returns their ids too."""
        worker, changes = self.worker, DeclaredChanges(self.hunt.changes, self._swaps_on)
        if not (self._swaps_on and worker.reference.exists() and self.build.suites(worker).given.result.observed.draws):
            return Verdict(Status.PASS), set()
        suites, swaps = self._suites_for(changes, compiles=False)
        suites.driver.focus = None
        changes.apply_before_build(has_model=not self.hunt.test)
        with changes.board.applied():
            shared = copy.deepcopy(self.build.shared)
            instance = self.build.test_instance(False) if self.hunt.test else ModelInstance.build(self.hunt, shared)
        changes.apply_to(None if self.hunt.test else instance.model)
        verdict = suites.judge_given(instance, instance.model)[0]
        return (verdict, swaps.found) if swaps.found else (Verdict(Status.PASS), set())

    def _follow_test(self, changes: DeclaredChanges) -> tuple[Verdict, Run]:
        suites, _ = self._suites_for(changes, self.compiles)
        changes.apply_before_build(has_model=False)
        instance = self.build.test_instance(self.hunt.compile if self.compiles else False)
        return suites.judge_given(instance, instance.model)[0], instance.model

    def _try_model(self, changes: DeclaredChanges, finish: Callable[[Verdict, Run], Verdict]) -> Verdict:
        job, hunt, reporter = self.job, self.hunt, self.worker.reporter
        suites, _ = self._suites_for(changes, self.compiles)
        changes.apply_before_build()
        with changes.board.applied():
            if self.options.fuzz is not None and job.on:
                reporter.phase("reference")  # a flag can break eager too, and that is another kind of bug
                eager = ModelInstance.build(hunt, copy.deepcopy(self.build.shared))
                observe(eager, eager.model)
                reporter.phase("build")
            instance = self.build.model_instance()
        changes.apply_to(instance.model)
        if job.parts is not None:
            compile_parts(instance.model, job.parts, hunt.compile)
        call = instance.model if job.parts is not None else self.build.compiled(instance.model)
        is_reference_again = not job.on and not self.compiles
        # Calibration cannot tell rounding from a difference between two runs, and would make room for both.
        suites.criteria = dataclasses.replace(suites.criteria, is_repeat=is_reference_again)
        verdict, observed = suites.judge_given(instance, call)
        if job.measures and observed:
            verdict.report = suites.given.result.absolute_errors(observed)
        before = suites.given.result.observed.before.items() if observed else ()
        unlike = next((name for name, value in before if observed and observed.before.get(name) != value), None)
        del observed
        if unlike and not changes.may_alter_the_build:
            reason = "differs from the reference's before the call. Seed whatever makes it, or make it in setup=."
            return Verdict(Status.INVALID, f"{unlike} {reason}", "invalid: unseeded build")
        if verdict.status == Status.PASS and not (is_reference_again and suites.uses_suites):
            reporter.restart_clock()
            if failure := suites.judge_others(instance, lambda: call, advisory=False):
                verdict = dataclasses.replace(failure, report=verdict.report)
            calls = sum(row["status"] == Status.PASS for row in suites.rows)
            verdict.judged = cast(Steps, {name: cast(int, count) * calls for name, count in verdict.judged.items()})
        if verdict.status != Status.PASS and is_reference_again:
            return verdict.of_the_reference_again()
        if verdict.status.failed and unlike:
            verdict.detail += f". The changes also altered {unlike} before the call"
        if verdict.status == Status.PASS and suites.uses_suites:
            instance.load(GIVEN)
        verdict = finish(verdict, plain_call(instance, call))
        if is_reference_again:
            return verdict
        return suites.judge_advisory(verdict, instance, lambda: call, reporter, self.options.strict)

    def _try_test(self, changes: DeclaredChanges) -> tuple[Verdict, Run]:
        job, reporter, lockstep = self.job, self.worker.reporter, Lockstep()
        changes.apply_before_build(has_model=False)
        test = self.build.prepared_test(self.hunt.compile)

        def outcome(run: Run, phase: str) -> Verdict:
            reporter.phase(phase)
            with changes.board.applied(), lockstep.steps(None, meets_calls=True) if job.counts_steps else nullcontext():
                answer = run()
                wait_for_device()
            return dataclasses.replace(verdict_of_answer(answer), steps=lockstep.counts if job.counts_steps else {})

        if self.options.fuzz is None:
            return outcome(test, "run"), test
        # A fuzz always compares with eager, and never with a baseline that was itself compiled.
        draw_as_eager_does()
        if (eager := outcome(self.build.prepared_test(False), "reference")).status != Status.PASS:
            return eager, test
        verdict = outcome(test, "run")
        if eager.values and verdict.values:
            runs = [eager.values] * 2  # as a baseline with no spread
            verdict = spread.not_finite(verdict) or spread.judge(verdict, runs, self.hunt.atol, self.hunt.rtol)
        return dataclasses.replace(verdict, values=None), test

    def _race(self, verdict: Verdict, baseline: BaselineTimer, run: Run) -> Verdict:
        job, reporter, limit = self.job, self.worker.reporter, self.hunt.slower_than or 1.0
        reporter.phase("run")
        reporter.sampling = False
        try:
            baseline.turn()  # the first one builds the model and warms it up
            times = race(baseline.turn, timer_of(run, job.warm_up), limit, job.rounds)
        except BaselineDiedError:
            reason = "the untouched workload that it was timed against died"
            return Verdict(Status.INVALID, reason, "invalid: no baseline")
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
