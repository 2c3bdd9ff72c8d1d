"""From what happened in a trial to its verdict. It is applied on reading, so new options judge old trials anew."""

from dataclasses import dataclass, field, replace

from kbisect.model import spread
from kbisect.model.rows import Steps
from kbisect.model.trial import Status, Trial, Verdict

COMPILATION_LOST = "invalid: compilation lost"
SPREAD_UNKNOWN = "the baseline's spread was not known yet"
OTHER_TIMEOUT = "it ran under another timeout"


@dataclass
class Baseline:
    """What the runs with no change on have shown so far."""

    compiles: bool = False
    values: list[list[float]] = field(default_factory=list)
    runs_without_values: int = 0
    values_are_judged: bool = False  # some trial has given values
    steps: Steps = field(default_factory=Steps)

    def take_in(self, trial: Trial) -> None:
        verdict = trial.verdict
        self.values_are_judged |= verdict.values is not None
        if trial.on or trial.set_aside or trial.variant:
            return
        self.steps = verdict.steps or self.steps
        failed_to_compile = verdict.status == Status.COMPILE_ERROR and bool(verdict.compile)
        self.compiles |= bool(verdict.compile.get("graphs")) or failed_to_compile
        if verdict.values is not None and verdict.status == Status.PASS:
            self.values.append(verdict.values)
        else:
            self.runs_without_values += 1

    @property
    def gives_values(self) -> bool:
        """One that keeps failing has no spread, and then any finite value passes."""
        return self.runs_without_values <= 1 + 2 * len(self.values)

    @property
    def needs_more_runs(self) -> bool:
        return self.values_are_judged and spread.sample(self.values) is None and self.gives_values


@dataclass(frozen=True)
class Policy:
    timeout: float | None = None
    allow_fallback: bool = False
    must_compile: bool = False
    atol: float | None = None
    rtol: float | None = None

    def judge(self, trial: Trial, baseline: Baseline) -> Trial:
        verdict = trial.verdict
        if trial.set_aside:
            return trial
        if self._might_end_otherwise(trial):
            return replace(trial, set_aside=OTHER_TIMEOUT)
        if trial.instrumented or verdict.status != Status.PASS:
            return trial
        if lost := self._lost_compilation(trial, baseline):
            return replace(trial, verdict=lost)
        if verdict.values is None:
            return trial
        if broken := spread.not_finite(verdict):
            return replace(trial, verdict=broken)
        if runs := spread.sample(baseline.values):
            return replace(trial, verdict=spread.judge(verdict, runs, self.atol, self.rtol))
        return replace(trial, set_aside=SPREAD_UNKNOWN) if trial.on and baseline.gives_values else trial

    def _might_end_otherwise(self, trial: Trial) -> bool:
        if self.timeout is None or trial.timeout is None:
            return False
        if self.timeout > trial.timeout:
            return trial.verdict.status == Status.TIMEOUT or trial.seconds >= trial.timeout
        return self.timeout < min(trial.timeout, trial.seconds) and trial.verdict.status != Status.TIMEOUT

    def _lost_compilation(self, trial: Trial, baseline: Baseline) -> Verdict | None:
        verdict = trial.verdict  # a side trial may be meant to compile nothing
        has_no_graph = (
            (self.must_compile or baseline.compiles)
            and trial.variant in ("", "recheck")
            and not verdict.compile.get("graphs")
        )
        reasons = verdict.compile.get("fallbacks") or ["no graph was compiled"] * has_no_graph
        if self.allow_fallback or not reasons:
            return None
        detail = f"it passed, but ran eagerly: {reasons[0]} (--allow-fallback accepts that)"
        return replace(verdict, status=Status.INVALID, detail=detail, signature=COMPILATION_LOST)
