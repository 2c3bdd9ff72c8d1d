"""What the journal's records add up to. A policy is applied on reading, so new options judge old trials anew."""

from dataclasses import dataclass, field, replace
from typing import Any

from kbisect.model import spread
from kbisect.model.result import Result
from kbisect.model.sections import Alarm
from kbisect.model.trial import COMPILATION_LOST, SPREAD_UNKNOWN, Status, Steps, Trial, Verdict
from kbisect.session.migration import migrate_record

OTHER_TIMEOUT = "it ran under another timeout"
VERDICTS = ("good", "bad", "skip")
RECHECK = "recheck"  # the variant of its trials
_DECISIONS = ("mark", "pin", "focus")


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
        if trial.on or trial.set_aside or trial.variant or trial.until:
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
        """Whether the baseline gives values. One that keeps failing has no spread, so any finite value passes."""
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
        verdict, is_ordinary = trial.verdict, trial.variant in ("", RECHECK)  # a side trial may compile nothing
        has_no_graph = is_ordinary and (self.must_compile or baseline.compiles) and not verdict.compile.get("graphs")
        reasons = verdict.compile.get("fallbacks") or (["no graph was compiled"] if has_no_graph else [])
        if self.allow_fallback or not reasons:
            return None
        detail = f"it passed, but ran eagerly: {reasons[0]} (--allow-fallback accepts that)"
        return replace(verdict, status=Status.INVALID, detail=detail, signature=COMPILATION_LOST)


@dataclass
class History:
    policy: Policy
    records: list[dict[str, Any]] = field(default_factory=list)
    baseline: Baseline = field(default_factory=Baseline)
    trials: dict[int, Trial] = field(default_factory=dict)
    spare: dict[int, Trial] = field(default_factory=dict)  # run ahead of the search, which has not asked for them
    sequence: list[int] = field(default_factory=list)  # trials, in the order in which they became evidence
    side_trials: dict[str, list[Trial]] = field(default_factory=dict)  # by variant, with the steps of analyses
    fingerprints: dict[str, dict[str, dict[str, str]]] = field(default_factory=dict)
    outdated: set[str] = field(default_factory=set)  # fingerprints whose trials are only hints
    kept: set[str] = field(default_factory=set)  # outdated, but the user vouched for them
    notes: list[str] = field(default_factory=list)
    alarms: list[Alarm] = field(default_factory=list)  # of a monitored job
    job_status: int | None = None  # that job's exit status
    result: Result | None = None  # as last worked out; None once anything has happened since
    decisions: list[dict[str, Any]] = field(default_factory=list)  # the user's, less those undone
    marks: dict[int, str] = field(default_factory=dict)
    pins: dict[str, str] = field(default_factory=dict)  # change id -> "on" or "off"
    focus: list[str] = field(default_factory=list)
    # Findings as they stood at an edit or a recheck, by their kind and their changes.
    earlier: dict[tuple[str, ...], dict[str, Any]] = field(default_factory=dict)
    recheck_after: int | None = None  # the last trial before the latest recheck
    revision: int = 0  # grows whenever old trials may have taken a new meaning

    def under(self, policy: Policy) -> "History":
        """Returns a history of the same records, judged anew by this policy."""
        history = History(policy, revision=self.revision + 1)
        for record in self.records:
            history.apply(record)
        return history

    def apply(self, record: dict[str, Any]) -> None:
        self.records.append(record := migrate_record(record))
        kind = record["type"]
        for finding in record.get("findings", []):
            self.earlier[finding["kind"], *sorted(finding["changes"])] = finding
        if kind == "trial":
            self._add(self.policy.judge(Trial.from_record(record), self.baseline))
        elif kind == "options":
            self.result = None
        elif kind == "recheck":
            self.recheck_after, self.result = record["after"], None
        elif kind == "adopt" and self.spare.pop(record["trial"], None):
            self.sequence.append(record["trial"])
        elif kind == "fingerprint":
            self.fingerprints[record["id"]] = record["parts"]
        elif kind == "note":
            self.notes.append(record["text"])
        elif kind == "alarm":  # another rank may add to the latest
            others = (each for each in self.alarms if each["step"] != record["alarm"]["step"])
            self.alarms, self.result = sorted([*others, record["alarm"]], key=lambda each: each["step"]), None
        elif kind == "job":
            self.job_status, self.result = record["status"], None
        elif kind == "result":
            self.result = Result.from_json(record["result"])
        elif kind == "outdated":
            self.outdated, self.kept = set(record["fingerprints"]), set(record["kept"])
            self.baseline, self.recheck_after = Baseline(), self._recheck_yet_to_run
            for trial in self.trials.values():
                if not self.is_outdated(trial):
                    self.baseline.take_in(trial)
            self._reconsider()
        elif kind in _DECISIONS:
            self.decisions.append(record)
            self._reconsider()
        elif kind == "undo" and self.decisions:
            self.decisions.pop()
            self._reconsider()

    @property
    def _recheck_yet_to_run(self) -> int | None:
        """`recheck_after`, or None once that recheck has run: its trials were of the sources before an edit."""
        after = self.recheck_after
        has_run = any(each.number > (after or 0) for each in self.side_trials.get(RECHECK, []))
        return None if has_run else after

    def is_outdated(self, trial: Trial) -> bool:
        return trial.fingerprint in self.outdated

    def _add(self, trial: Trial) -> None:
        if trial.number:
            self.trials[trial.number] = trial
            self.baseline.take_in(trial)
        if trial.variant:
            self.side_trials.setdefault(trial.variant, []).append(trial)
        elif trial.speculative and not trial.set_aside:
            self.spare[trial.number] = trial
        elif not trial.set_aside:
            self.sequence.append(trial.number)
        self.result = None

    def _reconsider(self) -> None:
        marks: dict[int, str] = {}
        pins: dict[str, str] = {}
        focus: list[str] = []
        for decision in self.decisions:
            if decision["type"] == "mark":
                marks[decision["trial"]] = decision["verdict"]
            elif decision["type"] == "pin":
                pins.update(dict.fromkeys(decision["changes"], decision["state"]))
            else:
                focus = decision["changes"]
        self.marks, self.focus = marks, focus
        self.pins = {change: state for change, state in pins.items() if state != "free"}
        self.result = None
        self.revision += 1
