"""A list with a cursor that draws only the rows in view, so that its length costs nothing."""

from typing import ClassVar

from rich.style import Style
from rich.text import Text
from textual import events
from textual.binding import Binding, BindingType
from textual.geometry import Size
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip

from kbisect.tui.palette import Palette


class TextLines(ScrollView, can_focus=True):
    def strip_of(self, text: Text, style: Style) -> Strip:
        width = self.scrollable_content_region.width
        text.truncate(width, overflow="ellipsis", pad=True)
        return Strip(text.render(self.app.console)).apply_style(style).adjust_cell_length(width, style)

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
        """By the user."""

    class Chosen(Message):
        pass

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
            self.scroll_to(
                y=self.cursor if self.cursor < top else self.cursor - height + 1, animate=False, immediate=True
            )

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
            return self.strip_of(
                Text.assemble((f" {self.when_empty}" if index == 0 else "", palette.dim)), self.rich_style
            )
        here = index == self.cursor
        text = Text.assemble("▌" if here else " ", self.row(index, self.scrollable_content_region.width - 1, palette))
        return self.strip_of(text, self.get_component_rich_style("rows--cursor") if here else self.rich_style)
