"""Having the reference computed and calibrated before the first job that needs it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from kbisect.engine import timeouts
from kbisect.engine.workers import Workers
from kbisect.errors import name_some
from kbisect.model.trial import Status
from kbisect.process.jobs import Calibrate, Calibration, ComputeReference, Job, RunTrial
from kbisect.process.task import Task
from kbisect.wire import Tagged


def prepare_reference(workers: Workers, job: Job[Any], running: list[Job[Any]]) -> Task[Any] | None:
    """Returns the task that failed, if the untouched model does not run or does not repeat itself.

    A hunt has one reference. So has each of a workload's several models, and each choice of a hunt's sizes.
    """
    is_optional = isinstance(job, RunTrial) and job.keeps_step and not workers.view.traits.has_reference
    if not (is_optional or (job.reads_reference and workers.view.traits.has_reference)):
        return None
    if job.reference in workers.references:
        return None
    for unused in workers.references - {each.reference for each in running}:
        workers.load().discard(unused)
        workers.references.remove(unused)
    try:
        failed = _compute(workers, job, is_optional)
    finally:
        workers.status("")
    if is_optional and failed and failed.verdict and not job.onlooker:
        workers.load().discard(job.reference)
        if not job.sizes:
            workers.note(
                "Trials cannot be kept in step with a reference, so only their numbers are judged, against the "
                f"baseline's spread. With no change on: {failed.verdict.detail}"
            )
        failed = None
    if failed is None:
        workers.references.add(job.reference)
    elif failed.verdict and (job.sizes or (job.subject and not job.at)):
        whose = "The problem itself" if job.subject else "At these sizes the untouched model"
        detail = f"{whose} fails: {failed.verdict.detail}"
        failed.verdict = replace(failed.verdict, status=Status.INVALID, detail=detail, signature="invalid: reference")
    return failed


def _compute(workers: Workers, job: Job[Any], is_optional: bool) -> Task[Any] | None:
    subject, sizes, onlooker = job.subject, job.sizes, job.onlooker
    traits, is_main = workers.view.traits, not (subject or sizes)
    limit = timeouts.preparation_limit(workers.timeouts.chosen)
    if not sizes:
        workers.status("Computing the reference" + (f" for {Path(subject).stem}" if subject and not job.at else ""))
    task = workers.run(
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
            _in_float64(workers, each)
        _calibrate(workers, last)
        return None
    if traits.calibrates:
        _calibrate(workers, Calibrate(subject=subject, sizes=sizes))
    # In an eager hunt the baseline is the reference's second run. Otherwise that takes a run of its own.
    if (traits.compiles and is_main) or subject or is_optional:
        again = workers.run(RunTrial(parts=[], keeps_step=is_optional, subject=subject, sizes=sizes), limit)
        return again if again.verdict and again.verdict.status != Status.PASS else None
    return None


def _in_float64(workers: Workers, job: Calibrate) -> Task[Calibration]:
    workers.status("" if job.sizes else "Calibrating against float64")
    limit = timeouts.preparation_limit(workers.timeouts.chosen, in_float64=True)
    task = workers.run(job, limit)
    is_refused = task.verdict and task.verdict.status == Status.EXCEPTION
    return workers.run(replace(job, whole=True), limit) if is_refused else task


def _calibrate(workers: Workers, job: Calibrate) -> None:
    task = _in_float64(workers, job)
    for sign in (1, -1) if task.reply and task.reply.has_ties else ():
        workers.run(replace(job, flip=sign), task.limit)
    if job.sizes:
        return
    model = f"The model of {Path(job.subject).stem}" if job.subject else "The model"
    if task.verdict:
        workers.note(f"{model} does not run in float64 ({task.verdict.detail}), so tolerances go by dtype alone.")
    elif task.reply and task.reply.failed:
        names = name_some(task.reply.failed)
        workers.note(f"Float64 gave another result for {names}, so the tolerance there goes by dtype alone.")
