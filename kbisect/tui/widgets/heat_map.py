"""A tensor's errors, with a cursor, zoom, and axes to pick."""

from pathlib import Path
from typing import ClassVar

from rich.style import Style
from rich.text import Text
from textual.binding import Binding, BindingType
from textual.strip import Strip

from kbisect.errors import UsageError
from kbisect.export.heat import LEVELS, ErrorMap, Grid
from kbisect.export.text import one_line, times
from kbisect.model.divergence import KeptTensor
from kbisect.tui import keys
from kbisect.tui.widgets.panes import TextLines

_GLYPHS = "·░▒▓█N"
_GUTTER, _LINES_OF_TEXT = 7, 4
_TALLEST, _WIDEST = 2, 4  # one element, in cells


class HeatMap(TextLines):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(0, -1)", show=False),
        Binding("down,j", "move(0, 1)", show=False),
        Binding("left,h", "move(1, -1)", show=False),
        Binding("right,l", "move(1, 1)", show=False),
        *keys.bindings(keys.HEAT_MAP),
    ]

    def __init__(self, folder: Path) -> None:
        super().__init__(id="heat")
        self._folder, self._kept, self._which = folder, list[KeptTensor](), 0
        self.map: ErrorMap | None = None
        self._why_none = "No tensor differs."
        self._lines: list[Text] = []

    def show(self, kept: list[KeptTensor], why_none: str) -> None:
        if (kept, why_none) != (self._kept, self._why_none):
            self._kept, self._which, self._why_none = kept, 0, why_none
            self._open()

    def on_resize(self) -> None:
        self._draw()

    def render_line(self, y: int) -> Strip:
        return self.strip_of(self._lines[y].copy() if y < len(self._lines) else Text(), self.rich_style)

    def action_next_tensor(self) -> None:
        self._which = (self._which + 1) % max(1, len(self._kept))
        self._open()

    def action_move(self, side: int, cells: int) -> None:
        if self.map:
            part, window, length = self._cell[side], self._window[side], self.map.shape[self.map.axes[side]]
            self._cursor[side] = place = min(max(0, part.stop if cells > 0 else part.start - 1), length - 1)
            self._window[side] = window if place in window else _about(place, len(window), length)
            self._draw()

    def action_zoom(self, factor: float) -> None:
        if self.map:
            for side, axis in enumerate(self.map.axes):
                length = self.map.shape[axis]
                size = min(length, max(4, round(len(self._window[side]) / factor)))
                self._window[side] = _about(self._cursor[side], size, length)
            self._draw()

    def action_next_axis(self, side: int) -> None:
        """Lays the next axis along a side. If the other side has that axis, the two change places."""
        if self.map:
            axes = list(self.map.axes)
            new = (axes[side] + 1) % len(self.map.shape)
            if new == axes[1 - side]:
                axes[1 - side] = axes[side]
            axes[side] = new
            self.map.lay_out(axes[0], axes[1])
            self.action_worst()

    def action_hold(self) -> None:
        if self.map:
            at = self.map.worst(*self._cell)[0]
            others = {axis: place for axis, place in enumerate(at) if axis not in self.map.axes}
            self.map.lay_out(*self.map.axes, {} if self.map.held else others)
            self._draw()

    def action_worst(self) -> None:
        if self.map:
            at = self.map.worst()[0]
            self._cursor = [at[axis] for axis in self.map.axes]
            self._window = [range(self.map.shape[axis]) for axis in self.map.axes]
        self._draw()

    def _open(self) -> None:
        try:
            self.map = ErrorMap(self._folder, self._kept[self._which]) if self._kept else None
        except UsageError as error:
            self.map, self._why_none = None, str(error)
        self.action_worst()

    def _draw(self) -> None:
        self.refresh()
        if (errors := self.map) is None:
            self._lines, self.border_title = [Text(one_line(self._why_none), self.palette.dim)], "Tensor"
            return
        kept, (rows, columns), size = errors.kept, self._window, self.scrollable_content_region.size
        height = max(1, min(size.height - _LINES_OF_TEXT, _TALLEST * len(rows)))
        width = max(1, min(size.width - _GUTTER - 1, _WIDEST * len(columns)))
        grid = errors.grid(rows, columns, _whole_times(height, len(rows)), _whole_times(width, len(columns)))
        self._cell = [
            next(part for part in parts if place in part)
            for parts, place in zip((grid.rows, grid.columns), self._cursor, strict=True)
        ]
        self.border_title = Text(one_line(f"{kept['name']}  {kept['dtype']}{kept['shape']}"))
        self._lines = [self._axes_line(errors), *self._grid_lines(errors, grid), self._value_line(errors)]

    def _axes_line(self, errors: ErrorMap) -> Text:
        rows, columns = errors.axes
        others = [axis for axis, length in enumerate(errors.shape) if axis not in errors.axes and length > 1]
        rest = [
            f"{errors.label(axis)} at {errors.index(axis, errors.held[axis])}" if errors.held else errors.label(axis)
            for axis in others
        ]
        over = f" · {'' if errors.held else 'worst over '}{', '.join(rest)}" if rest else ""
        return Text(f" ↓ {errors.label(rows)}  → {errors.label(columns)}{over}", self.palette.dim)

    def _grid_lines(self, errors: ErrorMap, grid: Grid) -> list[Text]:
        palette, (rows, columns) = self.palette, errors.axes
        over_limit = [palette.warning if level < LEVELS // 2 else palette.bad for level in range(LEVELS)]
        styles = [palette.dim, *over_limit, palette.accent]
        lines, previous = [], None
        for part, levels in zip(grid.rows, grid.levels, strict=True):
            is_here, label = part == self._cell[0], "" if part == previous else errors.index(rows, part.start)
            line = Text.assemble((f"{label:>{_GUTTER - 1}}", palette.dim), "▸" if is_here else " ")
            for column, level in zip(grid.columns, levels, strict=True):
                is_cursor = is_here and column == self._cell[1]
                line.append(*(("+", Style(reverse=True, bold=True)) if is_cursor else (_GLYPHS[level], styles[level])))
            lines.append(line)
            previous = part
        ruler = ""
        for place, column in enumerate(grid.columns):
            is_new = not place or column != grid.columns[place - 1]
            if is_new and (not place or place >= len(ruler) + 5):
                ruler = f"{ruler:<{place}}{errors.index(columns, column.start)}"
        legend = f" · within the limit   ░▒▓█ over it, elements up to {times(errors.top)}   N NaN or Inf"
        return [*lines, Text(" " * _GUTTER + ruler, palette.dim), Text(legend, palette.dim)]

    def _value_line(self, errors: ErrorMap) -> Text:
        element = errors.worst(*self._cell)[1]
        return Text.assemble(
            (f" {element.place}", "bold"),
            f"  expected {element.expected:.6g}  actual {element.actual:.6g}  ",
            (times(element.margin), self.palette.bad if element.margin > 1 else self.palette.dim),
        )


def _about(place: int, size: int, length: int) -> range:
    start = min(max(0, place - size // 2), length - size)
    return range(start, start + size)


def _whole_times(cells: int, elements: int) -> int:
    """Rounds `cells` down to a multiple of `elements`, if there are enough, so that all elements are drawn alike."""
    return cells // elements * elements or cells
