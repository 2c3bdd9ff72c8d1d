"""What the reference did on its way, event by event, so that a later run can be kept in step with it.

Rounding that is left to grow makes two honest runs part for good: another token, another expert, other weights. So a
later run is judged at each event, and then given the reference's side of it. Each event is judged as a call is.
"""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import msgspec
import torch

from kbisect.oracle.observed import Observed
from kbisect.oracle.reference import Reference

CHOICE, CALL, BACKWARD, UPDATE = "choice", "call", "backward", "update"
TAPE = "tape"  # its folder, within the reference's
_SAMPLE = 1 << 14
_ROOM_TO_SPARE = 8  # weights stay on the GPU only where it has this many times their size free


@dataclass
class Event:
    kind: str
    site: int  # a hash of the user's stack
    step: int
    shapes: list[tuple[int, ...]]  # of a choice's operands
    is_whole: bool = True  # and not a sample
    is_close: bool = False  # a choice that rounding could flip
    is_kink: bool = False  # a choice that only moves gradients
    number: int = 0
    batch: dict[str, str] = field(default_factory=dict)  # checksums of a call's inputs
    not_finite: str = ""  # which tensor is not finite, unless a loss scaler skips the step


class Tape:
    """The events of the reference's run: in a folder, or else in memory."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder, self._kept = folder, list[Reference]()
        self._weights: tuple[Event, Reference] | None = None
        is_there = folder is not None and self._index.exists()
        self.events = msgspec.msgpack.decode(self._index.read_bytes(), type=list[Event]) if is_there else []

    @property
    def _index(self) -> Path:
        assert self.folder is not None
        return self.folder / "events"

    def append(self, event: Event, observed: Observed) -> None:
        event.number = len(self.events)
        self.events.append(event)
        if self.folder:
            Reference.save(self.folder / str(event.number), observed, None if event.is_whole else _SAMPLE)
        else:
            copies = {name: leaf.clone() for name, leaf in observed.results.items()}
            self._kept.append(Reference(dataclasses.replace(observed, results=copies)))

    def reference(self, event: Event) -> Reference:
        return Reference.load(self.folder / str(event.number)) if self.folder else self._kept[event.number]

    def weights_at(self, event: Event) -> Reference:
        """The latest that were kept whole. A large model is given the same ones after every step."""
        kept = next(each for each in self.events[event.number :: -1] if each.kind == UPDATE and each.is_whole)
        if self._weights is None or self._weights[0] is not kept:
            self._weights = kept, self.reference(kept)
        weights = self._weights[1]
        if kept is not event and torch.cuda.is_initialized():
            on_host = {name: each for name, each in weights.observed.results.items() if each.is_cpu}
            # A whole step has run by now, so what is free is not the workload's.
            if _ROOM_TO_SPARE * sum(each.nbytes for each in on_host.values()) < torch.cuda.mem_get_info()[0]:
                weights.observed.results |= {name: each.cuda() for name, each in on_host.items()}
        return weights

    def save(self) -> None:
        if self.folder and self.events:
            self._index.write_bytes(msgspec.msgpack.encode(self.events))

    def has(self, kind: str) -> bool:
        return any(event.kind == kind for event in self.events)

    @property
    def not_finite(self) -> str:
        """The first loss, gradient or weight that is not finite, in words, or "" if there is none."""
        return next((f"step {each.step}: {each.not_finite}" for each in self.events if each.not_finite), "")

    @property
    def has_ties(self) -> bool:
        return any(event.is_close for event in self.events)


class Recorded(Reference):
    """A whole run of the reference: what it returned, and its tape."""

    tape: Tape

    @classmethod
    def load(cls, folder: Path) -> Self:
        recorded = super().load(folder)
        recorded.tape = Tape(folder / TAPE)
        return recorded
