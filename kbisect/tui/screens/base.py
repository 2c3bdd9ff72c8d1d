"""What the full screens have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from textual.screen import Screen

from kbisect.errors import UsageError
from kbisect.export.wording import printable
from kbisect.tui.keys import Key


class BaseScreen(Screen[None]):
    KEYS: ClassVar[list[Key]] = []  # offered in the command palette

    def tell(self, text: str, warning: bool = False) -> None:
        self.notify(printable(text[:1000]), severity="warning" if warning else "information", markup=False)

    @contextmanager
    def telling_errors(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self.tell(str(error), warning=True)
