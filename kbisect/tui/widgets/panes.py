"""Scrolling panes that draw only the lines in view: a list with a cursor, styled text, and a trial's output."""

import functools
from collections.abc import Callable
from typing import ClassVar, Protocol, runtime_checkable

from rich.cells import chop_cells
from rich.console import Console
from rich.style import Style, StyleType
from rich.text import Span, Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.geometry import Region, Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.widgets import Static

from kbisect.export.text import printable
from kbisect.model.ranks import output_of, ranks_in_output
from kbisect.tui.palette import Palette

_LONGEST_LINE = 4000
# Only this many of the last lines are wrapped and kept. The log file has the rest.
_MOST_LINES = 3000
_SCROLLING: list[BindingType] = [Binding("k", "scroll_up", show=False), Binding("j", "scroll_down", show=False)]


MATCH = Style(reverse=True, bold=True)


def next_match(count: int, after: int, holds: Callable[[int], bool]) -> int | None:
    """Returns the first place after this one for which `holds` is true, going round at the end."""
    return next(filter(holds, ((after + step) % count for step in range(1, count + 1))), None)


@runtime_checkable
class Searchable(Protocol):
    sought: str

    def find(self, sought: str) -> bool: ...


@functools.lru_cache(maxsize=1024)
def _strip(plain: str, base: StyleType, spans: tuple[Span, ...], style: Style, width: int, console: Console) -> Strip:
    text = Text(plain, base, spans=list(spans))
    text.truncate(width, overflow="ellipsis", pad=True)
    return Strip(text.render(console)).apply_style(style).adjust_cell_length(width, style)


class TextLines(ScrollView, can_focus=True):
    sought = ""  # in lower case
    _width, _style = 0, Style()

    def strip_of(self, text: Text, style: Style) -> Strip:
        if self.sought:
            text.highlight_words([self.sought], MATCH, case_sensitive=False)
        return _strip(text.plain, text.style, tuple(text.spans), style, self._width, self.app.console)

    def render_lines(self, crop: Region) -> list[Strip]:
        # Textual works these out anew each time that they are read, which for each line is a fifth of a frame.
        self._width, self._style = self.scrollable_content_region.width, self.rich_style
        return super().render_lines(crop)

    @property
    def palette(self) -> Palette:
        return Palette.of(self.app)


class Rows(TextLines):
    COMPONENT_CLASSES: ClassVar[set[str]] = {"rows--cursor"}
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("up,k", "move(-1)", show=False),
        Binding("down,j", "move(1)", show=False),
        Binding("pageup", "page(-1)", show=False),
        Binding("pagedown", "page(1)", show=False),
        Binding("home", "move(-1000000000)", show=False),
        Binding("end", "move(1000000000)", show=False),
        Binding("enter", "choose", show=False),
    ]

    class Moved(Message):
        """News that the user has moved the cursor."""

    class Chosen(Message):
        """News that the user has pressed enter on a row, or clicked it twice."""

    cursor = 0
    count = 0
    when_empty = ""

    def row(self, index: int, width: int, palette: Palette) -> Text:
        raise NotImplementedError

    def set_count(self, count: int) -> None:
        self.count = count
        self.cursor = max(0, min(self.cursor, count - 1))
        self.virtual_size = Size(0, count)
        self.refresh()

    def go_to(self, index: int) -> None:
        self.refresh_line(self.cursor)
        self.cursor = max(0, min(index, self.count - 1))
        self.refresh_line(self.cursor)
        top, height = round(self.scroll_y), self.scrollable_content_region.height
        if height and not top <= self.cursor < top + height:
            new_top = self.cursor if self.cursor < top else self.cursor - height + 1
            self.scroll_to(y=new_top, animate=False, immediate=True)

    def action_move(self, rows: int) -> None:
        self.go_to(self.cursor + rows)
        self.post_message(self.Moved())

    def action_page(self, pages: int) -> None:
        self.action_move(pages * max(1, self.scrollable_content_region.height - 1))

    def action_choose(self) -> None:
        if self.count:
            self.post_message(self.Chosen())

    def on_click(self, event: events.Click) -> None:
        if offset := event.get_content_offset(self):
            self.action_move(offset.y + round(self.scroll_y) - self.cursor)
            if event.chain > 1:
                self.action_choose()

    def on_resize(self) -> None:
        self.go_to(self.cursor)

    def render_line(self, y: int) -> Strip:
        index, palette = y + round(self.scroll_y), self.palette
        if index >= self.count:
            filler = f" {self.when_empty}" if index == 0 else ""
            return self.strip_of(Text.assemble((filler, palette.dim)), self.rich_style)
        here = index == self.cursor
        text = Text.assemble("▌" if here else " ", self.row(index, self._width - 1, palette))
        return self.strip_of(text, self.get_component_rich_style("rows--cursor") if here else self._style)


class Page(VerticalScroll):
    ALLOW_MAXIMIZE = True
    BINDINGS: ClassVar[list[BindingType]] = _SCROLLING

    text = Text()
    sought = ""  # in lower case
    _match = -1

    def compose(self) -> ComposeResult:
        yield Static(self.text)

    def show(self, text: Text) -> None:
        if text != self.text:
            if text.plain[:40] != self.text.plain[:40]:
                self.scroll_home(animate=False)
            self.text = text
            self._draw()

    def find(self, sought: str) -> bool:
        """Marks each match, and scrolls to the next. Returns whether there is one."""
        self.sought, self._match = sought, self._match if sought == self.sought else -1
        self._draw()
        lines = self.text.split(allow_blank=True)
        found = (
            next_match(len(lines), self._match, lambda place: sought in lines[place].plain.lower()) if sought else None
        )
        if found is not None:
            self._match, width = found, max(1, self.scrollable_content_region.width)
            self.scroll_to(y=sum(len(each.wrap(self.app.console, width)) for each in lines[:found]), animate=False)
        return found is not None

    def _draw(self) -> None:
        shown = self.text.copy()
        if self.sought:
            shown.highlight_words([self.sought], MATCH, case_sensitive=False)
        self.query(Static).first().update(shown)


class OutputPane(TextLines):
    BINDINGS: ClassVar[list[BindingType]] = _SCROLLING

    def __init__(self) -> None:
        super().__init__(id="output")
        self.lines: list[str] = []
        self._data = b""
        self._trial: int | None = None
        self.rank: int | None = None  # whose output alone is shown
        self._match = -1

    @property
    def ranks(self) -> list[int]:
        return ranks_in_output(self._data)

    def show_rank(self, rank: int | None) -> None:
        self.rank = rank
        self._wrap(follow=True)

    def find(self, sought: str) -> bool:
        """Marks each match, and scrolls to the next. Returns whether there is one."""
        self.sought, self._match = sought, self._match if sought == self.sought else -1
        self._wrap(follow=False)

        def holds(place: int) -> bool:  # a match may run on into the next row
            return 0 <= "".join(self.lines[place : place + 2]).lower().find(sought) < len(self.lines[place])

        if (found := next_match(len(self.lines), self._match, holds) if sought else None) is not None:
            self._match = found
            self.scroll_to(y=max(0, found - 1), animate=False)
        return found is not None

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
        raw = output_of(self._data, self.rank).splitlines()
        rows: list[str] = []
        while raw and (len(rows) < _MOST_LINES or self.sought):
            whole = raw.pop()
            line = printable(whole[:_LONGEST_LINE].decode(errors="backslashreplace")).expandtabs(4)
            line += f" [{len(whole) - _LONGEST_LINE:,} more bytes]" if len(whole) > _LONGEST_LINE else ""
            if line.isascii():
                pieces = [line[start : start + width] for start in range(0, len(line), width)]
            else:
                pieces = chop_cells(line, width)
            rows += reversed(pieces or [""])
        self.lines = ([f"[{len(raw):,} earlier lines are in the log file]"] if raw else []) + rows[::-1]
        self.virtual_size = Size(0, len(self.lines))
        if follow:
            self.scroll_end(animate=False, x_axis=False)
        self.refresh()
