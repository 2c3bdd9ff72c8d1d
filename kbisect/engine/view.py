"""A session's journal as the search's input: which trials count, with which verdicts, and where to look first."""

from dataclasses import replace

from kbisect.analyses.shadow import parent as shadowing
from kbisect.bits import mask_of, members, singles
from kbisect.engine import variants
from kbisect.model.trial import Status, Trial, Verdict
from kbisect.search import configurations
from kbisect.search.model import PASS, Observation, Plan, Problem
from kbisect.search.planner import Planner, Search
from kbisect.search.replay import Replay
from kbisect.session.session import Session
from kbisect.workloads.cuda.planner import Mutation

# How the likely suspects' weight stands to that of all the others together.
_HINT_ODDS, _SHADOW_ODDS = 4.0, 10.0
# Not zero: a flag may be read only once another has changed, or only by way of a copy of the whole config.
_UNREAD_WEIGHT = 0.03
KILLED = "killed by hand"
_BAD = Verdict(Status.WRONG_RESULT, "marked bad", "marked bad")


class JournalView:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.observations: list[Observation] = []
        self.problem = Problem(0)
        self.search: Planner = Search(self.problem)
        self._key: object = None
        self._changes: object = None
        self._revision = -1
        self._reads: list[str] | None = None  # the flags that the first failing trial read
        self._read = 0
        self._places: dict[str, int] = {}
        self._marked_sets: dict[int, str] = {}
        self._present = self.swaps = 0
        self._bad = _BAD

    def plan(self) -> Plan:
        self.update()
        return self.search.plan(self.observations)

    def update(self) -> None:
        session, history = self.session, self.session.history
        if self._changes is not session.state.changes:
            self._changes, self._present = session.state.changes, session.present
        if history.revision != self._revision:
            self._revision, self._reads = history.revision, None
            unread = history.sequence
        else:
            unread = history.sequence[self._read :]
        if self._reads is None:
            trials = (history.trials[number] for number in unread)
            self._reads = next(
                (each.verdict.reads for each in trials if each.verdict.reads and not history.is_outdated(each)), None
            )
        key = (history.revision, session.state.changes, session.state.options, self._reads, self.shadow)
        if key != self._key:
            self._start_over()
            self._key = key
        for number in history.sequence[self._read :]:
            trial = history.trials[number]
            if self.counts(trial):
                self.observations.append(self.observe(trial))
        self._read = len(history.sequence)

    @property
    def allowed(self) -> int:
        return self._present & ~self.problem.excluded

    @property
    def shadow(self) -> Trial | None:
        return self.side_trial(variants.SHADOW)

    def side_trial(self, variant: str, on: int | None = None) -> Trial | None:
        """The latest that still holds. One that the user killed is not wanted again."""
        for trial in reversed(self.session.history.side_trials.get(variant, [])):
            if on in (None, trial.on) and trial.set_aside in ("", KILLED) and self.is_current(trial):
                return trial
        return None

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
        return [self.observe(trial) for trial in self.session.history.spare.values() if self.counts(trial)]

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
        failures = (
            trial
            for trial in history.trials.values()
            if trial.verdict.status.failed and self.is_current(trial) and not trial.variant
        )
        hunted = next((trial.verdict for trial in failures if self._marked_sets.get(trial.on) != "good"), _BAD)
        self._bad = _BAD if options.manual else replace(_BAD, status=hunted.status, signature=hunted.signature)
        traits = session.state.traits
        pins = dict.fromkeys(traits.get("always_on", []), "on") | history.pins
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
            remedies=session.mask(traits.get("remedies", [])),
            sets=self._fuzzed_sets(),
            trusting=options.manual,
        )
        self.problem = problem
        meanings = traits.get("meanings", {})
        exact = [session.mask(each for typed in ids for each in meanings.get(typed, [typed])) for ids in options.only]
        if session.state.source["kind"] == "cuda":
            kernels = [change.id for change in changes if change.kind == "cuda" and change.present]
            mutants = {name: session.mask(each.id for each in changes if each.kernel == name) for name in kernels}
            self.search = Mutation({session.mask([name]): its & self.allowed for name, its in mutants.items()})
        elif session.state.source["kind"] == "solutions":
            self.search = Replay(singles(self._present & ~problem.excluded))
        else:
            self.search = Replay(exact) if options.only else Search(problem)

    def _prior(self) -> dict[int, float]:
        """First what the shadow run suspects, or what failed before an edit; last the flags that were never read."""
        history = self.session.history
        old = [
            trial.on & self._present
            for trial in history.trials.values()
            if history.is_outdated(trial) and trial.verdict.status.failed
        ]
        suspects = members(min(filter(None, old), key=int.bit_count, default=0))
        hints = dict.fromkeys(suspects, max(2.0, _HINT_ODDS * self._present.bit_count() / max(1, len(suspects))))
        for change, share in shadowing.weights(self.shadow.verdict.sites if self.shadow else []).items():
            if (place := self._places.get(change)) is not None:
                hints[place] = hints.get(place, 1.0) + _SHADOW_ODDS * share * self._present.bit_count()
        read = set(self._reads or [])
        flags = [(place, change) for place, change in enumerate(self.session.state.changes) if change.kind == "flag"]
        unread = [place for place, change in flags if read and change.id not in read and ".config." in change.target]
        return dict.fromkeys(unread, _UNREAD_WEIGHT) | hints

    def _fuzzed_sets(self) -> list[int] | None:
        state = self.session.state
        settings, seed = state.options.fuzz, state.options.seed or 0
        if settings is None:
            return None
        by_flag: dict[str, int] = {}
        for place, change in enumerate(state.changes):
            if change.present and change.id not in state.traits["always_on"]:
                flag = change.target if change.kind == "flag" else change.id
                by_flag[flag] = by_flag.get(flag, 0) | 1 << place
        factors = list(by_flag.values())
        if "attempts" in settings:
            return configurations.random_sets(factors, settings["attempts"], settings["p"], seed)
        if "tuples" in settings:
            return configurations.tuples(
                factors, min(settings["tuples"], len(factors)), settings["max_combinations"], seed
            )
        return configurations.covering_array(factors, seed)
