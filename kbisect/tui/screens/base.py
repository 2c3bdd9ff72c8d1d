"""What the full screens have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from textual.screen import Screen

from kbisect.errors import UsageError
from kbisect.export.text import printable
from kbisect.tui.keys import Key


class BaseScreen(Screen[None]):
    ALLOW_IN_MAXIMIZED_VIEW = "Header, Footer"
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (130, "wide")]  # noqa: RUF012
    KEYS: ClassVar[list[Key]] = []  # offered in the command palette

    def action_zoom(self) -> None:
        if self.maximized:
            self.minimize()
        elif self.focused:
            self.maximize(self.focused, container=False)

    def tell(self, text: str, warning: bool = False) -> None:
        self.notify(printable(text[:1000]), severity="warning" if warning else "information", markup=False)

    @contextmanager
    def telling_errors(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self.tell(str(error), warning=True)
