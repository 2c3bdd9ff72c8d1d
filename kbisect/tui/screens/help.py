"""Every key, and what the glyphs mean."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen

from kbisect.tui import keys
from kbisect.tui.palette import MIXED, OFF, ON, STANDINGS, Palette
from kbisect.tui.widgets.page import Page


class HelpScreen(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,q", "dismiss", "Close")]

    def compose(self) -> ComposeResult:
        palette = Palette.of(self.app)
        legend = [Text(f"{ON} on"), Text(f"{OFF} off"), Text(f"{MIXED} partly on")]
        legend += [Text.assemble((glyph, palette.standing(name)), f" {name}") for name, glyph in STANDINGS.items()]
        lines = [Text("   ").join(legend[:5]), Text("   ").join(legend[5:])]
        for title, section in keys.SECTIONS.items():
            lines += [Text(), Text.assemble((title, "bold"))]
            lines += [Text.assemble((f"{key.shown:>8}  ", palette.accent), key.help) for key in section]
        page = Page(id="help")
        page.text, page.border_title, page.border_subtitle = Text("\n").join(lines), "Help", "↑ ↓ scroll · esc closes"
        yield page
