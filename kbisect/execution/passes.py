"""The four ways to run an instance: as the reference, in float64, with its near-ties flipped, and on trial."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from kbisect.errors import name_some
from kbisect.execution.instance import ModelInstance
from kbisect.execution.lockstep import Lockstep, Scope
from kbisect.execution.observing import Call, Enter, observe, observe_in_float64
from kbisect.execution.onlooker import Onlooker
from kbisect.execution.trouble import own_work
from kbisect.model.rows import Steps
from kbisect.model.trial import Status, Verdict
from kbisect.oracle.finiteness import first_not_finite
from kbisect.oracle.following import Calibrating, Flipping, Judging, PartedError, Pass, Recording
from kbisect.oracle.leaves import map_tensors
from kbisect.oracle.observed import GRADIENT, Observed, gradient_of
from kbisect.oracle.rules import Criteria
from kbisect.oracle.tape import Recorded, Tape
from kbisect.oracle.weights import Matching, print_of

# Inputs past this size are calibrated on the first rows of their batch.
_MOST_BYTES_TO_WIDEN = 512 << 20


@dataclass
class Passes:
    """`call` stands for the instance's model. `scope` is held round the user's code, and `lifted` undoes it."""

    instance: ModelInstance
    call: Call
    criteria: Criteria
    enter: Enter = lambda _: None
    scope: Scope = nullcontext
    lifted: Scope = nullcontext
    note: Callable[[str], object] = lambda _: None
    onlooker: Onlooker | None = None
    lockstep: Lockstep = field(default_factory=Lockstep)  # of the latest run
    is_running: bool = False
    _phase: str = "run"

    def record(self, tape_folder: Path | None = None) -> Recorded:
        tape = Tape(tape_folder)
        recording = Recording(tape, self.criteria)
        recorded = Recorded(observed := self._observe(recording))
        recorded.tape = tape
        with own_work():
            recording.end()
            if observed.gradients:
                weights = self.instance.parameters.items()
                observed.prints = {name: print_of(weight) for name, weight in weights if weight.grad is not None}
        if recording.held_from:
            self.note(recording.note)
        return recorded

    def calibrate(self, recorded: Recorded, whole: bool) -> list[str]:
        """Returns the tensors that float64 says nothing about."""

        instance = self.instance
        tensors, given = instance.input_tensors, (instance.args, instance.kwargs)
        size = sum(tensor.nbytes for tensor in tensors)
        batch = max(tensors, key=lambda tensor: tensor.nbytes).shape[:1] if tensors else ()
        if size > _MOST_BYTES_TO_WIDEN and batch and batch[0] >= 4 and instance.hunt.is_one_call:
            rows = max(2, batch[0] * _MOST_BYTES_TO_WIDEN // size)
            # The batch may be the first input's alone, as in a matrix product, or that of each input of its length.
            for cut in ({id(tensor) for tensor in tensors if tensor.shape[:1] == batch}, {id(tensors[0])}):
                try:
                    instance.args, instance.kwargs = map_tensors(partial(_first_rows, rows, cut), given)
                    return recorded.calibrate(
                        observe_in_float64(instance, whole, self.call), observe(instance, self.call)
                    )
                except (RuntimeError, ValueError, AssertionError):
                    continue
                finally:
                    instance.args, instance.kwargs = given
        lockstep = self._lockstep(Calibrating(recorded.tape, self.criteria))
        failed = recorded.calibrate(observe_in_float64(instance, whole, self.call, lockstep))
        recorded.tape.save()
        return failed

    def flip(self, recorded: Recorded, sign: int) -> None:
        if recorded.tape.has_ties:
            recorded.allow_for(self._observe(Flipping(recorded.tape, self.criteria, sign)))

    def judge(self, recorded: Recorded) -> tuple[Verdict, Observed | None]:
        """No observation if the run parted from the reference's before its end."""
        judging, observed = (self.onlooker.judging if self.onlooker else Judging)(recorded.tape, self.criteria), None
        with suppress(PartedError):
            observed = judging.marked(self._observe(judging))
        self.enter("compare")
        unmatched = self.lockstep.matching.unmatched
        with own_work():
            if observed and recorded.observed.prints:
                unmatched = [*unmatched, *self._match_gradients(recorded, observed)]
            if observed and self.onlooker:
                self.onlooker.returned(recorded, observed)
            verdict = judging.concluded(recorded.judge(observed, self.criteria) if observed else Verdict(Status.PASS))
        if observed:
            with own_work():
                verdict.not_finite = verdict.not_finite or first_not_finite(recorded.observed.gradients)
            if self.instance.hunt.is_one_call:
                verdict.judged = Steps(calls=1, backwards=int(bool(observed.gradients)), updates=0)
            unmatched += [
                name for name in recorded.observed.results.keys() - observed.results if name.startswith("buffer")
            ]
        if unmatched:
            self.note(f"Not judged, since a change leaves nothing with its values: {name_some(sorted(unmatched))}.")
        return replace(verdict, steps=self.lockstep.counts if any(self.lockstep.counts.values()) else {}), observed

    def observe(self) -> Observed:
        return self._observe(Pass(Tape()))

    def _match_gradients(self, recorded: Recorded, observed: Observed) -> list[str]:
        prints, weights, matching = recorded.observed.prints, self.instance.parameters, Matching()
        matching.add(prints, weights, unused={name for name, weight in weights.items() if weight.grad is None})
        own = {name: gradient_of(weight) for name, weight in weights.items()}
        others = {name: each for name, each in observed.gradients.items() if name.removeprefix(GRADIENT) not in prints}
        observed.gradients = others | {GRADIENT + name: each for name, each in matching.gathered(own).items()}
        return [f"the gradient of {name}" for name in matching.unmatched]

    def _observe(self, run: Pass) -> Observed:
        self.lockstep = self._lockstep(run, self._aside)
        self.is_running = True
        try:
            return observe(self.instance, self.call, self._enter, self.scope(), self.lockstep)
        finally:
            self.is_running = False

    def _lockstep(self, run: Pass, aside: Scope = nullcontext) -> Lockstep:
        return Lockstep(run, aside, watching=self.onlooker.watching if self.onlooker else nullcontext)

    def _enter(self, phase: str) -> None:
        self._phase = phase
        self.enter(phase)

    @contextmanager
    def _aside(self) -> Iterator[None]:
        self.enter("compare")
        with self.lifted():
            yield
        self.enter(self._phase)


def _first_rows(rows: int, cut: set[int], tensor: torch.Tensor) -> torch.Tensor:
    return tensor[:rows].clone() if id(tensor) in cut else tensor
