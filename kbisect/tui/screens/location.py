"""The descent into the compiler as it happens, and then the graph and the code that it ends at."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.widgets import Footer

from kbisect.export.text import printable
from kbisect.model.result import Finding
from kbisect.model.trial import Trial
from kbisect.tui import keys, pages
from kbisect.tui.live import LiveHunt
from kbisect.tui.palette import Palette
from kbisect.tui.screens.finding_actions import FindingActions
from kbisect.tui.widgets.header import Header
from kbisect.tui.widgets.page import Page


class LocationScreen(FindingActions):
    KEYS = keys.FINDING + keys.EVERYWHERE
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,L", "app.pop_screen", "Back"),
        *keys.bindings([keys.ZOOM, *KEYS], all_in_footer=True),
    ]

    def __init__(self, live: LiveHunt) -> None:
        super().__init__()
        self.live, self._version = live, -1
        self.descent, self.code = Page(id="descent"), Page(id="code")

    def compose(self) -> ComposeResult:
        self.descent.border_title, self.code.border_title = "Inside the compiler", "Generated code"
        yield from (Header(self.live), Container(self.descent, self.code, classes="halves"), Footer(compact=True))

    def on_mount(self) -> None:
        self._show()
        self.set_interval(0.2, self._show)

    def chosen_finding(self) -> Finding | None:
        location = self.live.result and self.live.result.location
        located = (each for each in self.live.findings if location and set(each.changes) == set(location["changes"]))
        return next(located, next(iter(self.live.findings), None))

    def chosen_trial(self) -> Trial | None:
        return None

    def _show(self) -> None:
        self.query(Header).refresh()
        if self._version == self.live.version:
            return
        self._version, result, palette = self.live.version, self.live.result, Palette.of(self.app)
        location = result.location if result else None
        waiting = "Waiting for a trial that fails under torch.compile." if self.live.is_searching else ""
        nothing = waiting or "\n".join(result.notes[-1:] if result else []) or "There is no failure to locate."
        self.descent.show(pages.location_page(location, palette) if location else Text(printable(nothing)))
        code = ((location and location.get("shrunk")) or {}).get("code")
        self.code.display = bool(code)
        self.code.show(pages.python_page(code or "", palette))
