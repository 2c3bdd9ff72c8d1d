"""A scrolling pane of styled text."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.widgets import Static


class Page(VerticalScroll):
    ALLOW_MAXIMIZE = True
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("k", "scroll_up", show=False),
        Binding("j", "scroll_down", show=False),
    ]

    text = Text()

    def compose(self) -> ComposeResult:
        yield Static(self.text)

    def show(self, text: Text) -> None:
        if text != self.text:
            if text.plain[:40] != self.text.plain[:40]:
                self.scroll_home(animate=False)
            self.text = text
            self.query(Static).first().update(text)
