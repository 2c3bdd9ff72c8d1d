"""Having the reference computed and calibrated before the first job that needs it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from kbisect.engine import timeouts
from kbisect.engine.workers import Steps, Workers
from kbisect.errors import name_some
from kbisect.model.trial import Status
from kbisect.process.jobs import Calibrate, Calibration, ComputeReference, Job, RunTrial
from kbisect.process.task import Task
from kbisect.wire import Tagged


def lacks_reference(workers: Workers, job: Job[Any]) -> bool:
    """A hunt has one reference. So has each of a workload's several models, and each choice of a hunt's sizes."""
    reads_one = _is_optional(workers, job) or (job.reads_reference and workers.view.traits.has_reference)
    return reads_one and job.reference not in workers.references


def _is_optional(workers: Workers, job: Job[Any]) -> bool:
    traits = workers.view.traits
    return isinstance(job, RunTrial) and (traits.may_lack_reference if traits.has_reference else job.keeps_step)


def prepare_reference(workers: Workers, job: Job[Any], running: list[Job[Any]]) -> Steps[Task[Any] | None]:
    """Returns the task that failed, if the untouched model does not run or does not repeat itself."""
    is_optional = _is_optional(workers, job)
    for unused in workers.references - {each.reference for each in running}:
        workers.load().discard(unused)
        workers.references.remove(unused)
    try:
        failed = yield from _compute(workers, job, is_optional, is_crowded=bool(running))
    finally:
        workers.status("")
    if is_optional and failed and failed.verdict and not job.onlooker:
        workers.load().discard(job.reference)
        if not job.sizes:
            is_a_test = not workers.view.traits.has_reference
            rule = "their numbers are judged, against the baseline's spread" if is_a_test else "how they end is judged"
            workers.note(
                f"Trials cannot be kept in step with a reference, so only {rule}. With no change on: "
                f"{failed.verdict.detail}"
            )
        failed = None
    if failed is None:
        workers.references.add(job.reference)
    elif running and _ran_out_of_memory(failed):
        return failed  # to be tried again alone
    elif failed.verdict and (job.sizes or (job.subject and not job.at)):
        whose = "The problem itself" if job.subject else "At these sizes the untouched model"
        detail = f"{whose} fails: {failed.verdict.detail}"
        failed.verdict = replace(failed.verdict, status=Status.INVALID, detail=detail, signature="invalid: reference")
    return failed


def _compute(workers: Workers, job: Job[Any], is_optional: bool, is_crowded: bool) -> Steps[Task[Any] | None]:
    subject, sizes, onlooker = job.subject, job.sizes, job.onlooker
    traits, is_main = workers.view.traits, not (subject or sizes)
    limit = timeouts.preparation_limit(workers.timeouts.chosen)
    if not sizes:
        workers.status("Computing the reference" + (f" for {Path(subject).stem}" if subject and not job.at else ""))
    task = yield from workers.attempts(
        ComputeReference(subject=subject, sizes=sizes, onlooker=onlooker),
        limit,
        refusal_is_fatal=is_main and not is_optional,
    )
    if task.verdict:
        return task
    if task.reply != "cpu":
        workers.load().warms_up = False
    if onlooker:
        *aside, last = (Calibrate(onlooker=Tagged(each)) for each in onlooker.value.calibrations)
        for each in aside:
            yield from _in_float64(workers, each)
        yield from _calibrate(workers, last, False)
        return None
    if traits.calibrates:
        starved = yield from _calibrate(workers, Calibrate(subject=subject, sizes=sizes), is_crowded)
        if starved:
            return starved
    # In an eager hunt the baseline is the reference's second run. Otherwise that takes a run of its own.
    if (traits.compiles and is_main) or subject or is_optional:
        again = yield from workers.attempts(
            RunTrial(parts=[], keeps_step=is_optional, subject=subject, sizes=sizes), limit
        )
        return again if again.verdict and again.verdict.status != Status.PASS else None
    return None


def _in_float64(workers: Workers, job: Calibrate) -> Steps[Task[Calibration]]:
    workers.status("" if job.sizes or job.subject else "Calibrating against float64")
    limit = timeouts.preparation_limit(workers.timeouts.chosen, in_float64=True)
    task = yield from workers.attempts(job, limit)
    is_refused = task.verdict and task.verdict.status == Status.EXCEPTION
    return (yield from workers.attempts(replace(job, whole=True), limit)) if is_refused else task


def _calibrate(workers: Workers, job: Calibrate, is_crowded: bool) -> Steps[Task[Any] | None]:
    """Returns its task if that lacked memory which others held: the limits must not depend on the neighbours."""
    task = yield from _in_float64(workers, job)
    if is_crowded and _ran_out_of_memory(task):
        return task
    for sign in (1, -1) if task.reply and task.reply.has_ties else ():
        yield from workers.attempts(replace(job, flip=sign), task.limit)
    if job.sizes:
        return None
    model = f"The model of {Path(job.subject).stem}" if job.subject else "The model"
    if task.verdict:
        workers.note(f"{model} does not run in float64 ({task.verdict.detail}), so tolerances go by dtype alone.")
    elif task.reply and task.reply.failed:
        names = name_some(task.reply.failed)
        workers.note(f"Float64 gave another result for {names}, so the tolerance there goes by dtype alone.")
    return None


def _ran_out_of_memory(task: Task[Any]) -> bool:
    return task.verdict is not None and task.verdict.status == Status.OUT_OF_MEMORY
