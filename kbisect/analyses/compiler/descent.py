"""The compiler's decisions as the changes of a search of their own, which follows one failure down the pipeline.

The search is given the decisions in the order of the pipeline. So its first cuts settle the stage and the next the
graph, and a prefix is a compilation that goes as usual up to some decision and does nothing optional after it. The last
member of a minimal set is then the decision that first makes the program wrong, with no neighbour to hide or show it.
"""

import math
import re
from dataclasses import dataclass, field, replace

from kbisect.bits import mask_of, members
from kbisect.engine.view import JobNeeded, JournalView
from kbisect.instrument.steering.decisions import Decision, Steering, Step
from kbisect.model.result import FindingKind
from kbisect.model.trial import Status, Trial, Verdict
from kbisect.process.jobs import RunTrial
from kbisect.search.model import PASS, Observation, Problem, Request
from kbisect.search.planner import Search

# A flaky failure is absent once it would have shown itself with this chance.
_POWER = 0.99
_MOST_UNJUDGED = 2
_GARBAGE = re.compile(r"(?<=: )(NaN|Inf|values)$")
_HIT, _OTHER = "hit", "other"
_STAGES = (Step.DYNAMO, Step.BACKEND, Step.AOT, Step.INDUCTOR, Step.GRAPH)


@dataclass
class Failure:
    view: JournalView
    witness: Trial
    on: int
    rate: float = 1.0
    steering: Steering = field(default_factory=Steering)  # under which the failure shows
    first: JobNeeded | None = None  # the job that fills the cache, if the failure needs a warm one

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
        """Returns the trials that show the failure to be gone once `lines` have run, or none if it is not."""
        steering = replace(self.steering, lines=lines, recompiles=recompiles)
        runs = self.runs(variant)
        passed = [trial.number for trial in runs if trial.verdict.status == Status.PASS]
        if any(trial.verdict.status.failed for trial in runs) or len(runs) - len(passed) >= _MOST_UNJUDGED:
            return []
        if len(passed) < self.runs_to_rule_out:
            raise self.need(variant, steering, activity)
        return passed


def is_alike(first: Verdict, second: Verdict) -> bool:
    """Returns whether two failures match, but for NaN, Inf or values: a read out of bounds may give any of them."""
    return _GARBAGE.sub("", first.signature) == _GARBAGE.sub("", second.signature)


@dataclass
class Descent:
    """How far the search through the compiler's decisions has come."""

    suspects: list[Decision] = field(default_factory=list)  # one of these is the last that is needed
    needed: list[Decision] = field(default_factory=list)  # proved; in the order of the pipeline
    decisive: list[Decision] = field(default_factory=list)  # with one of these off and all else on, it passed
    proof: list[int] = field(default_factory=list)
    rate: float = 1.0
    fails_eagerly: bool = False
    need: JobNeeded | None = None


class Pipeline:
    def __init__(self, failure: Failure, listing: Trial) -> None:
        self._failure, self._listing = failure, listing
        steps = (each for each in listing.verdict.decisions if each.step != Step.CACHE)
        self.decisions = sorted(steps, key=lambda each: each.step)
        self._all = (1 << len(self.decisions)) - 1

    def descend(self) -> Descent:
        failure, observations = self._failure, self._observations()
        repeat = max(failure.view.problem.repeat, failure.runs_to_rule_out)
        plan = Search(Problem(len(self.decisions), repeat=repeat)).plan(observations)
        descent = Descent(self._suspects(observations), fails_eagerly=plan.baseline_failure is not None)
        culprits = (each for each in plan.discoveries if each.outcome == _HIT and each.kind == FindingKind.CULPRIT)
        if found := next(culprits, None):
            descent.needed = [self.decisions[place] for place in members(found.changes & ~found.unproven)]
            descent.proof, descent.rate = found.proof, found.rate or 1.0
            mended = {self._all ^ seen.on for seen in observations if seen.outcome == PASS and descent.rate == 1}
            descent.decisive = [self.decisions[place] for place in members(found.changes) if 1 << place in mended]
        elif plan.request and not descent.fails_eagerly:
            on = plan.request.on
            variant = f"{on.bit_count()} of {len(self.decisions)} decisions{self._mark}{on:x}"
            activity = plan.activity.replace("suspects", "decisions").replace("change", "decision")
            descent.need = failure.need(variant, self._steering(on), f"Inside the compiler. {activity}", plan.request)
        return descent

    @property
    def _mark(self) -> str:
        return f" #{self._listing.number}:"

    def _observations(self) -> list[Observation]:
        failure, trials = self._failure, [(self._listing, self._all)]
        for variant in list(failure.view.session.history.side_trials):
            if self._mark in variant:
                on = int(variant.rpartition(":")[2], 16)
                trials += [(trial, on) for trial in failure.view.runs_of(variant, failure.on)]
        observations = []
        for trial, on in sorted(trials, key=lambda each: each[0].number):
            outcome = _HIT if failure.is_shown_by(trial) else PASS if trial.verdict.status == Status.PASS else _OTHER
            seen = Observation(trial.number, on, outcome, outcome != _OTHER, clean=trial.clean, in_turn=trial.in_turn)
            observations.append(seen)
        return observations

    def _suspects(self, observations: list[Observation]) -> list[Decision]:
        end = min((seen.on.bit_length() for seen in observations if seen.outcome == _HIT), default=0)
        prefixes = [seen.on for seen in observations if seen.outcome == PASS and not seen.on & (seen.on + 1)]
        return self.decisions[max((on.bit_length() for on in prefixes if on.bit_length() < end), default=0) : end]

    def _steering(self, on: int) -> Steering:
        # A single decision that is off is a control, and stays off whatever else would imply it.
        on |= self._implied(on) if (self._all ^ on).bit_count() > 1 else 0
        passes = [each.key for each in self.decisions if each.kind == "pass"]
        return Steering(only=[self.decisions[place].key for place in members(on)], passes=passes)

    def _implied(self, on: int) -> int:
        """Returns the decisions that those in `on` need: the stages before them, and those that made their nodes."""
        last: dict[object, int] = {}  # for a graph, or a line of it: the last decision there that is on
        for place in members(on):
            each = self.decisions[place]
            last[""] = last[each.graph] = place
            last[each.graph, each.direction] = place
            for file, line, _ in each.places:
                last[Step.DECOMPOSITION, each.graph, file, line] = place
                if each.step > Step.LOWERING:
                    last[Step.LOWERING, each.graph, file, line] = place

        def is_implied(place: int, each: Decision) -> bool:
            scopes: list[object] = [(each.step, each.graph, file, line) for file, line, _ in each.places]
            if each.step in _STAGES:
                scopes = [(each.graph, each.direction) if each.direction else each.graph]
            return any(last.get(scope, -1) > place for scope in scopes)

        return mask_of(place for place, each in enumerate(self.decisions) if is_implied(place, each))
