"""Telling kbisect's own trouble from the workload's."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from kbisect.errors import OwnTrouble, UsageError, could_not_compare
from kbisect.instrument import internals
from kbisect.instrument.errors import chain_of, is_own_fault
from kbisect.model.failures import lacks_memory, own_fault, verdict_of
from kbisect.model.trial import Cause, Status, Verdict


@contextmanager
def own_work(is_for_the_user: bool = True) -> Iterator[None]:
    """Makes an exception in kbisect's own work an `OwnTrouble`, unless it arose on the device.

    With `is_for_the_user`, the work runs code that is on trial, so an exception in the user's files is left as it is.
    """
    try:
        yield
    except (UsageError, internals.MovedError):
        raise
    except Exception as error:
        verdict = verdict_of(chain := chain_of(error))
        if verdict.cause == Cause.DEVICE_FAULT or (is_for_the_user and any(each.mine for each in verdict.frames)):
            raise
        if isinstance(error, OSError | NotImplementedError) or verdict.status == Status.OUT_OF_MEMORY:
            raise OwnTrouble(could_not_compare(verdict.detail)) from error
        # The frames that led here are not yet in the exception.
        above = [(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in traceback.walk_stack(None)]
        chain[0]["places"] = [*reversed(above), *chain[0]["places"]]
        raise OwnTrouble(own_fault(chain), is_fault=True) from error


def users_failure(error: Exception) -> Verdict:
    """Returns the verdict on an exception in code that is on trial. One that kbisect's own code made is raised."""
    verdict = verdict_of(chain := chain_of(error))
    if is_own_fault(error) and verdict.status != Status.OUT_OF_MEMORY:
        raise OwnTrouble(own_fault(chain), is_fault=True) from error
    return verdict


@contextmanager
def may_fail() -> Iterator[None]:
    """Swallows a failure of the user's code or a lack of memory, but no fault of kbisect's."""
    try:
        yield
    except Exception as error:
        users_failure(error)
        release_frames(error)
    except OwnTrouble as trouble:
        if not lacks_memory(chain_of(trouble)):
            raise
        release_frames(trouble)


def release_frames(error: BaseException) -> None:
    """Lets go of the tensors of a failed run, whose exception a generator's `with` block is about to swallow.

    From Python 3.12 on, that exception is in a reference cycle. A run that filled the GPU would leave it full.
    """
    link: BaseException | None = error
    while link and link.__traceback__:
        link.__traceback__, link = None, link.__cause__
