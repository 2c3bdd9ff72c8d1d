"""A run of CUDA kernels or mutants, as one trial for each that it reached."""

from dataclasses import replace

from kbisect.bits import lowest
from kbisect.engine.events import RunningTrial
from kbisect.model.plain import from_plain
from kbisect.model.trial import Status, Verdict
from kbisect.session.session import Session
from kbisect.workloads.cuda.planner import MUTANTS, SURPRISE


def parts_of(attempt: RunningTrial, session: Session) -> list[RunningTrial]:
    task, parts = attempt.task, []
    for order, (change, row) in enumerate(task.progress.items()):
        if "verdict" in row:
            verdict = from_plain(Verdict, row["verdict"])
        elif task.verdict and task.verdict.status.failed:
            last = {"suite": row["running"], "status": task.verdict.status, "detail": task.verdict.detail}
            detail = f"on the suite '{row['running']}': {task.verdict.detail}"
            verdict = replace(task.verdict, detail=detail, suites=[*row["suites"], last | {"kernelbench": True}])
        else:
            continue  # cancelled, or its worker was lost
        if order and is_fatal(verdict):  # an earlier mutant may have done that
            detail = f"{verdict.status.words} in a shared worker, so it runs again in a clean one"
            verdict = Verdict(Status.INVALID, detail, SURPRISE)
        own = replace(task, verdict=verdict, phase="run", clean=not order, lost=False, loading_seconds=0.0)
        own.seconds = row.get("seconds", task.limit.seconds if verdict.status == Status.TIMEOUT else 0.0)
        request = attempt.request._replace(on=session.mask([change]))
        parts.append(replace(attempt, request=request, task=own, alone=attempt.alone or attempt.purpose == MUTANTS))
    if not parts and task.verdict and task.verdict.status.failed:  # before any kernel ran, so it says nothing of them
        task.verdict = replace(task.verdict, status=Status.INVALID, signature="invalid: reference")
    return parts or [replace(attempt, request=attempt.request._replace(on=lowest(attempt.on)))]


def is_fatal(verdict: Verdict) -> bool:
    return verdict.status in (Status.CRASH, Status.TIMEOUT, Status.OUT_OF_MEMORY) or "device fault" in verdict.signature
