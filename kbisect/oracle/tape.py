"""The tape: what the reference did on its way, event by event, so that a later run can be kept in step with it.

Rounding that is left to grow makes two honest runs part for good: another token, another expert, other weights. So a
later run is judged at each event, and then given the reference's side of it. Each event is judged as a call is.
"""

import io
import pickle
from dataclasses import dataclass, field, replace
from enum import StrEnum
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch

from kbisect.model.divergence import FORWARD, OUTSIDE, row_key
from kbisect.oracle import limits
from kbisect.oracle.layouts import layout_in_words
from kbisect.oracle.leaves import Leaves, Observed, checksum, dense, map_tensors
from kbisect.oracle.reference import Reference

RESULT = "result"  # the name of a run's last event
BEFORE_UPDATE = "before update {}"  # the name of the gradients that the optimizers get, where layouts may differ
HANDED = "handed to the optimizers {}"  # the name of those gradients, where there was no room for a backward pass
_ALIGNMENT = 64
_ROOM_TO_SPARE = 8  # weights stay on the GPU only where it has this many times their size free


class EventKind(StrEnum):
    CHOICE = "choice"
    CALL = "call"
    BACKWARD = "backward"
    UPDATE = "update"
    NAMED = "named"  # looked up by its name, and not met in order: a module's edge, or the run's result


CHOICE, CALL, BACKWARD, UPDATE, NAMED = EventKind


@dataclass
class TapeEvent:
    kind: EventKind
    site: int = 0  # a hash of the user's stack
    step: int = 0
    shapes: list[tuple[int, ...]] = field(default_factory=list)  # of a choice's operands
    is_whole: bool = True  # its tensors are kept whole, and not as samples
    is_close: bool = False  # a choice that rounding could flip
    is_kink: bool = False  # a choice that only moves gradients
    handed: str = ""  # for an update, the name of the gradients that its optimizers were handed, if they were
    number: int = 0  # how many ordered events came before it
    batch: dict[str, str] = field(default_factory=dict)  # checksums of a call's inputs
    not_finite: str = ""  # which tensor is not finite, unless a loss scaler skips the step
    observed: bytes | Reference = b""  # pickled, unless the tape is in memory
    calibrations: dict[str, bytes] = field(default_factory=dict)  # pickled, by the way in which float64 was run


class TensorFile:
    """Pickles values with their tensors in one file, from which those are mapped and not read."""

    def __init__(self, path: Path) -> None:
        self._path, self.size = path, path.stat().st_size if path.exists() else 0
        self._by_checksum: dict[str, int] = {}

    def dump(self, value: Any, may_share: bool = False) -> bytes:
        """Returns the pickle. With `may_share`, a tensor that equals an earlier one takes no more room."""
        store, data = self._store, io.BytesIO()

        class Pickler(pickle.Pickler):
            def persistent_id(self, each: Any) -> Any:
                return store(file, each, may_share) if isinstance(each, torch.Tensor) else None

        with self._path.open("ab") as file:
            Pickler(data).dump(value)
        return data.getvalue()

    def load(self, data: bytes) -> Any:
        path = str(self._path)
        memory = torch.from_file(path, False, self.size, dtype=torch.uint8, device="cpu") if self.size else None

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: Any) -> torch.Tensor:
                start, length, dtype, shape = place
                if memory is None or not length:
                    return torch.empty(shape, dtype=dtype, device="cpu")
                return memory[start : start + length].view(dtype).view(shape)

        return Unpickler(io.BytesIO(data)).load()

    def _store(
        self, file: BinaryIO, tensor: torch.Tensor, may_share: bool
    ) -> tuple[int, int, torch.dtype, tuple[int, ...]]:
        values = dense(tensor).as_subclass(torch.Tensor).contiguous().cpu()
        data = values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy()
        start = self._by_checksum.get(digest := checksum(tensor) if may_share else "")
        if start is None or not np.array_equal(data, np.fromfile(self._path, np.uint8, len(data), offset=start)):
            file.write(bytes(-file.tell() % _ALIGNMENT))
            start = file.tell()
            self.size = start + file.write(data.data)
        if may_share:
            file.flush()  # for the next one to be compared with
            self._by_checksum[digest] = start
        return start, len(data), values.dtype, tuple(values.shape)


class Tape:
    """The events of the reference's run: in a folder, or else in memory."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder, self.tensors = folder, TensorFile(folder / "tensors") if folder else None
        self.events: list[TapeEvent] = []
        self.named: dict[str, TapeEvent] = {}
        self.tokens: dict[int, list[list[int]]] = {}  # in a diff of a generation: what each step was fed
        self.modules: dict[str, tuple[int, float, float]] = {}  # in a diff: the sums of each one's initial weights
        self._weights: tuple[TapeEvent, Reference] | None = None
        self._latest: tuple[TapeEvent, str, Reference] | None = None  # an event is looked at before it is met
        if folder and (folder / "events").exists():  # written by this very run of kbisect, in its private folder
            self.events, self.named, self.tokens, self.modules = pickle.loads((folder / "events").read_bytes())

    def add(self, event: TapeEvent, observed: Observed, name: str = "", most: int = limits.SAMPLE) -> None:
        """Appends an event, or files it under a name. Unless it is whole, `most` elements of each tensor are kept."""
        event.number = len(self.events)
        if self.folder and self.tensors:
            self.folder.mkdir(parents=True, exist_ok=True)
            kept = Reference.portable(observed, None if event.is_whole else most)
            event.observed = self.tensors.dump(kept, may_share=name not in ("", RESULT))
        else:
            event.observed = Reference(replace(observed, results=map_tensors(torch.clone, observed.results)))
        if name:
            self.named[name] = event
        else:
            self.events.append(event)

    def reference(self, event: TapeEvent, calibration: str = "") -> Reference:
        """Returns what the reference had at an event. If that is then calibrated, the tape keeps the calibration."""
        if isinstance(event.observed, Reference):
            return event.observed
        if self._latest and self._latest[0] is event and self._latest[1] == calibration:
            return self._latest[2]
        tensors = self.tensors
        assert tensors is not None
        reference = Reference(*tensors.load(event.observed))
        if calibration in event.calibrations:
            reference.calibration = tensors.load(event.calibrations[calibration])
        reference.on_calibrated = lambda made: event.calibrations.update({calibration: tensors.dump(made)})
        self._latest = (event, calibration, reference) if event.kind != NAMED else None
        return reference

    def weights_at(self, event: TapeEvent) -> Reference:
        """Returns the latest weights that were kept whole, which for a large model are those of an earlier step."""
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
        if self.folder and (self.events or self.named):
            (self.folder / "draft").write_bytes(pickle.dumps((self.events, self.named, self.tokens, self.modules)))
            (self.folder / "draft").replace(self.folder / "events")

    def has(self, kind: EventKind) -> bool:
        return any(event.kind == kind for event in self.events)

    @property
    def not_finite(self) -> str:
        """The first loss, gradient or weight that is not finite, in words, or "" if there is none."""
        return next((f"step {each.step}: {each.not_finite}" for each in self.events if each.not_finite), "")

    @property
    def has_ties(self) -> bool:
        return any(event.is_close for event in self.events)


class Recording(NamedTuple):
    """A whole run of the reference: its tape, and what it returned."""

    tape: Tape
    result: Reference

    @classmethod
    def load(cls, folder: Path) -> "Recording":
        return cls(tape := Tape(folder), tape.reference(tape.named[RESULT]))

    def save(self, most: int | None = None) -> None:
        self.tape.add(TapeEvent(NAMED, is_whole=most is None), self.result.observed, RESULT, most or 0)
        self.tape.save()


@dataclass(eq=False)
class ModuleCall:
    step: int
    site: str
    number: int = 0  # among the module's calls in the step
    caller: "ModuleCall | None" = None
    kernels: list[str] = field(default_factory=list)  # the changes that ran in it, and not in its parts
    has_missed_a_tie: bool = False
    known_as: str = ""  # its site in the reference, if that has another name

    def key(self, direction: str) -> str:
        return row_key(self.step, direction, self.site, self.number)

    @property
    def callers(self) -> list["ModuleCall"]:
        return [self.caller, *self.caller.callers] if self.caller else []


class Edge(NamedTuple):
    """A place where tensors cross the border of a module's call. In a diff, each is an event."""

    call: ModuleCall
    is_result: bool  # the call made them; or else its caller did
    gradient: str = ""  # in a backward pass, the name of the one that crosses

    @property
    def direction(self) -> str:
        return BACKWARD.value if self.gradient else FORWARD

    @property
    def name(self) -> str:
        key = row_key(self.call.step, self.direction, self.call.known_as or self.call.site, self.call.number)
        return f"{key} {'made' if self.is_result else 'got'} {self.gradient}"

    @property
    def maker(self) -> ModuleCall:
        return self.call if self.is_result else self.call.caller or ModuleCall(self.call.step, OUTSIDE)

    def observed(self, tensors: Leaves) -> Observed:
        return Observed({}, tensors) if self.gradient else Observed(tensors)

    def can_force(self, reference: Reference, name: str, tensor: torch.Tensor) -> bool:
        """Tells whether the reference's values can be written over this tensor."""
        is_broadcast = layout_in_words(tensor) == "broadcast" and not self.gradient
        return name not in reference.sampled and reference.shape_of(name) == tensor.shape and not is_broadcast
