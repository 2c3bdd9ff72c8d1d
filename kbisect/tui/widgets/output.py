"""A trial's output, as text whatever bytes it holds."""

from typing import ClassVar

from rich.cells import chop_cells
from rich.text import Text
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.strip import Strip

from kbisect.export.text import printable
from kbisect.tui.widgets.rows import TextLines

_LONGEST_LINE = 4000
# Only this many of the last lines are wrapped and kept. The log file has the rest.
_MOST_LINES = 3000


class OutputPane(TextLines):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("k", "scroll_up", show=False),
        Binding("j", "scroll_down", show=False),
    ]

    def __init__(self) -> None:
        super().__init__(id="output")
        self.lines: list[str] = []
        self._data = b""
        self._trial: int | None = None

    def show(self, trial: int | None, data: bytes) -> None:
        if (trial, data) != (self._trial, self._data):
            follow = trial != self._trial or self.is_vertical_scroll_end
            self._trial, self._data = trial, data
            self._wrap(follow)

    def on_resize(self) -> None:
        self._wrap(follow=True)

    def render_line(self, y: int) -> Strip:
        index = y + round(self.scroll_y)
        if not self.lines and not index:
            return self.strip_of(Text.assemble(("No output.", self.palette.dim)), self.rich_style)
        return self.strip_of(Text(self.lines[index] if index < len(self.lines) else ""), self.rich_style)

    def _wrap(self, follow: bool) -> None:
        width = max(10, self.content_size.width - 1)
        raw = self._data.splitlines()
        rows: list[str] = []
        while raw and len(rows) < _MOST_LINES:
            whole = raw.pop()
            line = printable(whole[:_LONGEST_LINE].decode(errors="backslashreplace")).expandtabs(4)
            line += f" [{len(whole) - _LONGEST_LINE:,} more bytes]" if len(whole) > _LONGEST_LINE else ""
            pieces = (
                [line[start : start + width] for start in range(0, len(line), width)]
                if line.isascii()
                else chop_cells(line, width)
            )
            rows += reversed(pieces or [""])
        self.lines = ([f"[{len(raw):,} earlier lines are in the log file]"] if raw else []) + rows[::-1]
        self.virtual_size = Size(0, len(self.lines))
        if follow:
            self.scroll_end(animate=False, x_axis=False)
        self.refresh()
