"""What an analysis may put beside a run, to see more of it than the oracle does."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol, cast

from kbisect.changes.applying import Interposer
from kbisect.execution.lockstep import Lockstep
from kbisect.oracle.following import Judging
from kbisect.oracle.observed import Observed
from kbisect.oracle.rules import Criteria
from kbisect.oracle.tape import Recorded, Tape
from kbisect.process.jobs import Worker


class Onlooker(Protocol):
    suite: str  # the inputs that it looks at

    def watching(self, lockstep: Lockstep) -> AbstractContextManager[Any]:
        """Is held round each run on those. It may end one, with `PartedError`."""

    def judging(self, tape: Tape, criteria: Criteria) -> Judging:
        """The pass that a trial takes."""

    def around(
        self, change_id: str, original: Callable[..., Any], replacement: Callable[..., Any]
    ) -> Callable[..., Any]:
        """What stands at each swap that is on."""

    def returned(self, recorded: Recorded, observed: Observed) -> None:
        """What a trial's workload gave back at its end."""

    def report(self) -> None:
        """All that it has so far: the process may be about to end."""


def onlooker_of(worker: Worker, process: str = "") -> Onlooker | None:
    return cast(Onlooker, worker.job.onlooker.value.start(worker, process)) if worker.job.onlooker else None


def nested(*layers: Interposer | None) -> Interposer | None:
    """The first is the innermost."""

    def around(change_id: str, original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
        for layer in filter(None, layers):
            replacement = layer(change_id, original, replacement)
        return replacement

    return around if any(layers) else None
