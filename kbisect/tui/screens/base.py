"""What the full screens have in common."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import ClassVar

from textual.screen import Screen

from kbisect.errors import UsageError
from kbisect.export.text import printable
from kbisect.tui.keys import Key
from kbisect.tui.live import LiveHunt
from kbisect.tui.screens.dialogs import Ask
from kbisect.tui.widgets.header import Header
from kbisect.tui.widgets.panes import Searchable


class BaseScreen(Screen[None]):
    ALLOW_IN_MAXIMIZED_VIEW = "Header, Footer"
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (130, "wide")]  # noqa: RUF012
    KEYS: ClassVar[list[Key]] = []  # offered in the command palette

    @property
    def help_sections(self) -> list[str]:
        """The sections of the help for the pane that has the focus."""
        return ["Findings"]

    def redraw(self) -> None:
        """Brings the other panes into line with one whose cursor has moved."""

    def action_zoom(self) -> None:
        if self.maximized:
            self.minimize()
        elif self.focused:
            self.maximize(self.focused, container=False)

    def action_find(self) -> None:
        if isinstance(pane := self.focused, Searchable):
            self.app.push_screen(Ask("Search this pane for", pane.sought), partial(self._find, pane))
        else:
            self.tell("This pane cannot be searched. Move to another with tab.")

    def action_find_next(self) -> None:
        if isinstance(pane := self.focused, Searchable) and pane.sought:
            self._find(pane, pane.sought)
        else:
            self.tell("Move to a pane of text or to the trials with tab, and search with / first.")

    def _find(self, pane: Searchable, text: str | None) -> None:
        if not pane.find((text or "").lower()) and text:
            self.tell(f"Nothing in this pane holds {text!r}.")
        self.redraw()

    def tell(self, text: str, warning: bool = False) -> None:
        self.notify(printable(text[:1000]), severity="warning" if warning else "information", markup=False)

    @contextmanager
    def telling_errors(self) -> Iterator[None]:
        try:
            yield
        except UsageError as error:
            self.tell(str(error), warning=True)


class LiveScreen(BaseScreen):
    """A screen that shows the open hunt."""

    def __init__(self, live: LiveHunt) -> None:
        super().__init__()
        self.live, self.header = live, Header(live)

    def on_mount(self) -> None:
        self.take_in()

    def keep_up(self, has_news: bool) -> None:
        """Draws a frame. Without news, only a clock or the output has moved."""
        self.header.refresh()
        if has_news:
            self.take_in()

    def take_in(self) -> None:
        """Shows the hunt as it now stands."""
        raise NotImplementedError
