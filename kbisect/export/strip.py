"""A set of changes drawn as a strip, so that a column of them shows the set narrowing."""

from kbisect.bits import mask_of, members

_LEVELS = "·▂▄▅▇"
_WIDEST_CELL = 3


class StripPainter:
    def __init__(self, changes: int, width: int) -> None:
        places = members(changes)
        cells = min(max(width, 1), len(places))
        self._repeat = min(_WIDEST_CELL, max(1, width // max(1, cells)))
        spans = [places[cell * len(places) // cells : (cell + 1) * len(places) // cells] for cell in range(cells)]
        self._cells = [(mask_of(span), len(span)) for span in spans]
        self.width = cells * self._repeat

    def paint(self, on: int) -> str:
        glyphs = []
        for mask, size in self._cells:
            count = (on & mask).bit_count()
            # Only none and all get the end levels, so that one change among hundreds still shows.
            level = 0 if count == 0 else len(_LEVELS) - 1 if count == size else 1 + 3 * count // size
            glyphs.append(_LEVELS[level] * self._repeat)
        return "".join(glyphs)
