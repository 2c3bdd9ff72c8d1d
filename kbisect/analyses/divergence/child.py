"""The tracer: it records the reference's modules, calibrates them, or compares a trial's with them."""

import multiprocessing
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kbisect.analyses.divergence.calls import CallLog
from kbisect.analyses.divergence.focus import Focus
from kbisect.analyses.divergence.follower import Follower
from kbisect.analyses.divergence.following import Noting
from kbisect.analyses.divergence.keeping import Keeper
from kbisect.analyses.divergence.parts import Calibrator, Part, Recorder
from kbisect.execution.lockstep import Lockstep
from kbisect.model.divergence import Trace
from kbisect.model.trial import Status, Verdict
from kbisect.oracle.following import Calibrating, Judging, Recording
from kbisect.oracle.observed import Observed
from kbisect.oracle.rules import Criteria
from kbisect.oracle.tape import Recorded, Tape
from kbisect.process.jobs import Worker
from kbisect.process.messages import Progress


class Tracer:
    def __init__(self, order: Focus, worker: Worker, process: str) -> None:
        self.suite, self._order, self._worker, self._process = order.suite, order, worker, process
        self._calls = CallLog(lambda change: isinstance(self._part, Follower) and self._part.note_kernel(change))
        self._part: Part | None = None

    @contextmanager
    def watching(self, lockstep: Lockstep) -> Iterator[None]:
        order, folder = self._order, self._worker.reference / f"modules-{self._process}"
        if isinstance(lockstep.run, Noting):
            rank = os.environ.get("RANK") or (multiprocessing.parent_process() and self._process)
            keeper = Keeper(Path(order.keep_in), order.keep_as + (f"-rank-{rank}" if rank and self._process else ""))
            self._part = Follower(order, folder, lockstep, keeper, self._send)
        elif isinstance(lockstep.run, Recording | Calibrating):
            self._part = (Calibrator if lockstep.run.is_wide else Recorder)(order, folder, lockstep)
        else:
            yield
            return
        try:
            with self._part.running():
                yield
        finally:
            self.report()

    def judging(self, tape: Tape, criteria: Criteria) -> Judging:
        return Noting(tape, criteria, lets_go=self._order.mode != "own")

    def around(
        self, change_id: str, original: Callable[..., Any], replacement: Callable[..., Any]
    ) -> Callable[..., Any]:
        return self._calls.around(change_id, original, replacement)

    def returned(self, recorded: Recorded, observed: Observed) -> None:
        if isinstance(self._part, Follower):
            self._part.returned(recorded, observed)
            self.report()

    def report(self) -> None:
        if self._part:
            self._part.report()

    def _send(self, trace: Trace) -> None:
        trace.ran = self._calls.rows if self._order.mode == "free" else []
        self._worker.reporter.send(Progress(f"trace {self._process}", Verdict(Status.PASS, traces=[trace])))
