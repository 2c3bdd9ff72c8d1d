"""The list of saved sessions and demos."""

import shlex
from pathlib import Path
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.message import Message
from textual.widgets import Footer, Static

from kbisect import monitoring
from kbisect.demos import DEMOS
from kbisect.export.listing import Listing, list_sessions
from kbisect.export.text import age, count, one_line, printable, unused_path
from kbisect.model.places import MONITOR
from kbisect.session.store import Store
from kbisect.tui import keys, pages
from kbisect.tui.palette import Palette
from kbisect.tui.screens.base import BaseScreen
from kbisect.tui.screens.dialogs import Ask, Confirm
from kbisect.tui.widgets.panes import Page, Rows

_WIDEST_NAME = 28
_YOURS = "your script"
_ABOUT_YOURS = (
    "Give the command as you run it, such as `python train.py`. kbisect finds the kernels and flags that it swaps in, "
    "and searches them. A hunt file's path will do too."
)


class Choices(Rows):
    """The rows to pick from: sessions, the offer to type a command, and the names of the demos."""

    items: list[Listing | str]

    def row(self, index: int, width: int, palette: Palette) -> Text:
        item = self.items[index]
        names = min(_WIDEST_NAME, max(len(each.name if isinstance(each, Listing) else each) for each in self.items))
        if item == _YOURS:
            return Text.assemble(
                (f"{item:<{names}}  ", "bold"), (f"{'new':<15}", palette.accent), "Type the command that goes wrong"
            )
        if isinstance(item, str):
            return Text.assemble(
                (f"{item:<{names}}  ", "bold"), (f"{'demo':<15}", palette.accent), (DEMOS[item].summary, palette.dim)
            )
        styles = {"found": palette.bad, "no_failure": palette.good, "running": palette.accent}
        return Text.assemble(
            (f"{one_line(item.name, names):<{names}}  ", "bold"),
            (f"{item.state.replace('_', ' '):<15}", styles.get(item.state, palette.warning)),
            (f"{age(item.changed):<15}{count(item.trials, 'trial'):>10}  ", palette.dim),
            one_line(item.summary),
        )


class StartScreen(BaseScreen):
    KEYS = keys.START + keys.EVERYWHERE
    BINDINGS: ClassVar[list[BindingType]] = keys.bindings(KEYS)

    class Picked(Message):
        def __init__(self, choice: Path | str | list[str], **options: str) -> None:
            super().__init__()
            self.options = options
            self.choice = choice  # a session's folder, a demo's name, or a command

    def __init__(self, store: Store) -> None:
        super().__init__()
        self.store, self.choices, self.preview = store, Choices(), Page(id="preview")
        self._command = ""

    def compose(self) -> ComposeResult:
        yield Static(
            Text.assemble(("kbisect", "bold"), "  Find the kernel or flag that broke your model."), id="banner"
        )
        self.choices.border_title, self.choices.border_subtitle = "Sessions and demos", "enter opens"
        yield self.choices
        yield self.preview
        yield Footer(compact=True)

    @property
    def help_sections(self) -> list[str]:
        return ["List of sessions"]

    def on_mount(self) -> None:
        self._list()

    def on_rows_moved(self) -> None:
        item, palette = self.choices.items[self.choices.cursor], Palette.of(self.app)
        if item == _YOURS:
            title, text = item, Text(_ABOUT_YOURS)
        elif isinstance(item, str):
            title, text = f"demo {item}", Text(f"{DEMOS[item].summary}.")
        else:
            title = item.hunt
            text = pages.result_page(item.result, palette) if item.result else Text(printable(item.error))
        self.preview.border_title = Text(one_line(title))
        self.preview.show(text)

    def on_rows_chosen(self) -> None:
        item = self.choices.items[self.choices.cursor]
        if item == _YOURS:
            self.action_command()
        else:
            self.post_message(self.Picked(item if isinstance(item, str) else item.folder))

    def action_history(self) -> None:
        def go_on(typed: str | None) -> None:
            if typed:
                self.action_command(**{"commits" if ".." in typed and "," not in typed else "along": typed.strip()})

        self.app.push_screen(Ask("Commits as GOOD..BAD, or values for {value} as a,b,c"), go_on)

    def action_good(self) -> None:
        def go_on(typed: str | None) -> None:
            if typed and typed.strip():
                self._command = typed  # the bad command is mostly an edit of the good one
                self.action_command(good=typed)

        self.app.push_screen(Ask("The good command, which works"), go_on)

    def action_monitor(self) -> None:
        def start(command: str | None) -> None:
            try:
                with self.telling_errors():
                    if words := shlex.split(command or ""):
                        log = unused_path(Path("job.log"))
                        self._await_session(monitoring.start_detached(words, self.store, log))
                        self.tell(f"The job writes its output to {log}, and goes on if you quit.")
            except ValueError as error:
                self.tell(f"That cannot be split into words: {error}.", warning=True)

        self.app.push_screen(Ask("The job, as you always run it. It writes your real files", self._command), start)

    def _await_session(self, folder: Path) -> None:
        if (folder / MONITOR).exists():  # by then the job's own kbisect holds the session
            self.post_message(self.Picked(folder))
        else:
            self.set_timer(0.1, lambda: self._await_session(folder))

    def action_command(self, **options: str) -> None:
        def start(command: str | None) -> None:
            self._command = command or self._command
            try:
                if words := shlex.split(command or ""):
                    self.post_message(self.Picked(words, **options))
            except ValueError as error:
                self.tell(f"That cannot be split into words: {error}.", warning=True)

        question = "The bad command" if "good" in options else "The command, such as python train.py, or a hunt file"
        self.app.push_screen(Ask(question, self._command, is_a_beginning="good" in options), start)

    def action_rename(self) -> None:
        def rename(name: str | None) -> None:
            if listing and name and name != listing.name:
                with self.telling_errors():
                    self.store.rename(listing.folder, name)
                self._list()

        if listing := self._session():
            self.app.push_screen(Ask(f"A new name for {listing.name}", listing.name), rename)

    def action_delete(self) -> None:
        def delete(sure: bool | None) -> None:
            if listing and sure:
                with self.telling_errors():
                    self.store.delete(listing.folder)
                self._list()

        if listing := self._session():
            question = f"Delete {listing.name} and its {count(listing.trials, 'trial')}? This cannot be undone."
            self.app.push_screen(Confirm(question), delete)

    def _session(self) -> Listing | None:
        item = self.choices.items[self.choices.cursor]
        if isinstance(item, str):
            self.tell("That is not a saved session.")
            return None
        return item

    def _list(self) -> None:
        self.choices.items = [*list_sessions(self.store), _YOURS, *DEMOS]
        self.choices.set_count(len(self.choices.items))
        self.on_rows_moved()
