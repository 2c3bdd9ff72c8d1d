"""The driver: what a hunt file's job and a script's probe both do to take a run along the reference's tape."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from kbisect.changes.swaps import Function, Interposer, Switchboard, watched
from kbisect.execution.lockstep import Lockstep
from kbisect.execution.modules import ModuleWatch
from kbisect.execution.trouble import own_work
from kbisect.instrument.flags import set_flag
from kbisect.instrument.patches import after_import, patch
from kbisect.model.divergence import Focus, TraceMode
from kbisect.oracle.heads import Calibrator, EdgeCalibrator, Judge, Recorder, TapeHead, TieFlipper
from kbisect.oracle.suites import GIVEN
from kbisect.oracle.tape import Tape
from kbisect.oracle.tolerance import Criteria
from kbisect.process.jobs import Worker
from kbisect.process.messages import Note, Reporter


@dataclass
class Driver:
    """Gives each run of a process its head, and stands at the swaps where a diff or a fused dropout needs that."""

    reporter: Reporter = field(default_factory=Reporter)
    focus: Focus | None = None
    tracer: Callable[[Tape, Criteria, type[Judge]], Judge] | None = None
    board: Switchboard = field(default_factory=Switchboard)
    on_phase: Callable[[str], object] | None = None  # is told each phase, in the place of the reporter
    lockstep: Lockstep | None = None  # of the run in progress
    _phase: str = "run"

    @classmethod
    def of(cls, worker: Worker, process: str = "") -> "Driver":
        return cls(worker.reporter, worker.job.focus, worker.job.tracer(worker, process))

    def calibrator(self, tape: Tape, criteria: Criteria, flip: int, nudges: bool, suite: str = GIVEN.name) -> TapeHead:
        if flip:
            return TieFlipper(tape, criteria, flip)
        if self.focus and (self.focus.suite, self.focus.mode) == (suite, TraceMode.OWN):
            head: Calibrator = EdgeCalibrator(tape, criteria, self.focus.steps)
        else:
            head = Calibrator(tape, criteria)
        head.is_nudged = nudges
        return head

    def judge(self, tape: Tape, criteria: Criteria, suite: str = GIVEN.name, kind: type[Judge] = Judge) -> Judge:
        is_traced = self.focus and self.focus.suite == suite
        return self.tracer(tape, criteria, kind) if self.tracer and is_traced else kind(tape, criteria)

    @contextmanager
    def running(self, lockstep: Lockstep, suite: str = GIVEN.name) -> Iterator[Lockstep]:
        """Makes this the run in progress, and has its modules watched if a diff looks at its suite."""
        lockstep.aside = self.aside
        if self.focus and self.focus.suite == suite:
            lockstep.watching = partial(lockstep.head.watching, ModuleWatch(lockstep, self.focus))
        with patch(self, "lockstep", lockstep):
            yield lockstep

    def end(self, head: TapeHead) -> None:
        with own_work():
            head.end()
        if isinstance(head, Recorder) and head.folded_from is not None:
            self.note(
                f"There was no room to keep each step's gradients and weights, so from step {head.folded_from} on they "
                "are judged by sums of their elements, and every run trains on those sums."
            )

    def watch_swaps(self, outer: Interposer | None) -> None:
        """Readies the board for an eager trial: a tracer sees each swap's calls, and `outer` stands round that."""

        def interpose(change_id: str, original: Function, replacement: Function) -> Function:
            replacement = watched(change_id, replacement)

            def traced(*args: Any, **kwargs: Any) -> Any:
                if torch.compiler.is_compiling() or not self.lockstep:
                    return replacement(*args, **kwargs)
                return self.lockstep.head.call_swap(change_id, original, replacement)(*args, **kwargs)

            site = traced if self.focus else replacement
            return outer(change_id, original, site) if outer else site

        self.board.interposer = interpose if outer or self.focus else None

    def enter(self, phase: str) -> None:
        self._phase = phase
        (self.on_phase or self.reporter.phase)(phase)

    def note(self, text: str) -> None:
        self.reporter.send(Note(text))

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Stops the clock and lifts the swaps while the oracle works in the midst of a run."""
        (self.on_phase or self.reporter.phase)("compare")
        with self.board.lifted(forwards_too=False):
            yield
        self.enter(self._phase)


def draw_as_eager_does() -> None:
    """Has compiled code draw the same random numbers as the reference did."""
    after_import("torch._inductor.config", lambda config: set_flag(config, "fallback_random", True))
