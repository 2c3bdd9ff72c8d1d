"""The tensors that the reference's modules got and made in a few steps, and how far each is from float64."""

import shutil
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import msgspec
import numpy as np
import torch

from kbisect.oracle.leaves import checksum, dense
from kbisect.oracle.observed import narrowest
from kbisect.oracle.reference import sample_of
from kbisect.oracle.tolerance import Noise

T = TypeVar("T")
MOST_BYTES = 8 << 30  # of whole tensors. Past it, samples are kept
_SAMPLE, _ALIGNMENT = 1 << 14, 16


@dataclass
class Entry:
    start: int
    length: int  # in bytes
    shape: tuple[int, ...]
    dtype: str
    is_whole: bool


@dataclass
class Index:
    entries: dict[str, dict[str, Entry]] = field(default_factory=dict)  # by edge, then by name
    events: dict[str, tuple[int, int]] = field(default_factory=dict)  # the stretch of the tape that each call made
    tokens: dict[int, list[list[int]]] = field(default_factory=dict)  # by step
    narrowest: str = "float64"


class ModuleStore:
    def __init__(self, folder: Path, is_new: bool) -> None:
        self._folder, self._data = folder, folder / "tensors"
        self._index_file = folder / "index"
        self.index = Index() if is_new else _read(self._index_file, Index, Index())
        self._known: dict[str, Entry] = {}  # by checksum: most outputs are inputs too
        self._end = 0
        if is_new:
            folder.mkdir(parents=True, exist_ok=True)
            self._room = min(MOST_BYTES, shutil.disk_usage(folder).free // 4)

    @property
    def narrowest(self) -> torch.dtype:
        return getattr(torch, self.index.narrowest)  # type: ignore[no-any-return]

    def add(self, edge: str, name: str, tensor: torch.Tensor) -> None:
        entry = self._known.get(digest := checksum(tensor))
        is_whole = entry.is_whole if entry else self._end + tensor.nbytes <= self._room or tensor.numel() <= _SAMPLE
        values = dense(tensor if is_whole else sample_of(tensor, _SAMPLE)).contiguous().cpu()
        data = values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy()
        if not (entry and np.array_equal(data, np.fromfile(self._data, np.uint8, entry.length, offset=entry.start))):
            entry = Entry(self._end, values.nbytes, tuple(tensor.shape), _name(tensor.dtype), is_whole)
            with self._data.open("ab") as file:
                self._end += file.write(data.data)
                self._end += file.write(bytes(-self._end % _ALIGNMENT))
        self.index.entries.setdefault(edge, {})[name] = self._known[digest] = entry
        if tensor.is_floating_point():
            self.index.narrowest = _name(narrowest(self.narrowest, tensor.dtype))

    def entries(self, edge: str) -> dict[str, Entry]:
        return self.index.entries.get(edge, {})

    def read(self, entry: Entry) -> torch.Tensor:
        values = self._bytes[entry.start : entry.start + entry.length].view(getattr(torch, entry.dtype))
        return values.view(entry.shape) if entry.is_whole else values

    def pair(self, entry: Entry, tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A tensor of the entry's shape, sampled as that was, and the entry, both on the tensor's device."""
        return dense(tensor if entry.is_whole else sample_of(tensor, _SAMPLE)), self.read(entry).to(tensor.device)

    def save(self) -> None:
        self._index_file.write_bytes(msgspec.msgpack.encode(self.index))

    def noise(self, mode: str) -> dict[str, dict[str, Noise | None]]:
        """By edge and name. None where float64 gave another result."""
        return defaultdict(dict, _read(self._folder / mode, dict[str, dict[str, Noise | None]], {}))

    def save_noise(self, mode: str, noise: dict[str, dict[str, Noise | None]]) -> None:
        (self._folder / mode).write_bytes(msgspec.msgpack.encode(dict(noise)))

    @cached_property
    def _bytes(self) -> torch.Tensor:
        return torch.from_file(str(self._data), False, self._data.stat().st_size, dtype=torch.uint8, device="cpu")


def _read(path: Path, kind: type[T], otherwise: T) -> T:
    return msgspec.msgpack.decode(path.read_bytes(), type=kind) if path.exists() else otherwise


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
