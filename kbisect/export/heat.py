"""A kept tensor's errors as a grid of cells. It needs NumPy, so it is imported late."""

import math
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kbisect.errors import UsageError
from kbisect.model.divergence import BEYOND_MEASURE, KeptTensor

LEVELS = 4  # above the limit. 0 is within it, and one more is a NaN or an Inf
_RANGE = 1e3  # of the errors that the levels tell apart


class Element(NamedTuple):
    place: list[int]
    expected: float
    actual: float
    margin: float


@dataclass
class Grid:
    """The cells of a heat map, each of which stands for its worst element."""

    rows: list[range]
    columns: list[range]
    levels: list[list[int]]


class ErrorMap:
    """A kept tensor's errors along two axes. Over the others a cell shows the worst, unless they are held still."""

    def __init__(self, folder: Path, kept: KeptTensor) -> None:
        self.kept, path = kept, folder / kept["view"]
        try:
            if not path.resolve().is_relative_to(folder.resolve()):
                raise ValueError("it lies outside the session")
            stack = np.load(path, mmap_mode="r")
            self._padding = max(0, 3 - stack.ndim)
            self._expected, self._actual, self._margins = stack.reshape(3, *[1] * self._padding, *stack.shape[1:])
        except (OSError, ValueError, EOFError) as error:
            raise UsageError(f"The tensor that was kept in {path} cannot be read: {error}") from None
        self.shape: tuple[int, ...] = self._margins.shape
        self._origin = [0] * self._padding + kept["origin"]
        self.top = float(np.max(self._margins, where=self._margins < BEYOND_MEASURE, initial=1.0))
        self.lay_out(*self._telling_axes())

    def lay_out(self, rows: int, columns: int, held: dict[int, int] | None = None) -> None:
        self.axes, self.held = (rows, columns), held or {}
        others = tuple(axis for axis in range(len(self.shape)) if axis not in self.axes)
        plane = self._margins[self._slices()].max(others)
        self._plane = plane.T if rows > columns else plane

    def label(self, axis: int) -> str:
        return f"axis {axis - self._padding}" if axis >= self._padding else "no axis"

    def index(self, axis: int, place: int) -> int:
        """Returns the index in the whole tensor of a place in the part that was kept."""
        return self._origin[axis] + place

    def grid(self, rows: range, columns: range, height: int, width: int) -> Grid:
        cuts = [_cut(rows, height), _cut(columns, width)]
        cells = self._plane[rows.start : rows.stop, columns.start : columns.stop]
        for axis, (whole, parts) in enumerate(zip((rows, columns), cuts, strict=True)):
            cells = np.maximum.reduceat(cells, [part.start - whole.start for part in parts], axis)
        low = max(1.0, self.top / _RANGE)
        shares = np.log(np.maximum(cells, low) / low) / max(math.log(self.top / low), 1e-9)
        levels = np.where(cells <= 1, 0, np.clip(np.ceil(LEVELS * shares), 1, LEVELS))
        return Grid(cuts[0], cuts[1], np.where(cells >= BEYOND_MEASURE, LEVELS + 1, levels).astype(int).tolist())

    def worst(self, rows: range | None = None, columns: range | None = None) -> tuple[list[int], Element]:
        """Returns the worst element of these rows and columns, after its place in the part that was kept."""
        slices = self._slices({axis: part for axis, part in zip(self.axes, (rows, columns), strict=True) if part})
        block = self._margins[slices]
        offsets = np.unravel_index(block.argmax(), block.shape)
        at = [int(offset) + (part.start or 0) for offset, part in zip(offsets, slices, strict=True)]
        whole = [self.index(axis, place) for axis, place in enumerate(at)][self._padding :]
        return at, Element(whole, *(float(each[*at]) for each in (self._expected, self._actual, self._margins)))

    def _slices(self, parts: dict[int, range] | None = None) -> tuple[slice, ...]:
        parts = {axis: range(place, place + 1) for axis, place in self.held.items()} | (parts or {})
        return tuple(
            slice(parts[axis].start, parts[axis].stop) if axis in parts else slice(None)
            for axis in range(len(self.shape))
        )

    def _telling_axes(self) -> tuple[int, int]:
        """Returns the two axes along which the wrong elements are spread least evenly; or else the last two."""
        wrong, every = self._margins > 1, range(len(self.shape))

        def unevenness(axis: int) -> tuple[Any, ...]:
            shares = wrong.mean(tuple(other for other in every if other != axis))
            return self.shape[axis] > 1, round(float(shares.std() / (shares.mean() or 1)), 1), axis

        chosen = sorted(every, key=unevenness)[-2:]
        return min(chosen), max(chosen)


def _cut(whole: range, count: int) -> list[range]:
    """Cuts a range into `count` parts. Where there are more parts than elements, an element takes several."""
    edges = [whole.start + place * len(whole) // count for place in range(count + 1)]
    return [range(start, max(stop, start + 1)) for start, stop in pairwise(edges)]
