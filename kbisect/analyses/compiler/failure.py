"""The failure that is being located, and the side trials that ask about it."""

import math
import re
from dataclasses import dataclass, field, replace

from kbisect.engine.view import JobNeeded, JournalView
from kbisect.instrument.steering.decisions import Steering
from kbisect.model.trial import Status, Trial, Verdict
from kbisect.process.jobs import RunTrial
from kbisect.search.model import Request

# A flaky failure is absent once it would have shown itself with this chance.
_POWER = 0.99
_MOST_UNJUDGED = 2
_GARBAGE = re.compile(r"(?<=: )(NaN|Inf|values)$")


@dataclass
class Failure:
    view: JournalView
    witness: Trial
    on: int
    rate: float = 1.0
    steering: Steering = field(default_factory=Steering)  # under which it shows
    first: JobNeeded | None = None  # fills the cache that it shows with

    @property
    def runs_to_rule_out(self) -> int:
        return math.ceil(math.log(1 - _POWER) / math.log(1 - self.rate)) if self.rate < 1 else 1

    def need(self, variant: str, steering: Steering, activity: str, like: Request | None = None) -> JobNeeded:
        job = RunTrial(steering=steering, needs=steering.cache_folder)
        request = (like or Request(0, ""))._replace(on=self.on, purpose="locate", variant=f"locate={variant}")
        return JobNeeded(request, job, activity, self.first)

    def runs(self, variant: str) -> list[Trial]:
        return self.view.runs_of(f"locate={variant}", self.on)

    def is_shown_by(self, trial: Trial) -> bool:
        return is_alike(trial.verdict, self.view.verdict(self.witness))

    def passes_with(self, variant: str, activity: str, lines: list[str], recompiles: bool = False) -> list[int]:
        """The trials that show it to be gone, or none."""
        steering = replace(self.steering, lines=lines, recompiles=recompiles)
        runs = self.runs(variant)
        passed = [trial.number for trial in runs if trial.verdict.status == Status.PASS]
        if any(trial.verdict.status.failed for trial in runs) or len(runs) - len(passed) >= _MOST_UNJUDGED:
            return []
        if len(passed) < self.runs_to_rule_out:
            raise self.need(variant, steering, activity)
        return passed


def is_alike(first: Verdict, second: Verdict) -> bool:
    """What a kernel reads out of bounds is a NaN in one run, and a number in the next."""
    return _GARBAGE.sub("", first.signature) == _GARBAGE.sub("", second.signature)
