"""How long a trial may take, and whether it must run alone."""

from itertools import islice
from typing import Any

from kbisect.engine.view import JournalView
from kbisect.model.trial import Status
from kbisect.process.jobs import Job, JobState
from kbisect.process.runner import Limit

RETRY_ALONE = "tried again alone"
RETRY_LONGER = "tried again with more time"

# With nothing to go by, only a run that has plainly hung is stopped.
_FIRST_RUN = 3600.0
_LEAST, _TIMES_SLOWEST = 10.0, 5.0
_RETRY_FACTOR = 3.0
# The baseline often compiles nothing, so its time says nothing about a kernel's first build.
_COLD_COMPILE = 300.0
# The reference runs in float64 too, which some GPUs do 64 times slower.
_REFERENCE_FACTOR = 10.0
_CALLS_FACTOR = 4.0  # the reference makes two calls, and eagerly


def trial_limit(chosen: float | None) -> Limit:
    return Limit(chosen or _FIRST_RUN, _FIRST_RUN)


def preparation_limit(chosen: float | None, in_float64: bool = False) -> Limit:
    return trial_limit(chosen and chosen * (_REFERENCE_FACTOR if in_float64 else _CALLS_FACTOR))


class Timeouts:
    """The time limits of trials: the user's, or else one that is derived from the trials so far."""

    def __init__(self, view: JournalView) -> None:
        self._view = view
        self._problem: object = None

    @property
    def chosen(self) -> float | None:
        return self._view.session.state.options.timeout or self._view.traits.timeout

    def limit(self, job: Job[Any], on: int) -> Limit:
        self._catch_up()
        if self.chosen or self._slowest is None:
            limit = trial_limit(self.chosen)
        else:
            slowest = max(self._slowest, self._view.traits.discovery_seconds)
            seconds = max(_LEAST, _TIMES_SLOWEST * slowest) * (_RETRY_FACTOR if on in self._hurried else 1)
            limit = Limit(seconds, _FIRST_RUN, _COLD_COMPILE)
        limit.seconds *= job.slowdown
        return limit

    @property
    def has_been_crowded(self) -> bool:
        self._catch_up()
        return bool(self._crowded)

    def must_run_alone(self, on: int) -> bool:
        self._catch_up()
        return bool(self._view.traits.slower_than) or on in self._crowded

    def reason_to_retry(self, state: JobState[Any], on: int, limit: Limit, was_alone: bool) -> str:
        """Returns why to run it again, or "". Its neighbours or a short derived limit may have made it fail."""
        self._catch_up()
        status = state.verdict and state.verdict.status
        if status in (Status.TIMEOUT, Status.OUT_OF_MEMORY) and not was_alone:
            return RETRY_ALONE
        return RETRY_LONGER if status == Status.TIMEOUT and limit.compiling and on not in self._hurried else ""

    def _catch_up(self) -> None:
        view, trials = self._view, self._view.session.history.trials
        view.update()
        if self._problem is not view.problem:
            self._problem, self._seen = view.problem, 0
            self._slowest: float | None = None  # seconds, of the trials that ran to their end
            self._hurried: set[int] = set()  # sets that were given more time
            self._crowded: set[int] = set()  # sets that must run alone
        for trial in islice(reversed(trials.values()), len(trials) - self._seen):
            if trial.instrumented or not view.is_current(trial):
                continue
            if trial.verdict.status in (Status.PASS, Status.WRONG_RESULT, Status.WRONG_GRADIENT, Status.SLOW):
                self._slowest = max(self._slowest or 0.0, trial.seconds)
            if trial.set_aside == RETRY_LONGER:
                self._hurried.add(trial.on)
            if trial.set_aside in (RETRY_LONGER, RETRY_ALONE):
                self._crowded.add(trial.on)
        self._seen = len(trials)
