"""What the tracer does in the reference's run, and in those in float64."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from kbisect.analyses.divergence.comparing import can_be_forced
from kbisect.analyses.divergence.focus import Focus
from kbisect.analyses.divergence.modules import Edge, ModuleCall, ModuleWatch, Tensors
from kbisect.analyses.divergence.store import ModuleStore
from kbisect.analyses.divergence.tokens import note_tokens
from kbisect.execution.lockstep import Lockstep
from kbisect.model.divergence import BACKWARD, FORWARD
from kbisect.oracle.following import Calibrating, PartedError
from kbisect.oracle.observed import Observed, is_inexact
from kbisect.oracle.reference import Reference
from kbisect.oracle.suites import SECOND_CALL
from kbisect.oracle.tape import Event
from kbisect.oracle.tolerance import measure_noise


class Part:
    """What the tracer does in one kind of run."""

    def __init__(self, order: Focus, folder: Path, lockstep: Lockstep) -> None:
        self.order, self.lockstep = order, lockstep
        self.store = ModuleStore(folder, isinstance(self, Recorder))
        first_step = int(self.order.suite == SECOND_CALL.name)
        self.watch = ModuleWatch(lockstep, self.order.steps, self.meet, self.enter_step, self.scope, first_step)

    def running(self) -> Any:
        return self.watch.hooked()

    def meet(self, edge: Edge, tensors: Tensors) -> Tensors:
        raise NotImplementedError

    def report(self) -> None:
        raise NotImplementedError

    def enter_step(self, step: int, inputs: Tensors) -> None:
        pass

    def scope(self, call: ModuleCall) -> Any:
        return nullcontext()


class Recorder(Part):
    def meet(self, edge: Edge, tensors: Tensors) -> Tensors:
        for name, tensor in tensors.items():
            self.store.add(edge.key, name, tensor)
        return {}

    def enter_step(self, step: int, inputs: Tensors) -> None:
        if not self.lockstep.trains:
            note_tokens(self.store.index.tokens, step, inputs)

    @contextmanager
    def scope(self, call: ModuleCall) -> Iterator[None]:
        first = len(events := self.lockstep.run.tape.events)
        yield
        if call.step in self.order.steps and len(events) > first:
            self.store.index.events[call.key(FORWARD)] = (first, len(events))

    def report(self) -> None:
        self.store.save()


class _WideWhenDue(Calibrating):
    """Leaves the tape's calibration alone. Each step of training starts from the reference's weights anyway."""

    is_due: Callable[[], bool]

    @property
    def is_wide(self) -> bool:  # type: ignore[override]
        return self.is_due()

    def use(self, event: Event, reference: Reference, observed: Observed) -> None:
        pass


class Calibrator(Part):
    def __init__(self, order: Focus, folder: Path, lockstep: Lockstep) -> None:
        super().__init__(order, folder, lockstep)
        self._noise = self.store.noise(self.order.mode)
        if order.mode == "own":
            assert isinstance(lockstep.run, Calibrating)
            lockstep.run = run = _WideWhenDue(lockstep.run.tape, lockstep.run.criteria)
            run.is_due = lambda: not lockstep.trains or self.watch.step in order.steps

    def enter_step(self, step: int, inputs: Tensors) -> None:
        if self.order.mode == "own" and step > max(self.order.steps):
            raise PartedError

    def meet(self, edge: Edge, tensors: Tensors) -> Tensors:
        forced, entries = {}, self.store.entries(edge.key)
        for name, tensor in tensors.items():
            if (entry := entries.get(name)) and entry.shape == tensor.shape:
                truth, expected = self.store.pair(entry, tensor)
                if is_inexact(expected):
                    may_drown = edge.direction == BACKWARD and self.store.narrowest.itemsize < 4
                    self._noise[edge.key][name] = measure_noise(expected, truth, may_drown)
                if self.order.mode == "own" and can_be_forced(edge, entry, tensor):
                    forced[name] = expected
        return forced

    def report(self) -> None:
        self.store.save_noise(self.order.mode, self._noise)
