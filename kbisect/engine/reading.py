"""A session's journal as the search's input: which trials count, with which verdicts, and where to look first."""

from dataclasses import replace

from kbisect.bits import mask_of, members
from kbisect.hunt.trial import Status, Trial, Verdict
from kbisect.search.model import PASS, Observation, Plan, Problem
from kbisect.search.planner import Planner, Search
from kbisect.search.replay import Replay
from kbisect.session.session import Session

# How the likely suspects' weight stands to that of all the others together.
_HINT_ODDS = 4.0
_BAD = Verdict(Status.WRONG_RESULT, "marked bad", "marked bad")


class Reading:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.observations: list[Observation] = []
        self.problem = Problem(0)
        self.search: Planner = Search(self.problem)
        self._key: object = None
        self._read = 0
        self._places: dict[str, int] = {}
        self._marked_sets: dict[int, str] = {}
        self._present = 0
        self._bad = _BAD

    def plan(self) -> Plan:
        self.update()
        return self.search.plan(self.observations)

    def update(self) -> None:
        session, history = self.session, self.session.history
        key = (history.revision, session.state.changes, session.state.options)
        if key != self._key:
            self._start_over()
            self._key = (history.revision, list(session.state.changes), session.state.options)
        for number in history.sequence[self._read :]:
            trial = history.trials[number]
            if self.counts(trial):
                self.observations.append(self.observe(trial))
        self._read = len(history.sequence)

    def counts(self, trial: Trial) -> bool:
        unjudged = self.session.state.options.manual and trial.on not in self._marked_sets
        return self.is_current(trial) and not unjudged

    def is_current(self, trial: Trial) -> bool:
        return not self.session.history.is_outdated(trial) and not trial.on & ~self._present

    def awaiting_verdict(self) -> Trial | None:
        history = self.session.history
        if not self.session.state.options.manual:
            return None
        trials = (history.trials[number] for number in history.sequence)
        return next((trial for trial in trials if self.is_current(trial) and not self.counts(trial)), None)

    def spare(self) -> list[Observation]:
        history = self.session.history
        return [
            self.observe(trial) for trial in history.trials.values() if history.is_spare(trial) and self.counts(trial)
        ]

    def verdict(self, trial: Trial) -> Verdict:
        """As the search sees it. A mark speaks for every run of its set, being about what no run can see."""
        mark = self.session.history.marks.get(trial.number) or self._marked_sets.get(trial.on)
        if mark == "good":
            return Verdict(Status.PASS, idle=trial.verdict.idle)
        if mark == "skip":
            return Verdict(Status.INVALID, "skipped", "invalid: skipped")
        return self._bad if mark == "bad" and not trial.verdict.status.failed else trial.verdict

    def observe(self, trial: Trial) -> Observation:
        verdict = self.verdict(trial)
        return Observation(
            trial.number,
            trial.on,
            PASS if verdict.status == Status.PASS else verdict.signature,
            judged=verdict.status != Status.INVALID,
            margin=verdict.margin,
            clean=trial.clean or trial.on in self._marked_sets,
            idle=mask_of(self._places[change] for change in verdict.idle if change in self._places),
            family=verdict.family,
        )

    def _start_over(self) -> None:
        session, history, options = self.session, self.session.history, self.session.state.options
        changes = session.state.changes
        self.observations, self._read, self._present = [], 0, session.present
        self._places = {change.id: place for place, change in enumerate(changes)}
        marked = [(history.trials[number], mark) for number, mark in history.marks.items() if number in history.trials]
        # A skip is about one run; unless a person judges every run, the set may be tried again.
        self._marked_sets = {
            trial.on: mark for trial, mark in marked if self.is_current(trial) and (mark != "skip" or options.manual)
        }
        # A trial marked bad shows the failure that is being hunted, if there is one.
        failures = (
            trial for trial in history.trials.values() if trial.verdict.status.failed and self.is_current(trial)
        )
        hunted = next((trial.verdict for trial in failures if self._marked_sets.get(trial.on) != "good"), _BAD)
        self._bad = _BAD if options.manual else replace(_BAD, status=hunted.status, signature=hunted.signature)
        pins = history.pins
        problem = Problem(
            size=len(changes),
            kernels=[change.kernel for change in changes],
            prior=self._prior(),
            pinned=session.mask(change for change in pins if pins[change] == "on") & self._present,
            excluded=session.mask(change for change in pins if pins[change] == "off")
            | ((1 << len(changes)) - 1 & ~self._present),
            focus=session.mask(history.focus),
            repeat=options.repeat,
            cure=options.cure,
            trusting=options.manual,
        )
        self.problem = problem
        exact = [session.checked_mask(ids) for ids in options.only] if changes or session.state.traits else []
        self.search = Replay(exact) if options.only else Search(problem)

    def _prior(self) -> dict[int, float]:
        """The smallest set that failed before an edit is the first place to look after it."""
        history = self.session.history
        old = [
            trial.on & self._present
            for trial in history.trials.values()
            if history.is_outdated(trial) and trial.verdict.status.failed
        ]
        suspects = members(min(filter(None, old), key=int.bit_count, default=0))
        return dict.fromkeys(suspects, max(2.0, _HINT_ODDS * self._present.bit_count() / max(1, len(suspects))))
