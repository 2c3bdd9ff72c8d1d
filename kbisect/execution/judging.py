"""The oracle's three steps, each in a process of its own: record the reference, calibrate it, and judge a trial."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kbisect.errors import UsageError
from kbisect.execution.instance import ModelInstance
from kbisect.execution.observing import Call, Enter, observe, observe_in_float64
from kbisect.instrument.errors import chain_of
from kbisect.model.failures import verdict_of
from kbisect.model.options import Options
from kbisect.model.rows import SuiteRow
from kbisect.model.trial import Status, Verdict
from kbisect.oracle import suites
from kbisect.oracle.leaves import map_tensors
from kbisect.oracle.observed import Observed
from kbisect.oracle.reference import Reference
from kbisect.oracle.rules import Criteria
from kbisect.oracle.streams import PROBES
from kbisect.oracle.suites import GIVEN, Suite
from kbisect.process.messages import Fallback
from kbisect.process.reporter import Reporter

# A suite is dropped where the reference itself is this many roundings off, and far worse than on the given inputs.
_MOST_ROUNDINGS, _MOST_TIMES_NOISIER = 2000, 10
_MOST_HALF_ROUNDINGS = 8
# The user chose the given inputs. On others, an honest kernel's own weak spots deserve some room.
_SLACK = 2.0
# Inputs past this size are calibrated on the first rows of their batch.
_MOST_BYTES_TO_WIDEN = 512 << 20


@dataclass
class Judge:
    folder: Path
    criteria: Criteria
    uses_suites: bool
    rows: list[SuiteRow] = field(default_factory=list)  # how each suite went
    skipped: dict[str, str] = field(default_factory=dict)  # suites that cannot be fair to this trial, and why

    @classmethod
    def of(cls, folder: Path, options: Options, atol: float | None, rtol: float | None, uses_suites: bool) -> "Judge":
        criteria = Criteria(options.oracle, atol, rtol, options.precision)
        return cls(folder, criteria, uses_suites)

    @property
    def given(self) -> Reference:
        return Reference.load(self.folder / GIVEN.name)

    def record(self, instance: ModelInstance) -> None:
        self._prepare(instance)
        observed = observe(instance, instance.model)
        if not any(isinstance(leaf, torch.Tensor) or leaf != "None" for leaf in observed.leaves.values()):
            raise UsageError("There is nothing to judge: the model returns no value, or outputs= picks none.")
        if not (finite := observed.finite_share):
            raise UsageError(
                "No output of the reference is finite, so nothing can be judged against it. Check the inputs."
            )
        Reference.save(self.folder / GIVEN.name, observed)
        del observed
        notes = {"sizes": suites.dimension_sizes(instance.inputs), "dropped": {}}
        self._write(notes)
        for suite in self._suites()[1:]:
            try:
                if suite.randomises_parameters and not instance.parameters:
                    raise ValueError("the model has no parameters")
                instance.load(suite)
                observed = observe(instance, instance.model)
                if observed.finite_share < finite:
                    raise ValueError("the reference is not finite on it")
                Reference.save(self.folder / suite.name, observed, whole=False)
                del observed
            except Exception as error:
                self._drop(suite, verdict_of(chain_of(error)).detail.removeprefix("ValueError: "))

    def calibrate(self, instance: ModelInstance, whole: bool) -> list[str]:
        """Returns the tensors that float64 says nothing about."""
        self._prepare(instance)
        given = self.given
        failed = _calibrate(given, instance, whole)
        is_half = torch.finfo(given.observed.narrowest).bits < 32
        most_noise = max(_MOST_HALF_ROUNDINGS if is_half else _MOST_ROUNDINGS, _MOST_TIMES_NOISIER * given.noisiest)
        for suite, reference in self._kept(self._suites()[1:]):
            instance.load(suite)
            if set(_calibrate(reference, instance, whole)) - set(failed) or reference.noisiest > most_noise:
                self._drop(suite, "the reference is unstable on it")
        return failed

    def judge_given(
        self,
        instance: ModelInstance,
        call: Call,
        enter: Enter,
        scope: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> tuple[Verdict, Observed]:
        self._prepare(instance)
        observed = observe(instance, call, enter, scope())
        enter("compare")
        verdict = judged(self.given, observed, self.criteria)
        self.rows.append(_row(GIVEN.name, verdict))
        return verdict, observed

    def judge_others(
        self,
        instance: ModelInstance,
        call: Callable[[], Call],
        enter: Enter,
        advisory: bool,
        scope: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> Verdict | None:
        """The first failure among the suites of values, or among the advisory ones."""
        criteria, first = replace(self.criteria, slack=_SLACK), None
        wanted = [suite for suite in self._suites()[1:] if suite.is_advisory == advisory]
        dropped = self._read()["dropped"] | self.skipped
        self.rows += [
            {"suite": suite.name, "status": "dropped", "detail": dropped[suite.name]}
            for suite in wanted
            if suite.name in dropped
        ]
        checks = list(self._kept([suite for suite in wanted if suite.name not in dropped]))
        if (
            self.uses_suites
            and self.criteria.is_calibrated
            and not advisory
            and instance.device_type == "cuda"
            and not instance.hunt.judges_gradients
        ):
            checks += [(Suite(name), self.given) for name in PROBES]
        for suite, reference in checks:
            enter("run")
            try:
                instance.load(suite)
                with scope():
                    observed = observe(instance, PROBES[suite.name](call()) if suite.name in PROBES else call())
                verdict = judged(reference, observed, criteria)
                del observed
            except Exception as error:
                verdict = verdict_of(chain_of(error))
            if (
                verdict.status == Status.OUT_OF_MEMORY
            ):  # it fitted on the given inputs, so the suite's copies are at fault
                self.rows.append({"suite": suite.name, "status": "dropped", "detail": "there is no memory for it"})
                continue
            self.rows.append(_row(suite.name, verdict))
            if verdict.status.failed and first is None:
                where = (
                    "it does not keep to the current stream" if suite.name in PROBES else f"on the suite '{suite.name}'"
                )
                first = replace(verdict, detail=f"{where}: {verdict.detail}")
            if "device fault" in verdict.signature:
                break  # every later call would fail too
        return first

    def judge_advisory(
        self,
        verdict: Verdict,
        instance: ModelInstance,
        call: Callable[[], Call],
        reporter: Reporter,
        strict: bool,
        scope: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> Verdict:
        """Odd shapes and strides, which may well crash a kernel written for one. So `verdict` is handed in first."""
        if not self.uses_suites:
            return verdict
        if verdict.status == Status.PASS:
            if not strict:
                reporter.send(Fallback(replace(verdict, suites=self.rows)))
            done = len(self.rows)
            failure = self.judge_others(instance, call, reporter.phase, advisory=True, scope=scope)
            if failure and strict:
                verdict = replace(failure, idle=verdict.idle, report=verdict.report)
            for row in self.rows[done:] if not strict else []:
                row["status"] = row["status"] if row["status"] in ("pass", "dropped") else "warning"
        return replace(verdict, suites=self.rows)

    def _prepare(self, instance: ModelInstance) -> None:
        if self.uses_suites:
            instance.prepare_for_suites()

    def _suites(self) -> list[Suite]:
        if not self.uses_suites:
            return [GIVEN]
        if self.criteria.oracle != "calibrated":
            return suites.seeds(5 if self.criteria.oracle == "kernelbench" else 1)
        return suites.all_suites(self._read()["sizes"])

    def _kept(self, wanted: list[Suite]) -> Iterator[tuple[Suite, Reference]]:
        for suite in wanted:
            if (self.folder / suite.name).exists():
                yield suite, Reference.load(self.folder / suite.name)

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


def judged(reference: Reference, observed: Observed, criteria: Criteria) -> Verdict:
    verdict = reference.judge(observed, criteria)
    if verdict.status.failed and "values" in verdict.signature and observed.draws != reference.observed.draws != "":
        reason = "It draws its random numbers otherwise than the reference does, so their results cannot be compared."
        return Verdict(
            Status.INVALID,
            f"{reason} Turn the randomness off, as eval() does for dropout.",
            "invalid: other random numbers",
        )
    return verdict


def _row(suite: str, verdict: Verdict) -> SuiteRow:
    return {"suite": suite, "status": verdict.status.value, "margin": verdict.margin, "detail": verdict.detail}


def _calibrate(reference: Reference, instance: ModelInstance, whole: bool) -> list[str]:
    tensors = instance.input_tensors
    size = sum(tensor.nbytes for tensor in tensors)
    batch = max(tensors, key=lambda tensor: tensor.nbytes).shape[:1] if tensors else ()
    if size <= _MOST_BYTES_TO_WIDEN or not batch or batch[0] < 4:
        return reference.calibrate(observe_in_float64(instance, whole))
    rows, given = max(2, batch[0] * _MOST_BYTES_TO_WIDEN // size), (instance.args, instance.kwargs)
    # The batch may be the first input's alone, as in a matrix product, or that of every input that has its length.
    for cut in ({id(tensor) for tensor in tensors if tensor.shape[:1] == batch}, {id(tensors[0])}):
        try:
            instance.args, instance.kwargs = map_tensors(partial(_first_rows, rows, cut), given)
            truth = observe_in_float64(instance, whole)
            return reference.calibrate(truth, rounded=observe(instance, instance.model))
        except (RuntimeError, ValueError, AssertionError):
            continue
        finally:
            instance.args, instance.kwargs = given
    return reference.calibrate(observe_in_float64(instance, whole))


def _first_rows(rows: int, cut: set[int], tensor: torch.Tensor) -> torch.Tensor:
    return tensor[:rows].clone() if id(tensor) in cut else tensor
