"""Telling kbisect's own trouble from the workload's."""

from collections.abc import Iterator
from contextlib import contextmanager

from kbisect.errors import OwnTrouble, UsageError
from kbisect.instrument.errors import chain_of
from kbisect.model.failures import verdict_of


@contextmanager
def own_work() -> Iterator[None]:
    """Round saving and comparing. What fails here says nothing about a change, unless it fails in the user's code."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        verdict = verdict_of(chain_of(error))
        if "device fault" in verdict.signature or any(frame.mine for frame in verdict.frames):
            raise
        raise OwnTrouble(verdict.detail) from error
