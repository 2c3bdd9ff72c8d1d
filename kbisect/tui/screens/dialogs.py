"""The screens that open over another: a question to type an answer to, one to answer with yes or no, and the help."""

from collections.abc import Callable
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Input, Static

from kbisect.export.text import one_line
from kbisect.tui import keys
from kbisect.tui.palette import MIXED, OFF, ON, STANDINGS, Palette
from kbisect.tui.widgets.panes import Page


class Ask(ModalScreen[str | None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss(None)", "Cancel")]

    def __init__(
        self,
        question: str,
        value: str = "",
        as_typed: Callable[[str], None] | None = None,
        is_secret: bool = False,
        is_a_beginning: bool = False,
    ) -> None:
        """Typing takes the place of `value`, unless that `is_a_beginning` to go on from."""
        super().__init__(classes="aside" if as_typed else "")
        self._question, self._value, self._as_typed, self._is_secret = question, value, as_typed, is_secret
        self._is_a_beginning = is_a_beginning

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(Text(one_line(self._question)))
            yield Input(self._value, compact=True, password=self._is_secret, select_on_focus=not self._is_a_beginning)
            yield Static("enter accepts · esc cancels", classes="hint")

    def on_input_changed(self, event: Input.Changed) -> None:
        if self._as_typed:
            self._as_typed(event.value)

    def on_input_submitted(self, event: Input.Submitted) -> None:
        self.dismiss(event.value)


class Confirm(ModalScreen[bool]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("y", "dismiss(True)", "Yes"),
        Binding("n,escape", "dismiss(False)", "No"),
    ]

    def __init__(self, question: str) -> None:
        super().__init__()
        self._question = question

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(Text(one_line(self._question)))
            yield Static("y yes · n no", classes="hint")


class HelpScreen(ModalScreen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,question_mark,q", "dismiss", "Close")]

    def __init__(self, first: list[str]) -> None:
        """`first` are the titles of the sections that belong to the pane which has the focus."""
        super().__init__()
        self._first = first

    def compose(self) -> ComposeResult:
        palette = Palette.of(self.app)
        legend = [Text(f"{ON} on"), Text(f"{OFF} off"), Text(f"{MIXED} partly on")]
        legend += [Text.assemble((glyph, palette.standing(name)), f" {name}") for name, glyph in STANDINGS.items()]
        lines = []
        for title in dict.fromkeys([*self._first, *keys.SECTIONS]):
            lines.append(Text.assemble((title, "bold"), ("  (here)" if title in self._first else "", palette.dim)))
            lines += [Text.assemble((f"{key.shown:>8}  ", palette.accent), key.help) for key in keys.SECTIONS[title]]
            lines.append(Text())
        lines += [Text("   ").join(legend[:5]), Text("   ").join(legend[5:])]
        page = Page(id="help")
        page.text, page.border_title, page.border_subtitle = Text("\n").join(lines), "Help", "↑ ↓ scroll · esc closes"
        yield page
