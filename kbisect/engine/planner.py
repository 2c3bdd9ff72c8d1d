"""From a session to its next trials: the search, set up with all that is known of where to look first."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kbisect.bits import members
from kbisect.engine.parts import Analysis, Part, Workload
from kbisect.engine.view import JournalView
from kbisect.process.jobs import Job
from kbisect.search import fuzz
from kbisect.search.model import Plan, Request
from kbisect.search.planner import ExactSets, Planner, Search
from kbisect.session.session import Session

# How the likely suspects' weight stands to that of all the others together.
_HINT_ODDS, _SUSPECT_ODDS = 4.0, 10.0
# Not zero, since a flag may be read only once another has changed, or only by way of a copy of the whole config.
_UNREAD_WEIGHT = 0.03


class SessionPlanner:
    """A session with its workload and its analyses."""

    def __init__(self, session: Session, workload: Workload, analyses: Sequence[Analysis]) -> None:
        self.session, self.workload, self.analyses = session, workload, analyses
        self.view = JournalView(session, workload, workload.traits_type)
        self._problem: object = None
        self._key: object = None

    @property
    def parts(self) -> list[Part]:
        return sorted([*self.analyses, self.workload], key=lambda part: part.is_optional)

    def ask(self, options: dict[str, Any]) -> None:
        """Gives the analyses these options from now on, as a resume would."""
        analyses = [
            replace(each, **{name: options[name] for name in options.keys() & vars(each)}) for each in self.analyses
        ]
        for analysis in analyses:
            analysis.check(self.workload)
        self.analyses = analyses
        self.session.set_options(self.session.state.options, options)

    def plan(self) -> Plan:
        view, history = self.view, self.session.history
        view.update()
        if self._problem is not view.problem:
            self._problem, self._key, self._side_trials = view.problem, (), -1
            self._reads: list[str] | None = None  # the flags that the first failing trial read
            self._looked_at = 0
        for seen in view.observations[self._looked_at :]:
            self._reads = self._reads or history.trials[seen.trial].verdict.reads
        self._looked_at = len(view.observations)
        if (side_trials := sum(map(len, history.side_trials.values()))) != self._side_trials:
            self._side_trials = side_trials
            self._suspects = [analysis.suspects(view) for analysis in self.analyses]
        if (key := (self._reads, self._suspects)) != self._key:
            self._key = key
            self.search: Planner = self.workload.planner(view) or self._search(self._suspects)
        return self.search.plan(view.observations)

    def job_for(self, request: Request, job: Job[Any] | None = None) -> Job[Any]:
        job = self.view.with_changes(job or self.workload.trial_job(self.view, request), request.on)
        for part in self.parts:
            part.amend(self.view, job)
        return job

    def _search(self, suspects: list[dict[str, float]]) -> Planner:
        if only := self.session.state.options.only:
            return ExactSets([self.session.mask(self.view.traits.ids_of(each)) for each in only])
        return Search(replace(self.view.problem, prior=self._prior(suspects), sets=self._fuzzed_sets()))

    def _prior(self, suspects: list[dict[str, float]]) -> dict[int, float]:
        """Returns weights by place: high for suspects and what failed before an edit, low for flags never read."""
        history, present, changes = self.session.history, self.view.present, self.session.state.changes
        outdated = filter(history.is_outdated, history.trials.values())
        old = [trial.on & present for trial in outdated if trial.verdict.status.failed]
        failed = members(min(filter(None, old), key=int.bit_count, default=0))
        prior = dict.fromkeys(failed, max(2.0, _HINT_ODDS * present.bit_count() / max(1, len(failed))))
        read = set(self._reads or [])
        for place, change in enumerate(changes):
            if share := sum(shares.get(change.id, 0.0) for shares in suspects):
                prior[place] = prior.get(place, 1.0) + _SUSPECT_ODDS * share * present.bit_count()
            elif read and change.kind == "flag" and change.id not in read and ".config." in change.target:
                prior.setdefault(place, _UNREAD_WEIGHT)
        return prior

    def _fuzzed_sets(self) -> list[int] | None:
        state = self.session.state
        settings, seed = state.options.fuzz, state.options.seed or 0
        if settings is None:
            return None
        by_flag: dict[str, int] = {}
        for place, change in enumerate(state.changes):
            if change.present and change.id not in self.view.traits.always_on:
                flag = change.target if change.kind == "flag" else change.id
                by_flag[flag] = by_flag.get(flag, 0) | 1 << place
        factors = list(by_flag.values())
        if "attempts" in settings:
            return fuzz.random_sets(factors, settings["attempts"], settings["p"], seed)
        if "tuples" in settings:
            size = min(settings["tuples"], len(factors))
            return fuzz.tuples(factors, size, settings["max_combinations"], seed)
        return fuzz.covering_array(factors, seed)
