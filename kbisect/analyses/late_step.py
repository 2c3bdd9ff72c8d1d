"""Hunting one late step alone, from the state in which it was caught, and finding the samples that matter in it."""

from dataclasses import dataclass, replace
from typing import Any

from kbisect.engine.parts import Analysis
from kbisect.engine.view import JobNeeded, JournalView
from kbisect.errors import runs_in_words
from kbisect.model.result import FindingKind, Result
from kbisect.model.sections import HuntedStep
from kbisect.model.trial import Trial
from kbisect.oracle import limits
from kbisect.process.jobs import Job, Replay, RunTrial
from kbisect.search.model import Plan, Request
from kbisect.search.shrink import reduce
from kbisect.workloads.script.discovery import CatchStep, CommandTraits
from kbisect.workloads.script.parent import Command

_CATCH, _REPLAY = "catch", "replay"


@dataclass(frozen=True)
class LateStep(Analysis):
    """Once a trial has gone wrong at a late step, the reference's state is caught there, and trials begin with that."""

    def amend(self, view: JournalView, job: Job[Any]) -> None:
        if not (job.replay or isinstance(job, CatchStep)):
            job.replay = replay_of(view)

    def explain(self, view: JournalView, plan: Plan, result: Result) -> None:
        if plan.request and (late := _late_failure(view)):
            replay = _at_its_step(view, late)
            catching = Request(0, _CATCH, variant=f"{_CATCH}=step {replay.step}")
            view.require(JobNeeded(catching, CatchStep(wanted=replay), f"Catching step {replay.step}"))
            if replay.file(0).exists():
                view.require(JobNeeded(_again(late), RunTrial(replay=replay), f"Trying step {replay.step} alone"))
        if (chosen := replay_of(view)) and result.trials:
            batch = next(
                (each.verdict.batch for each in view.session.history.trials.values() if each.verdict.batch), None
            )
            result.hunted_step = HuntedStep(step=chosen.step, batch=batch, samples=None, others_fail=None)


def replay_of(view: JournalView) -> Replay | None:
    """Returns the caught step that trials run, or None while they run the script from its beginning."""
    if not isinstance(view.source, Command):
        return None
    if (own := view.source.replay(view)) or not (late := _late_failure(view)):
        return own
    replay, again = _at_its_step(view, late), view.side_trial(_again(late).variant)
    is_rechecked = (view.session.history.recheck_after or 0) >= late.number
    is_alike = again and again.verdict.signature == late.verdict.signature
    return replay if is_alike and not is_rechecked and replay.file(0).exists() else None


def _late_failure(view: JournalView) -> Trial | None:
    """Returns the first trial that failed, if a result of it was wrong at a late step of training."""
    traits, options = view.traits, view.session.state.options
    if not (isinstance(view.source, Command) and isinstance(traits, CommandTraits) and traits.trains):
        return None
    if view.source.replay(view) or view.source.has_two_sources or traits.given or options.ray or options.only:
        return None
    trials = (view.session.history.trials[seen.trial] for seen in view.observations)
    first = next((each for each in trials if each.verdict.status.failed), None)
    return (
        first
        if first and first.on and not first.at and first.verdict.mismatch.get("step", 0) >= limits.LATE_STEP
        else None
    )


def _at_its_step(view: JournalView, trial: Trial) -> Replay:
    return Replay(trial.verdict.mismatch["step"], str(view.session.folder.absolute()))


def _again(trial: Trial) -> Request:
    return Request(trial.on, _REPLAY, variant=f"{_REPLAY}=step {trial.verdict.mismatch['step']} alone")


@dataclass(frozen=True)
class SampleShrinker(Analysis):
    shrink: int | None = None  # the shrinker's option, with which 0 turns this off too

    is_optional = True

    def explain(self, view: JournalView, plan: Plan, result: Result) -> None:
        about, replay = result.hunted_step, replay_of(view)
        if plan.request or self.shrink == 0 or not (about and replay and (about["batch"] or 0) > 1):
            return
        steady = (each for each in result.findings if each.kind == FindingKind.CULPRIT and each.failure_rate == 1)
        finding = next((each for each in steady if not (each.check or each.is_hidden)), None)
        baseline = view.worst_at(0)
        if not (finding or (baseline and baseline.not_finite)):
            return
        on, tried = view.problem.pinned | view.session.mask(finding.changes if finding else []), set[str]()

        def fails(samples: list[int]) -> bool:
            request = Request(on, "shrink", variant=f"samples={runs_in_words(samples)}")
            if len(trials := tried | {request.variant}) > limits.MOST_SAMPLE_TRIALS:
                return False
            tried.update(trials)
            need = JobNeeded(
                request, RunTrial(replay=replace(replay, samples=samples)), "Finding the samples that matter"
            )
            verdict = view.require(need).verdict
            return verdict.signature == finding.signature if finding else bool(verdict.not_finite)

        everything = list(range(about["batch"] or 0))
        if (fewest := reduce(everything, fails)) != everything:
            about["samples"] = fewest
            about["others_fail"] = fails([each for each in everything if each not in fewest])
