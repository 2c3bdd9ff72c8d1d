"""A question to type an answer to, and one to answer with yes or no."""

from collections.abc import Callable
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Input, Static

from kbisect.export.text import one_line


class Ask(ModalScreen[str | None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "dismiss(None)", "Cancel")]

    def __init__(
        self, question: str, value: str = "", as_typed: Callable[[str], None] | None = None, is_secret: bool = False
    ) -> None:
        super().__init__(classes="aside" if as_typed else "")
        self._question, self._value, self._as_typed, self._is_secret = question, value, as_typed, is_secret

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog"):
            yield Static(Text(one_line(self._question)))
            yield Input(self._value, compact=True, password=self._is_secret)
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
