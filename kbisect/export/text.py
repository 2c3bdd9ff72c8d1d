"""Text that is safe to show and to save: counts, times and sets of changes in words and glyphs."""

import re
import time
from pathlib import Path

from kbisect.bits import mask_of, members
from kbisect.errors import UsageError
from kbisect.model import secrets
from kbisect.model.divergence import BEYOND_MEASURE

_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_LEVELS = "·▂▄▅▇"
_WIDEST_CELL = 3


def printable(text: str) -> str:
    """Returns text with its secrets hidden and each control code spelled out, so that it cannot steer a terminal."""
    return _UNPRINTABLE.sub(lambda found: found.group().encode("unicode_escape").decode(), secrets.hidden(text))


def one_line(text: str, longest: int = 300) -> str:
    text = printable(secrets.hidden(text)[: longest + 1]).replace("\n", "\\n").replace("\t", " ")
    return text if len(text) <= longest else text[: longest - 1] + "…"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 'es' if noun.endswith('ss') else 's'}"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.2f}s" if seconds < 1 else f"{seconds:.1f}s"
    minutes, rest = divmod(round(seconds), 60)
    if minutes < 60:
        return f"{minutes}m{rest:02d}s" if minutes else f"{rest}s"
    return f"{minutes // 60}h{minutes % 60:02d}m"


def age(moment: float) -> str:
    seconds = time.time() - moment
    for size, unit in ((86400, "day"), (3600, "hour"), (60, "minute")):
        if seconds >= size:
            return f"{count(int(seconds // size), unit)} ago"
    return "just now"


class StripPainter:
    """A painter of sets of changes, as strips of glyphs. The taller a glyph, the more of its changes are on."""

    def __init__(self, changes: int, width: int) -> None:
        places = members(changes)
        cells = min(max(width, 1), len(places))
        self._repeat = min(_WIDEST_CELL, max(1, width // max(1, cells)))
        spans = [places[cell * len(places) // cells : (cell + 1) * len(places) // cells] for cell in range(cells)]
        self._cells = [(mask_of(span), len(span)) for span in spans]

    def paint(self, on: int) -> str:
        glyphs = []
        for mask, size in self._cells:
            count = (on & mask).bit_count()
            # Only none and all get the end levels, so that one change among hundreds still shows.
            level = 0 if count == 0 else len(_LEVELS) - 1 if count == size else 1 + 3 * count // size
            glyphs.append(_LEVELS[level] * self._repeat)
        return "".join(glyphs)


def write_export(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(secrets.hidden(text), encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error


def unused_path(path: Path) -> Path:
    """Returns `path` if nothing is there, or else a numbered name beside it."""
    names = (path.with_stem(f"{path.stem}-{number}") for number in range(2, 10_000))
    return next(name for name in (path, *names) if not name.exists())


def times(margin: float | None) -> str:
    """Returns an error in words, as a multiple of its limit. Every view shows the same three digits of it."""
    if margin is None:
        return "–"
    if margin >= BEYOND_MEASURE:
        return "∞"
    if margin < 10:
        return f"{margin:.2f}×" if margin else "0"
    rounded = float(f"{float(f'{margin:.4g}'):.3g}")  # a diff's rows are saved with four
    return f"{rounded:,.0f}×" if margin < 1e6 else f"{margin:.0e}×"


def with_class(name: str, kind: str | None) -> str:
    """Returns a module's name, or the id of a change at one, with that module's class."""
    return f"{name} ({kind})" if kind else name
