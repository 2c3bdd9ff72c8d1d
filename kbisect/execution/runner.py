"""Running a model as the reference, in float64, with its near-ties flipped or on trial, on each suite of inputs."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from kbisect.changes.swaps import Function
from kbisect.errors import OwnTrouble, UsageError, name_some
from kbisect.execution.driver import Driver
from kbisect.execution.instance import ModelInstance
from kbisect.execution.lockstep import Lockstep
from kbisect.execution.observation import observe, observe_in_float64
from kbisect.execution.trouble import own_work
from kbisect.instrument.errors import chain_of
from kbisect.model.failures import verdict_of
from kbisect.model.options import Options
from kbisect.model.trial import Cause, Status, Steps, SuiteRow, Verdict
from kbisect.oracle import limits, suites
from kbisect.oracle.finiteness import first_not_finite
from kbisect.oracle.heads import Recorder, StopRun
from kbisect.oracle.leaves import GRADIENT, Observed, checksum, map_tensors
from kbisect.oracle.reference import Reference
from kbisect.oracle.suites import GIVEN, PROBES, SECOND_CALL, Suite
from kbisect.oracle.tape import UPDATE, Recording, Tape
from kbisect.oracle.tolerance import Criteria
from kbisect.oracle.weights import Matching, print_of
from kbisect.process.jobs import Calibration
from kbisect.process.messages import Fallback, Reporter

# How many of a float32's last bits each type ignores. No kernel ignores as many as the control.
_TF32, _BF16, _CONTROL = 12, 15, 21
_MOST_MARGIN = 1e4  # further off than bf16 rounding goes


@dataclass
class ModelRunner:
    """Runs an instance to record, calibrate or judge it. `call` is its model, or that model compiled."""

    instance: ModelInstance
    call: Function
    criteria: Criteria
    driver: Driver = field(default_factory=Driver)
    suite: str = GIVEN.name

    def record(self, folder: Path | None = None) -> Recording:
        recorder = Recorder(Tape(folder), self.criteria)
        observed = self._observe(Lockstep(recorder))
        self.driver.end(recorder)
        with own_work():
            weights = self.instance.parameters.items() if observed.gradients else ()
            observed.prints = {name: print_of(weight) for name, weight in weights if weight.grad is not None}
        return Recording(recorder.tape, Reference(observed))

    def calibrate(self, recording: Recording, whole: bool, flip: int = 0, nudges: bool = False) -> list[str]:
        """Runs in float64, nudged or with the near-ties flipped. Returns the tensors that this says nothing about."""
        head = self.driver.calibrator(recording.tape, self.criteria, flip, nudges, self.suite)
        try:
            if not flip:
                truth, rounded = self._in_float64(Lockstep(head), whole)
                if not nudges:
                    return recording.result.calibrate(truth, rounded)
                recording.result.calibrate_by_nudge(truth, truth.narrowest)
            elif recording.tape.has_ties:
                recording.result.allow_for(self._observe(Lockstep(head)))
            return []
        finally:
            self.driver.end(head)

    def _in_float64(self, lockstep: Lockstep, whole: bool) -> tuple[Observed, Observed | None]:
        """Returns the run in float64. Of large inputs it takes the first rows, and adds an ordinary run on those."""
        instance = self.instance
        tensors, given = instance.input_tensors, (instance.args, instance.kwargs)
        size = sum(tensor.nbytes for tensor in tensors)
        batch = max(tensors, key=lambda tensor: tensor.nbytes).shape[:1] if tensors else ()
        is_large = size > limits.WIDENED_BYTES and not lockstep.head.is_nudged
        if is_large and batch and batch[0] >= 4 and instance.hunt.is_one_call:
            rows = max(2, batch[0] * limits.WIDENED_BYTES // size)
            # The batch may be the first input's alone, as in a matrix product, or that of each input of its length.
            for cut in ({id(tensor) for tensor in tensors if tensor.shape[:1] == batch}, {id(tensors[0])}):
                try:
                    instance.args, instance.kwargs = map_tensors(partial(_first_rows, rows, cut), given)
                    return observe_in_float64(instance, whole, self.call), observe(instance, self.call)
                except (RuntimeError, ValueError, AssertionError):
                    continue
                finally:
                    instance.args, instance.kwargs = given
        with self.driver.running(lockstep, self.suite):
            return observe_in_float64(instance, whole, self.call, lockstep), None

    def judge(self, recording: Recording) -> tuple[Verdict, Observed | None]:
        """Returns a trial's verdict, and what it gave back unless it parted from the reference before its end."""
        judge, expected = self.driver.judge(recording.tape, self.criteria, self.suite), recording.result.observed
        lockstep, observed, verdict = Lockstep(judge), None, Verdict(Status.PASS)
        with suppress(StopRun):
            observed = judge.marked(self._observe(lockstep))
        self.driver.enter("compare")
        unmatched = list(lockstep.matching.unmatched)
        with own_work():
            if observed:
                unmatched += self._match_gradients(expected, observed) if expected.prints else []
                unmatched += [name for name in expected.results.keys() - observed.results if name.startswith("buffer")]
                verdict = judge.judge_result(recording.result, observed)
            verdict = judge.concluded(verdict)
            verdict.not_finite = verdict.not_finite or first_not_finite(expected.gradients)
        if observed and self.instance.hunt.is_one_call:
            verdict.judged = Steps(calls=1, backwards=int(bool(observed.gradients)), updates=0)
        if unmatched:
            names = name_some(sorted(unmatched))
            self.driver.note(f"Not judged, since the changed model has no matching weight: {names}.")
        return replace(verdict, steps=lockstep.counts if any(lockstep.counts.values()) else {}), observed

    def observe(self) -> Observed:
        return observe(self.instance, self.call, self.driver.enter, self.driver.board.applied())

    def _match_gradients(self, expected: Observed, observed: Observed) -> list[str]:
        weights, matching = self.instance.parameters, Matching()
        own = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
        matched = {GRADIENT + name: each for name, each in matching.gradients(expected.prints, weights, own).items()}
        of_weights = {GRADIENT + name for name in expected.prints}
        observed.gradients = {name: x for name, x in observed.gradients.items() if name not in of_weights} | matched
        return [f"the gradient of {name}" for name in matching.unmatched]

    def _observe(self, lockstep: Lockstep) -> Observed:
        with self.driver.running(lockstep, self.suite):
            return observe(self.instance, self.call, self.driver.enter, self.driver.board.applied(), lockstep)


def _first_rows(rows: int, cut: set[int], tensor: torch.Tensor) -> torch.Tensor:
    return tensor[:rows].clone() if id(tensor) in cut else tensor


def rounding_in_words(runner: ModelRunner, verdict: Verdict, observed: Observed) -> str:
    """Returns a remark on a wrong float32 result, if its kernel rounds the inputs to a coarser type. Else ""."""
    # The size of an error proves nothing of the kind, but a result that ignores the inputs' last bits does.
    instance, name = runner.instance, verdict.mismatch.get("tensor", "")
    is_widespread = verdict.mismatch.get("wrong", 0) > verdict.mismatch.get("total", 0) / 4
    could_be = verdict.mismatch.get("dtype") == "float32" and is_widespread and (verdict.margin or 0) < _MOST_MARGIN
    if not (could_be and name in observed.outputs and instance.hunt.is_one_call):
        return ""
    if not any(tensor.dtype == torch.float32 for tensor in instance.input_tensors):
        return ""
    given, usual = (instance.args, instance.kwargs), observed.outputs[name].clone()

    def ignores(bits: int) -> bool:
        instance.args, instance.kwargs = map_tensors(partial(_without_last_bits, bits), given)
        return torch.equal(runner.observe().outputs[name], usual)

    words = ""
    with suppress(Exception):
        if ignores(_TF32) and not ignores(_CONTROL):
            words = "bf16 rounding" if ignores(_BF16) else "TF32 or fp16 rounding"
    instance.args, instance.kwargs = given
    return (
        words
        and f". It ignores the last bits of its inputs, as {words} does. If that is intended, allow it with --precision"
    )


def _without_last_bits(bits: int, tensor: torch.Tensor) -> torch.Tensor:
    """Clears a float32 tensor's last bits. Whether any was set is kept, since that decides how a tie rounds."""
    if tensor.dtype != torch.float32 or tensor.layout != torch.strided:
        return tensor
    whole, last = tensor.detach().view(torch.int32), (1 << bits) - 1
    return (whole & ~last | (whole & last != 0)).view(torch.float32).requires_grad_(tensor.requires_grad)


@dataclass
class SuiteRunner:
    folder: Path
    criteria: Criteria
    uses_suites: bool
    second_call: bool = False  # where there are no suites
    driver: Driver = field(default_factory=Driver)
    rows: list[SuiteRow] = field(default_factory=list)  # how each suite went
    skipped: dict[str, str] = field(default_factory=dict)  # suites that cannot be fair to this trial, and why

    @classmethod
    def of(
        cls, folder: Path, options: Options, atol: float | None, rtol: float | None, uses_suites: bool
    ) -> "SuiteRunner":
        criteria = Criteria(options.oracle, atol, rtol, options.precision)
        return cls(folder, criteria, uses_suites, options.second_call and options.oracle == "calibrated")

    @cached_property
    def given(self) -> Recording:
        return Recording.load(self.folder / GIVEN.name)

    def record(self, instance: ModelInstance) -> None:
        self._prepare(instance)
        recording = self._record(instance, GIVEN)
        observed, is_stepwise = recording.result.observed, not instance.hunt.is_one_call or recording.tape.has(UPDATE)
        if not is_stepwise and all(isinstance(leaf, str) and leaf == "None" for leaf in observed.leaves.values()):
            raise UsageError("There is nothing to judge: the model returns no value, or outputs= picks none.")
        with own_work():
            finite = observed.finite_share
        if not (finite or self.driver.focus):
            raise UsageError(
                "No output of the reference is finite, so nothing can be judged against it. Check the inputs."
            )
        given = observed.before
        with own_work():
            recording.save()
            # A run of many steps has made many calls, and leaves the model changed.
            self._write({"sizes": suites.dimension_sizes(instance.inputs), "dropped": {}, "alone": is_stepwise})
        del observed, recording
        for suite in self._suites()[1:]:
            try:
                if suite.randomises_parameters and not instance.parameters:
                    raise ValueError("the model has no parameters")
                instance.load(suite)
                if suite == SECOND_CALL and _has_inputs(instance, given):
                    self._write(self._read() | {"rotates": True})
                    instance.load(suite := self._suites()[1])
                recording = self._record(instance, suite)
                if recording.result.observed.finite_share < finite:
                    raise ValueError("the reference is not finite on it")
                with own_work():
                    recording.save(limits.LARGE)
                del recording
            except Exception as error:
                self._drop(suite, verdict_of(chain_of(error)).detail.removeprefix("ValueError: "))

    def calibrate(self, instance: ModelInstance, whole: bool, flip: int = 0, nudges: bool = False) -> Calibration:
        self._prepare(instance)
        failed = self._runner(instance, instance.model, self.criteria).calibrate(self.given, whole, flip, nudges)
        given = self.given.result
        result = Calibration(failed, self.given.tape.has_ties)
        most_noise = max(
            limits.UNSTABLE_HALF_ROUNDINGS if self._is_half else limits.UNSTABLE_ROUNDINGS,
            limits.UNSTABLE_TIMES_NOISIER * given.noisiest,
        )
        for suite, recording in self._kept(self._suites()[1:]):
            if self._is_calibrated_as_given(suite, recording):
                continue
            instance.load(suite)
            runner = self._runner(instance, instance.model, self.criteria, suite)
            failed = runner.calibrate(recording, whole, flip, nudges)
            if not flip and (set(failed) - set(result.failed) or recording.result.noisiest > most_noise):
                self._drop(suite, "the reference is unstable on it")
            elif suite.name == SECOND_CALL.name and not flip:
                recording.result.pool([given.noise])
                recording.tape.save()
            result.has_ties |= recording.tape.has_ties
        return result

    def judge_given(self, instance: ModelInstance, call: Function) -> tuple[Verdict, Observed | None]:
        self._prepare(instance)
        verdict, observed = (runner := self._runner(instance, call, self.criteria)).judge(self.given)
        if observed and verdict.status == Status.WRONG_RESULT and self.criteria.is_calibrated:
            verdict.detail += rounding_in_words(runner, verdict, observed)
        self.rows.append(_row(GIVEN.name, verdict))
        return verdict, observed

    def judge_others(self, instance: ModelInstance, call: Callable[[], Function], advisory: bool) -> Verdict | None:
        """Judges the suites of values, or else the advisory ones, and returns the first failure."""
        criteria = replace(self.criteria, slack=limits.SUITE_SLACK if self.uses_suites else limits.SECOND_CALL_SLACK)
        first: Verdict | None = None
        wanted = [suite for suite in self._suites()[1:] if suite.is_advisory == advisory]
        dropped = self._read()["dropped"] | self.skipped
        for suite in wanted:
            if suite.name in dropped:
                self.rows.append({"suite": suite.name, "status": "dropped", "detail": dropped[suite.name]})
        checks = list(self._kept([suite for suite in wanted if suite.name not in dropped]))
        is_on_a_stream = instance.device_type == "cuda" and not instance.hunt.judges_gradients
        if self.uses_suites and wanted and self.criteria.is_calibrated and not advisory and is_on_a_stream:
            checks += [(Suite(name), self.given) for name in PROBES]
        for suite, recording in checks:
            self.driver.enter("run")
            if self._is_calibrated_as_given(suite, recording):
                recording.result.calibration = self.given.result.calibration
            try:
                instance.load(suite)
                if suite.name == SECOND_CALL.name and not _has_inputs(instance, recording.result.observed.before):
                    continue  # the inputs come from something that no seed reaches
                called = PROBES[suite.name](call()) if suite.name in PROBES else call()
                verdict = self._runner(instance, called, criteria, suite).judge(recording)[0]
            except Exception as error:
                verdict = verdict_of(chain_of(error))
            except OwnTrouble as trouble:
                if (verdict := verdict_of(chain_of(trouble))).status != Status.OUT_OF_MEMORY:
                    raise
            if verdict.status == Status.OUT_OF_MEMORY:  # it fitted on the given inputs, so our copies are at fault
                self.rows.append({"suite": suite.name, "status": "dropped", "detail": "there is no memory for it"})
                continue
            self.rows.append(_row(suite.name, verdict))
            if verdict.status.failed and first is None:
                first = replace(verdict, detail=f"{_where(suite)}: {verdict.detail}")
                first.mismatch["suite"] = suite.name
            if verdict.cause == Cause.DEVICE_FAULT:
                break  # every later call would fail too
        return first

    def judge_advisory(
        self,
        verdict: Verdict,
        instance: ModelInstance,
        call: Callable[[], Function],
        reporter: Reporter,
        strict: bool,
    ) -> Verdict:
        """Judges odd shapes and strides. Those may well crash a kernel, so `verdict` is sent first as a fallback."""
        if not self.uses_suites:
            return verdict
        if verdict.status == Status.PASS:
            if not strict:
                reporter.send(Fallback(replace(verdict, suites=self.rows)))
            done = len(self.rows)
            failure = self.judge_others(instance, call, advisory=True)
            if failure and strict:
                verdict = replace(failure, idle=verdict.idle, report=verdict.report)
            for row in self.rows[done:]:
                if not strict and row["status"] not in ("pass", "dropped"):
                    row["status"] = "warning"
        return replace(verdict, suites=self.rows)

    def _runner(self, instance: ModelInstance, call: Function, criteria: Criteria, suite: Suite = GIVEN) -> ModelRunner:
        return ModelRunner(instance, call, criteria, self.driver, suite.name)

    def _record(self, instance: ModelInstance, suite: Suite) -> Recording:
        shutil.rmtree(self.folder / suite.name, ignore_errors=True)
        return self._runner(instance, instance.model, self.criteria, suite).record(self.folder / suite.name)

    def _is_calibrated_as_given(self, suite: Suite, recording: Recording) -> bool:
        """Tells whether a suite can skip float64: where a model does not magnify rounding, like values round alike."""
        is_tame = self.given.result.noisiest <= (limits.TAME_HALF_ROUNDINGS if self._is_half else limits.TAME_ROUNDINGS)
        is_traced = self.driver.focus and self.driver.focus.suite == suite.name
        return suite.name == SECOND_CALL.name and is_tame and not (recording.tape.events or is_traced)

    @property
    def _is_half(self) -> bool:
        return self.given.result.narrowest.itemsize < 4

    def _prepare(self, instance: ModelInstance) -> None:
        if self.uses_suites or (self.second_call and instance.hunt.is_one_call):
            instance.prepare_for_suites()

    def _suites(self) -> list[Suite]:
        notes = self._read()
        if notes["alone"] or not (self.uses_suites or self.second_call):
            return [GIVEN]
        if not self.uses_suites:
            return [GIVEN, replace(SECOND_CALL, is_rotated="rotates" in notes)]
        if self.criteria.oracle != "calibrated":
            return suites.seeds(5 if self.criteria.oracle == "kernelbench" else 1)
        return suites.all_suites(notes["sizes"])

    def _kept(self, wanted: list[Suite]) -> Iterator[tuple[Suite, Recording]]:
        for suite in wanted:
            if (self.folder / suite.name / "events").exists():
                yield suite, Recording.load(self.folder / suite.name)

    def _drop(self, suite: Suite, reason: str) -> None:
        shutil.rmtree(self.folder / suite.name, ignore_errors=True)
        notes = self._read()
        self._write(notes | {"dropped": notes["dropped"] | {suite.name: reason}})

    def _read(self) -> dict[str, Any]:
        return json.loads((self.folder / "suites.json").read_text())  # type: ignore[no-any-return]

    def _write(self, notes: dict[str, Any]) -> None:
        (self.folder / "suites.json").write_text(json.dumps(notes))


def warnings_in(rows: list[SuiteRow]) -> list[str]:
    names = [f"'{row['suite']}'" for row in rows if row["status"] == "warning"]
    return [f"It fails on {', '.join(names)}. That is only a warning; --strict hunts it."] if names else []


def _has_inputs(instance: ModelInstance, checksums: dict[str, str]) -> bool:
    return all(checksums.get(name) == checksum(leaf) for name, leaf in instance.inputs.items())


def _where(suite: Suite) -> str:
    if suite.name in PROBES:
        return "it launches on another stream than the current one"
    return "on a second call, with other values" if suite.name == SECOND_CALL.name else f"on the suite '{suite.name}'"


def _row(suite: str, verdict: Verdict) -> SuiteRow:
    return {"suite": suite, "status": verdict.status.value, "margin": verdict.margin, "detail": verdict.detail}
