"""What the journal's records add up to."""

from dataclasses import dataclass, field
from typing import Any

from kbisect.model.result import Result
from kbisect.model.trial import Trial
from kbisect.session.migration import migrate_record
from kbisect.session.policy import Baseline, Policy

VERDICTS = ("good", "bad", "skip")
RECHECK = "recheck"  # the variant of its trials
_DECISIONS = ("mark", "pin", "focus")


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
    result: Result | None = None  # as last worked out; None once anything has happened since
    decisions: list[dict[str, Any]] = field(default_factory=list)  # the user's, less those undone
    marks: dict[int, str] = field(default_factory=dict)
    pins: dict[str, str] = field(default_factory=dict)  # change id -> "on" or "off"
    focus: list[str] = field(default_factory=list)
    earlier: dict[tuple[str, ...], dict[str, Any]] = field(
        default_factory=dict
    )  # findings, as they stood at an edit or a recheck
    recheck_after: int | None = None  # the last trial before the latest recheck
    revision: int = 0  # grows whenever old trials may have taken a new meaning

    def under(self, policy: Policy) -> "History":
        """The same records, judged anew."""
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
        """One that has run spoke of other sources."""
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
