"""The oracle's three steps, each in a process of its own: record the reference, calibrate it, and judge a trial."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from kbisect.errors import OwnTrouble, UsageError
from kbisect.execution.coarse import rounding_in_words
from kbisect.execution.instance import ModelInstance
from kbisect.execution.lockstep import Lockstep, Scope
from kbisect.execution.observing import Call, Enter
from kbisect.execution.onlooker import Onlooker
from kbisect.execution.passes import Passes
from kbisect.execution.trouble import own_work
from kbisect.instrument.errors import chain_of
from kbisect.model.failures import verdict_of
from kbisect.model.options import Options
from kbisect.model.rows import SuiteRow
from kbisect.model.trial import Status, Verdict
from kbisect.oracle import reference, suites
from kbisect.oracle.leaves import checksum
from kbisect.oracle.observed import Observed
from kbisect.oracle.reference import Reference
from kbisect.oracle.rules import Criteria
from kbisect.oracle.streams import PROBES
from kbisect.oracle.suites import GIVEN, SECOND_CALL, Suite
from kbisect.oracle.tape import TAPE, UPDATE, Recorded
from kbisect.process.jobs import Calibration
from kbisect.process.messages import Fallback
from kbisect.process.reporter import Reporter

# A suite is dropped where the reference itself is this many roundings off, and far worse than on the given inputs.
_MOST_ROUNDINGS, _MOST_TIMES_NOISIER = 2000, 10
_MOST_HALF_ROUNDINGS = 8
_TAME_HALF_ROUNDINGS, _TAME_ROUNDINGS = 1, 16
# The user chose the given inputs. On others, an honest kernel's own weak spots deserve some room.
_SLACK = 2.0
# State that is kept shows grossly. Inputs that the user never saw may lie where the model magnifies any rounding.
_SECOND_CALL_SLACK = 8.0


@dataclass
class Judge:
    folder: Path
    criteria: Criteria
    uses_suites: bool
    second_call: bool = False  # where there are no suites
    enter: Enter = lambda _: None  # is told each phase
    scope: Scope = nullcontext  # is held round the user's code
    lifted: Scope = nullcontext  # undoes that for a moment
    rows: list[SuiteRow] = field(default_factory=list)  # how each suite went
    skipped: dict[str, str] = field(default_factory=dict)  # suites that cannot be fair to this trial, and why
    note: Callable[[str], object] = lambda _: None  # tells the user
    passes: Passes | None = None  # the latest
    onlooker: Onlooker | None = None

    @classmethod
    def of(cls, folder: Path, options: Options, atol: float | None, rtol: float | None, uses_suites: bool) -> "Judge":
        criteria = Criteria(options.oracle, atol, rtol, options.precision)
        return cls(folder, criteria, uses_suites, options.second_call and options.oracle == "calibrated")

    @cached_property
    def given(self) -> Recorded:
        return Recorded.load(self.folder / GIVEN.name)

    @property
    def running(self) -> Lockstep | None:
        return self.passes.lockstep if self.passes and self.passes.is_running else None

    def record(self, instance: ModelInstance) -> None:
        self._prepare(instance)
        recorded = self._record(instance, GIVEN)
        observed, is_stepwise = recorded.observed, not instance.hunt.is_one_call or recorded.tape.has(UPDATE)
        if not is_stepwise and all(isinstance(leaf, str) and leaf == "None" for leaf in observed.leaves.values()):
            raise UsageError("There is nothing to judge: the model returns no value, or outputs= picks none.")
        with own_work():
            finite = observed.finite_share
        if not (finite or self.onlooker):
            raise UsageError(
                "No output of the reference is finite, so nothing can be judged against it. Check the inputs."
            )
        given = observed.before
        with own_work():
            Reference.save(self.folder / GIVEN.name, observed)
            # A run of many steps has made many calls, and leaves the model changed.
            self._write({"sizes": suites.dimension_sizes(instance.inputs), "dropped": {}, "alone": is_stepwise})
        del observed, recorded
        for suite in self._suites()[1:]:
            try:
                if suite.randomises_parameters and not instance.parameters:
                    raise ValueError("the model has no parameters")
                instance.load(suite)
                if suite == SECOND_CALL and all(
                    given.get(name) == now for name, now in self._fingerprint(instance).items()
                ):
                    self._write(self._read() | {"rotates": True})
                    instance.load(suite := self._suites()[1])
                observed = self._record(instance, suite).observed
                if observed.finite_share < finite:
                    raise ValueError("the reference is not finite on it")
                with own_work():
                    Reference.save(self.folder / suite.name, observed, reference.LARGE)
                del observed
            except Exception as error:
                self._drop(suite, verdict_of(chain_of(error)).detail.removeprefix("ValueError: "))

    def calibrate(self, instance: ModelInstance, whole: bool, flip: int = 0) -> Calibration:
        self._prepare(instance)
        passes, given = self._passes(instance, instance.model, self.criteria), self.given
        if flip:
            passes.flip(given, flip)
        result = Calibration([] if flip else passes.calibrate(given, whole), given.tape.has_ties)
        most_noise = max(
            _MOST_HALF_ROUNDINGS if self._is_half else _MOST_ROUNDINGS, _MOST_TIMES_NOISIER * given.noisiest
        )
        for suite, recorded in self._kept(self._suites()[1:]):
            if self._is_calibrated_as_given(suite, recorded):
                continue
            instance.load(suite)
            passes = self._passes(instance, instance.model, self.criteria, suite)
            if flip:
                passes.flip(recorded, flip)
            elif set(passes.calibrate(recorded, whole)) - set(result.failed) or recorded.noisiest > most_noise:
                self._drop(suite, "the reference is unstable on it")
            elif suite.name == SECOND_CALL.name:
                recorded.pool([given.noise])
            result.has_ties |= recorded.tape.has_ties
        return result

    def judge_given(self, instance: ModelInstance, call: Call) -> tuple[Verdict, Observed | None]:
        self._prepare(instance)
        verdict, observed = (passes := self._passes(instance, call, self.criteria)).judge(self.given)
        if observed and verdict.status == Status.WRONG_RESULT and self.criteria.is_calibrated:
            verdict.detail += rounding_in_words(passes, verdict, observed)
        self.rows.append(_row(GIVEN.name, verdict))
        return verdict, observed

    def judge_others(self, instance: ModelInstance, call: Callable[[], Call], advisory: bool) -> Verdict | None:
        """The first failure among the suites of values, or among the advisory ones."""
        criteria, first = replace(self.criteria, slack=_SLACK if self.uses_suites else _SECOND_CALL_SLACK), None
        wanted = [suite for suite in self._suites()[1:] if suite.is_advisory == advisory]
        dropped = self._read()["dropped"] | self.skipped
        self.rows += [
            {"suite": suite.name, "status": "dropped", "detail": dropped[suite.name]}
            for suite in wanted
            if suite.name in dropped
        ]
        checks = list(self._kept([suite for suite in wanted if suite.name not in dropped]))
        is_on_a_stream = instance.device_type == "cuda" and not instance.hunt.judges_gradients
        if self.uses_suites and wanted and self.criteria.is_calibrated and not advisory and is_on_a_stream:
            checks += [(Suite(name), self.given) for name in PROBES]
        for suite, recorded in checks:
            self.enter("run")
            if self._is_calibrated_as_given(suite, recorded):
                recorded.borrow_calibration(self.folder / GIVEN.name)
            try:
                instance.load(suite)
                inputs = self._fingerprint(instance) if suite.name == SECOND_CALL.name else {}
                if any(recorded.observed.before.get(name) != now for name, now in inputs.items()):
                    continue  # they come from something that no seed reaches
                called = PROBES[suite.name](call()) if suite.name in PROBES else call()
                verdict = self._passes(instance, called, criteria, suite).judge(recorded)[0]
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
    ) -> Verdict:
        """Odd shapes and strides, which may well crash a kernel written for one. So `verdict` is handed in first."""
        if not self.uses_suites:
            return verdict
        if verdict.status == Status.PASS:
            if not strict:
                reporter.send(Fallback(replace(verdict, suites=self.rows)))
            done = len(self.rows)
            failure = self.judge_others(instance, call, advisory=True)
            if failure and strict:
                verdict = replace(failure, idle=verdict.idle, report=verdict.report)
            for row in self.rows[done:] if not strict else []:
                row["status"] = row["status"] if row["status"] in ("pass", "dropped") else "warning"
        return replace(verdict, suites=self.rows)

    def _passes(self, instance: ModelInstance, call: Call, criteria: Criteria, suite: Suite = GIVEN) -> Passes:
        self.passes = Passes(
            instance, call, criteria, self.enter, self.scope, self.lifted, self.note, self._onlooker_at(suite)
        )
        return self.passes

    def _onlooker_at(self, suite: Suite) -> Onlooker | None:
        return self.onlooker if self.onlooker and self.onlooker.suite == suite.name else None

    def _record(self, instance: ModelInstance, suite: Suite) -> Recorded:
        shutil.rmtree(self.folder / suite.name, ignore_errors=True)
        return self._passes(instance, instance.model, self.criteria, suite).record(self.folder / suite.name / TAPE)

    def _fingerprint(self, instance: ModelInstance) -> dict[str, str]:
        return {name: checksum(leaf) for name, leaf in instance.inputs.items()}

    def _is_calibrated_as_given(self, suite: Suite, recorded: Recorded) -> bool:
        """Where a model does not magnify its rounding, values of one kind round alike. That saves a run in float64."""
        is_tame = self.given.noisiest <= (_TAME_HALF_ROUNDINGS if self._is_half else _TAME_ROUNDINGS)
        return suite.name == SECOND_CALL.name and is_tame and not (recorded.tape.events or self._onlooker_at(suite))

    @property
    def _is_half(self) -> bool:
        return self.given.observed.narrowest.itemsize < 4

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

    def _kept(self, wanted: list[Suite]) -> Iterator[tuple[Suite, Recorded]]:
        for suite in wanted:
            if (self.folder / suite.name).exists():
                yield suite, Recorded.load(self.folder / suite.name)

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


def _where(suite: Suite) -> str:
    if suite.name in PROBES:
        return "it does not keep to the current stream"
    return "on a second call, with other values" if suite.name == SECOND_CALL.name else f"on the suite '{suite.name}'"


def _row(suite: str, verdict: Verdict) -> SuiteRow:
    return {"suite": suite, "status": verdict.status.value, "margin": verdict.margin, "detail": verdict.detail}
