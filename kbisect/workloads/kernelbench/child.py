"""KernelBench solutions as a workload. Each is a change; a trial with it on swaps `Model` for its `ModelNew`."""

import copy
import fcntl
import os
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from kbisect.execution.instance import ModelInstance, as_dtype, device_in_words
from kbisect.execution.observation import plain_call, wait_for_device
from kbisect.execution.runner import SuiteRunner
from kbisect.instrument.errors import chain_of
from kbisect.model.changes import ChangeInfo
from kbisect.model.failures import verdict_of
from kbisect.model.options import Options
from kbisect.model.traits import Traits
from kbisect.model.trial import Report, Status, Verdict
from kbisect.oracle import timing
from kbisect.oracle.suites import GIVEN, Suite, randomise_parameters
from kbisect.process.jobs import Calibrate, Calibration, Description, Job, LoadedWorkload, RunTrial, Worker
from kbisect.wire import Tagged
from kbisect.workloads.kernelbench import profiles
from kbisect.workloads.kernelbench.problems import BenchProblem, choose_mode
from kbisect.workloads.kernelbench.subjects import IN_FLOAT32
from kbisect.workloads.kernelbench.weights import Substitution, WeightMap, copy_weights, match_weights

_SECONDS_BY_DEFAULT = 600.0
_SIDE_BY_SIDE = 4  # on a GPU, whose memory they share


class DeviceShare:
    """A job's hold on the device, shared or alone. The locks end with the process; the clock stops while it waits."""

    def __init__(self, worker: Worker, device: str) -> None:
        name = "" if device == "cpu" else os.environ.get("CUDA_VISIBLE_DEVICES", "").replace("/", "-")
        seats = 0 if device == "cpu" else _SIDE_BY_SIDE
        paths = [worker.scratch / f"device-{name}-{number}.lock" for number in range(2 + seats)]
        self._gate, self._use, *self._seats = (os.open(path, os.O_CREAT | os.O_RDWR) for path in paths)
        self._reporter = worker.reporter

    def share(self, then: str) -> None:
        self._take(fcntl.LOCK_SH, then)

    def have_alone(self, then: str) -> None:
        self._take(fcntl.LOCK_EX, then)

    def _take(self, how: int, then: str) -> None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._reporter.phase("waiting")
        fcntl.flock(self._use, fcntl.LOCK_UN)
        while self._seats:
            try:
                fcntl.flock(self._seats[0], fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._seats = []  # it keeps this seat until it ends
            except BlockingIOError:
                self._seats.append(self._seats.pop(0))
                time.sleep(0.02)
        # Whoever waits to be alone holds the gate, or newcomers would keep it waiting for ever.
        fcntl.flock(self._gate, fcntl.LOCK_EX)
        fcntl.flock(self._use, how)
        fcntl.flock(self._gate, fcntl.LOCK_UN)
        self._reporter.phase(then)


@dataclass
class Solution(ModelInstance):
    """An instance whose `model` is `ModelNew`, with the reference's weights."""

    # A second build, since a right solution may derive something from its weights as it is built or first called.
    with_random_parameters: Any = None
    weights: WeightMap = field(default_factory=WeightMap)
    _usual: Any = None

    def _reset(self, suite: Suite) -> None:
        self.model = self._usual = self._usual or self.model
        if suite.randomises_parameters:
            self.model = self.with_random_parameters
        else:
            super()._reset(suite)


@dataclass(kw_only=True)
class Repeat(Job[None]):
    """A job that only runs a solution a few times, for a profiler to watch."""

    def perform(self, worker: Worker) -> None:
        loaded = worker.workload_as(LoadedSolutions)
        problem = loaded.problem(self)
        solution = loaded.solution(problem, loaded.untouched(problem), loaded.kind_of(problem, self))
        run = plain_call(solution, solution.model)
        for _ in range(profiles.RUNS):
            run()
        wait_for_device()


class LoadedSolutions(LoadedWorkload):
    def __init__(self, solutions: dict[str, list[str]], options: Options, profiles: bool) -> None:
        self.solutions, self.options, self.profiles = solutions, options, profiles
        self._share: DeviceShare | None = None
        self.device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")

    def adapt(self, worker: Worker) -> None:
        if self.device != "cpu":  # the host's cores are busy building, and threads that wait for one spin
            torch.set_num_threads(min(2, torch.get_num_threads()))

    def describe(self, worker: Worker) -> Description:
        as_dtype(self.options.dtype, "--dtype")
        changes = [
            ChangeInfo(name, "solution", kernel=Path(problem).stem, target=problem, value=code, defined_at=(code, 1))
            for name, (problem, code) in self.solutions.items()
        ]
        traits = Traits(device=device_in_words(self.device), timeout=_SECONDS_BY_DEFAULT, has_reference=True)
        traits.calibrates = self.options.oracle == "calibrated"
        return Description(changes, Tagged(traits), sorted({path for pair in self.solutions.values() for path in pair}))

    def reference(self, worker: Worker) -> str:
        self._judge(worker).record(self._reference(worker))
        return self.device

    def calibrate(self, job: Calibrate, worker: Worker) -> Calibration:
        return self._judge(worker).calibrate(self._reference(worker), job.whole, job.flip, job.nudges)

    def trial(self, job: RunTrial, worker: Worker) -> Verdict:
        report: Report = {"compile_success": False, "notes": []}
        judge = self._judge(worker)
        # Between two runs, another job may have the device to itself.
        phase = worker.reporter.phase
        judge.driver.on_phase = lambda name: self._sharing(worker).share(name) if name == "run" else phase(name)
        try:
            verdict = self._evaluate(worker, judge, report)
        except (Exception, SystemExit) as error:
            verdict = verdict_of(chain_of(error))
            if not report["compile_success"] and verdict.status == Status.EXCEPTION:
                verdict.status = Status.COMPILE_ERROR
            report["compile_success"] &= verdict.status != Status.COMPILE_ERROR
            print(verdict.traceback)
        return replace(verdict, report=report, suites=verdict.suites or judge.rows)

    def _judge(self, worker: Worker) -> SuiteRunner:
        judge = SuiteRunner.of(worker.reference, self.options, None, None, uses_suites=True)
        judge.criteria = replace(judge.criteria, inputs_may_stay=True)
        return judge

    def _evaluate(self, worker: Worker, judge: SuiteRunner, report: Report) -> Verdict:
        job, reporter = worker.job, worker.reporter
        if len(job.on) != 1:
            return self._against_itself(self._reference(worker), judge, worker)
        os.environ["TORCH_EXTENSIONS_DIR"] = str(worker.folder / "extensions")  # solutions reuse each other's names
        if torch.version.hip and self.device != "cpu":
            arch = torch.cuda.get_device_properties(self.device).gcnArchName.partition(":")[0]
            os.environ.setdefault("PYTORCH_ROCM_ARCH", arch)
        if self.device == "cpu":  # where a build would disturb another's timing
            self._sharing(worker).share("build")
        reporter.phase("build")
        kind = self.kind_of(problem := self.problem(job), job)
        self._sharing(worker).share("reference")
        reference = self.untouched(problem)
        reporter.phase("build")
        report["inputs_type"] = str(problem.dtype).removeprefix("torch.")
        solution = self.solution(problem, reference, kind)
        report |= {"compile_success": True, "notes": solution.weights.notes}
        if solution.weights.left_over:
            judge.skipped["random parameters"] = "not all weights could be carried over"

        verdict, observed = judge.judge_given(solution, solution.model)
        report |= judge.given.result.absolute_errors(observed) if observed else {}
        del observed
        if verdict.status == Status.PASS:
            verdict = judge.judge_others(solution, lambda: solution.model, advisory=False) or verdict
        if verdict.status == Status.PASS:
            reporter.phase("run")
            solution.load(GIVEN)
            reference.args = solution.args
            report |= self._time(reference, solution, worker)
        if torch.cuda.is_initialized():
            report["peak_device_bytes"] = torch.cuda.max_memory_allocated()
        reference.args = ()
        verdict = replace(verdict, report=report)
        return judge.judge_advisory(verdict, solution, lambda: solution.model, reporter, self.options.strict)

    def _against_itself(self, reference: ModelInstance, judge: SuiteRunner, worker: Worker) -> Verdict:
        if worker.job.on:
            return Verdict(Status.INVALID, "solutions are judged one at a time", "invalid: several solutions")
        judge.criteria = replace(judge.criteria, is_repeat=True)
        return judge.judge_given(reference, reference.model)[0].of_the_reference_again()

    def _time(self, reference: ModelInstance, solution: Solution, worker: Worker) -> Report:
        self._sharing(worker).have_alone("timing")
        worker.reporter.sampling = False
        run = plain_call(solution, solution.model)
        race = timing.race(timing.timer_of(plain_call(reference, reference.model)), timing.timer_of(run), threshold=1.0)
        report = race.report
        if self.profiles:
            report |= profiles.profile(run, report["new_time_ms"], worker, Repeat())
        worker.reporter.sampling = True
        self._sharing(worker).share("run")
        return report

    def problem(self, job: Job[Any]) -> BenchProblem:
        path, options = job.subject.removesuffix(IN_FLOAT32), self.options
        as_kernelbench = options.oracle == "kernelbench" and options.precision in ("fp16", "bf16") and options.precision
        is_single = path != job.subject or options.oracle == "kernelbench"
        dtype = as_dtype(options.dtype or as_kernelbench or ("float32" if is_single else None), "--dtype")
        return BenchProblem(Path(path), self.device, dtype, options.seed or 0)

    def kind_of(self, problem: BenchProblem, job: Job[Any]) -> Any:
        return problem.load_solution(Path(self.solutions[job.on[0]][1]))

    def untouched(self, problem: BenchProblem) -> ModelInstance:
        instance = problem.instance()
        floats = [tensor.dtype for tensor in instance.input_tensors if tensor.is_floating_point()]
        problem.dtype = problem.dtype or next(iter(floats), None)
        if len(set(floats)) > 1:
            instance = problem.instance()
        instance.inputs_are_new = True
        instance.model.to(dtype=problem.dtype)
        return instance

    def solution(self, problem: BenchProblem, reference: ModelInstance, kind: Any) -> Solution:
        def build() -> torch.nn.Module:
            model = problem.build(kind).to(device=self.device, dtype=problem.dtype)
            choose_mode(model, like=reference.model)
            return model

        randomise_parameters(randomised := copy.deepcopy(reference.model))
        model, substitution = build(), Substitution(reference.model, randomised)
        with substitution.applied():
            other = build()
        weights = match_weights(reference.model, model, substitution.derived(model, other), substitution.sources)
        copy_weights(reference.model, model, weights)
        copy_weights(randomised, other, weights)
        args, reference.args = reference.args, ()
        return Solution(
            reference.hunt, (), model, args, inputs_are_new=True, with_random_parameters=other, weights=weights
        )

    def _reference(self, worker: Worker) -> ModelInstance:
        self._sharing(worker).share("reference")
        return self.untouched(self.problem(worker.job))

    def _sharing(self, worker: Worker) -> DeviceShare:
        self._share = self._share or DeviceShare(worker, self.device)
        return self._share
