"""A session's journal as evidence: which trials count, and with which verdicts."""

from dataclasses import replace
from typing import Any, TypeVar

from kbisect import wire
from kbisect.bits import mask_of, members
from kbisect.model.changes import ChangeInfo
from kbisect.model.traits import Traits
from kbisect.model.trial import Status, Trial, Verdict
from kbisect.process.jobs import Job, Source
from kbisect.search.evidence import Need
from kbisect.search.model import PASS, Observation, Problem, Request
from kbisect.session.session import Session

J = TypeVar("J", bound=Job[Any])
T = TypeVar("T", bound=Traits)

KILLED = "killed by hand"
_BAD = Verdict(Status.WRONG_RESULT, "marked bad", "marked bad")


class JobNeeded(Need):
    """A side trial that is lacking. `first` makes the file that its job needs, should that be gone."""

    def __init__(self, request: Request, job: Job[Any] | None, activity: str, first: "JobNeeded | None" = None) -> None:
        super().__init__(request, activity)
        self.job, self.first = job, first


class JournalView:
    def __init__(self, session: Session, source: Source, traits_type: type[Traits]) -> None:
        self.session, self.source, self._traits_type = session, source, traits_type
        self.observations: list[Observation] = []
        self._key: object = None
        self.update()

    def update(self) -> None:
        state, history = self.session.state, self.session.history
        if (key := (history.revision, state.changes, state.options, state.traits)) != self._key:
            self._start_over()
            self._key = key
        for number in history.sequence[self._read :]:
            if self.counts(trial := history.trials[number]):
                self.observations.append(self.observe(trial))
        self._read: int = len(history.sequence)

    @property
    def allowed(self) -> int:
        return self.present & ~self.problem.excluded

    @property
    def has_backward(self) -> bool:
        """Whether the workload has been seen to make a backward pass."""
        return bool(self.session.history.baseline.steps.get("backwards"))

    @property
    def steps_to_fail(self) -> int | None:
        """How many steps a run needs to meet the failure, if that is always the same, and less than half of them."""
        if not self.traits.can_end_early:
            return None
        failures = (self.verdict_of(seen.trial) for seen in self.observations if seen.outcome != PASS)
        steps, counts = {each.mismatch.get("step") for each in failures}, self.session.history.baseline.steps
        step, whole = steps.pop() if len(steps) == 1 else None, counts.get("updates") or counts.get("calls", 0)
        return step + 1 if step is not None and 2 * (step + 1) < whole else None

    def traits_as(self, kind: type[T]) -> T:
        assert isinstance(self.traits, kind)
        return self.traits

    def changes(self, on: int) -> list[ChangeInfo]:
        return [self.session.state.changes[place] for place in members(on)]

    def place_in_words(self, place: tuple[str, int]) -> str:
        """Returns a file and a line, from the workload's folder if the file lies within that."""
        return f"{place[0].removeprefix(f'{self.source.folder}/')}:{place[1]}"

    def with_changes(self, job: J, on: int) -> J:
        changes, order = self.changes(on), self.traits.variables
        variables = sorted((each for each in changes if each.kind == "env"), key=lambda each: order.index(each.id))
        return replace(
            job, on=[each.id for each in changes], environment={each.target: each.value for each in variables}
        )

    def side_trial(self, variant: str, on: int | None = None) -> Trial | None:
        """Returns the latest side trial that still holds. One that the user killed counts, so that it is not rerun."""
        for trial in reversed(self.session.history.side_trials.get(variant, [])):
            if on in (None, trial.on) and trial.set_aside in ("", KILLED) and self.is_current(trial):
                return trial
        return None

    def runs_of(self, variant: str, on: int) -> list[Trial]:
        """Returns all of a set's side trials that still hold, for a question that takes more than one."""
        trials = self.session.history.side_trials.get(variant, [])
        return [trial for trial in trials if trial.on == on and not trial.set_aside and self.is_current(trial)]

    def require(self, need: JobNeeded) -> Trial:
        """Returns the side trial that `need` asks for, or raises `need` if that has not run yet."""
        if (trial := self.side_trial(need.request.variant, need.request.on)) is None:
            raise need
        return trial

    def counts(self, trial: Trial) -> bool:
        unjudged = self.session.state.options.manual and trial.on not in self._marked_sets
        return self.is_current(trial) and not unjudged

    def is_current(self, trial: Trial) -> bool:
        return not self.session.history.is_outdated(trial) and not trial.on & ~self.present

    def awaiting_verdict(self) -> Trial | None:
        history = self.session.history
        if not self.session.state.options.manual:
            return None
        trials = (history.trials[number] for number in history.sequence)
        return next((trial for trial in trials if self.is_current(trial) and not self.counts(trial)), None)

    def spare(self) -> list[Observation]:
        return [self.observe(trial) for trial in self.session.history.spare.values() if self.counts(trial)]

    def verdict(self, trial: Trial) -> Verdict:
        """Returns the verdict after the user's marks. A mark is about what no run sees, so it covers its whole set."""
        mark = self.session.history.marks.get(trial.number) or self._marked_sets.get(trial.on)
        if mark == "good":
            return Verdict(Status.PASS, idle=trial.verdict.idle)
        if mark == "skip":
            return Verdict(Status.INVALID, "skipped", "invalid: skipped")
        return self._bad if mark == "bad" and not trial.verdict.status.failed else trial.verdict

    def verdict_of(self, number: int) -> Verdict:
        return self.verdict(self.session.history.trials[number])

    def worst_at(self, on: int) -> Verdict | None:
        """Returns this set's worst verdict: a failure if it ever showed one, or else a pass if it had one."""
        verdicts = [self.verdict_of(seen.trial) for seen in self.observations if seen.on == on | self.problem.pinned]
        return max(verdicts, key=lambda verdict: (verdict.status.failed, verdict.status == Status.PASS), default=None)

    def observe(self, trial: Trial) -> Observation:
        verdict = self.verdict(trial)
        as_wrong_result = verdict.signature.replace(Status.WRONG_GRADIENT, Status.WRONG_RESULT, 1)
        return Observation(
            trial.number,
            trial.on,
            PASS if verdict.status == Status.PASS else verdict.signature,
            judged=verdict.status != Status.INVALID,
            margin=verdict.margin,
            clean=trial.clean or trial.on in self._marked_sets,
            idle=mask_of(self._places[change] for change in verdict.idle if change in self._places),
            family=verdict.family,
            in_turn=trial.in_turn,
            may_follow=as_wrong_result if verdict.status == Status.WRONG_GRADIENT else "",
        )

    def _start_over(self) -> None:
        session, history, options = self.session, self.session.history, self.session.state.options
        changes, self.present = session.state.changes, session.present
        self.traits = wire.convert(session.state.traits, self._traits_type)
        self.observations, self._read = [], 0
        self._places = {change.id: place for place, change in enumerate(changes)}
        self.swaps = mask_of(place for place, change in enumerate(changes) if change.is_swap)
        marked = [(history.trials[number], mark) for number, mark in history.marks.items() if number in history.trials]
        marked = [(trial, mark) for trial, mark in marked if not trial.variant]
        # A skip is about one run; unless a person judges every run, the set may be tried again.
        self._marked_sets = {
            trial.on: mark for trial, mark in marked if self.is_current(trial) and (mark != "skip" or options.manual)
        }
        # A trial marked bad shows the failure that is being hunted, if there is one.
        failed = (trial for trial in history.trials.values() if trial.verdict.status.failed)
        failures = (trial for trial in failed if self.is_current(trial) and not trial.variant)
        hunted = next((trial.verdict for trial in failures if self._marked_sets.get(trial.on) != "good"), _BAD)
        self._bad = _BAD if options.manual else replace(_BAD, status=hunted.status, signature=hunted.signature)
        pins = dict.fromkeys(self.traits.always_on, "on") | history.pins
        self.problem = Problem(
            size=len(changes),
            kernels=[change.kernel for change in changes],
            pinned=session.mask(change for change in pins if pins[change] == "on") & self.present,
            excluded=session.mask(change for change in pins if pins[change] == "off")
            | ((1 << len(changes)) - 1 & ~self.present),
            focus=session.mask(history.focus),
            repeat=options.repeat,
            cure=options.cure,
            remedies=session.mask(self.traits.remedies),
            trusting=options.manual,
        )
