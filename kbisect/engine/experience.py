"""What the recorded trials say about the next ones: how long they may take, and what the baseline is like."""

from itertools import islice

from kbisect.engine import timeouts, variants
from kbisect.engine.view import JournalView
from kbisect.engine.workers import Workers
from kbisect.model import spread
from kbisect.model.trial import Status, Trial
from kbisect.process.task import Limit
from kbisect.search.model import Request
from kbisect.workloads.cuda.planner import MUTANTS

RETRY_ALONE = "tried again alone"
RETRY_LONGER = "tried again with more time"


class Experience:
    def __init__(self, workers: Workers, view: JournalView) -> None:
        self.workers, self.view, self.session = workers, view, workers.session
        self._revision: int | None = None

    def must_run_alone(self, on: int) -> bool:
        self.review()
        return bool(self.session.state.traits.get("slower_than")) or on in self._crowded

    def lacks_baseline_values(self) -> bool:
        self.review()
        return self._saw_values and spread.sample(self.baseline_values) is None and self.baseline_gives_values

    def limit(self, on: int) -> Limit:
        self.review()
        return timeouts.trial_limit(self.workers.chosen_timeout, self._slowest, on in self.hurried)

    def limit_for(self, request: Request) -> Limit:
        limit = self.limit(request.on)
        if request.purpose == MUTANTS:
            return timeouts.for_mutants(self.session.state.options.timeout, self._slowest_gate)
        return timeouts.for_instruments(limit) if request.variant in (variants.SPEED, variants.SANITIZE) else limit

    def review(self) -> None:
        """Keep up with what the recorded trials say about limits and baselines."""
        history = self.session.history
        self.view.update()
        if self._revision != history.revision:
            self._revision, self._reviewed = history.revision, 0
            self._slowest: float | None = None
            self._slowest_gate = 0.0
            self.hurried: set[int] = set()
            self._crowded: set[int] = set()
            self.baseline_values: list[list[float]] = []
            self.baseline_compiles = False
            self._saw_values, self._valueless_baselines = False, 0
        unseen = islice(reversed(history.trials.values()), len(history.trials) - self._reviewed)
        for trial in reversed(list(unseen)):
            if self.view.is_current(trial):
                self._take_in(trial)
        self._reviewed = len(history.trials)

    @property
    def baseline_gives_values(self) -> bool:
        """A baseline that keeps failing has no spread, and then any finite value passes."""
        return self._valueless_baselines <= 1 + 2 * len(self.baseline_values)

    def _take_in(self, trial: Trial) -> None:
        verdict = trial.verdict
        if variants.looks_at_calls(trial.variant) or trial.variant in (variants.SPEED, variants.SANITIZE):
            return
        if trial.purpose == "gate" and verdict.status == Status.PASS:
            self._slowest_gate = max(self._slowest_gate, trial.seconds)
        if verdict.status in (Status.PASS, Status.WRONG_RESULT, Status.WRONG_GRADIENT, Status.SLOW):
            self._slowest = max(self._slowest or 0.0, trial.seconds)
        if trial.set_aside == RETRY_LONGER:
            self.hurried.add(trial.on)
        if trial.set_aside in (RETRY_LONGER, RETRY_ALONE):
            self._crowded.add(trial.on)
        self._saw_values |= verdict.values is not None
        if not (trial.on or trial.set_aside or trial.variant):
            self.baseline_compiles |= bool(verdict.compile.get("graphs")) or (
                verdict.status == Status.COMPILE_ERROR and bool(verdict.compile)
            )
            if verdict.values is not None and verdict.status == Status.PASS:
                self.baseline_values.append(verdict.values)
            else:
                self._valueless_baselines += 1
