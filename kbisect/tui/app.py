"""The app: which screen is up, and which hunt is open."""

import asyncio
import os
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

from textual.app import App, SystemCommand
from textual.binding import Binding, BindingType
from textual.screen import Screen

from kbisect import hunts
from kbisect.errors import UsageError
from kbisect.export.text import printable
from kbisect.model import secrets
from kbisect.model.result import Result
from kbisect.session.session import Session
from kbisect.session.state import read_state
from kbisect.session.store import Store
from kbisect.tui.live import LiveHunt
from kbisect.tui.screens.base import BaseScreen
from kbisect.tui.screens.dialogs import Ask
from kbisect.tui.screens.finding_actions import FindingActions
from kbisect.tui.screens.findings import FindingsScreen
from kbisect.tui.screens.help import HelpScreen
from kbisect.tui.screens.hunt import HuntScreen
from kbisect.tui.screens.start import StartScreen


class KbisectApp(App[None]):
    TITLE = "kbisect"
    CSS_PATH = "app.tcss"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "interrupt", show=False, priority=True)]

    def __init__(self, store: Store, session: Session | None, options: dict[str, Any], autostart: bool = False) -> None:
        super().__init__()
        self.store, self._options, self._autostart = store, options, autostart
        self.live = LiveHunt(session) if session else None
        self._came_with_hunt = session is not None
        self.failure: BaseException | None = None

    def on_mount(self) -> None:
        with suppress(ValueError, RuntimeError):  # only the main thread may handle signals
            loop = asyncio.get_running_loop()
            loop.add_signal_handler(signal.SIGHUP, self._terminal_dropped)
            loop.add_signal_handler(signal.SIGTERM, self._end, SystemExit(128 + signal.SIGTERM))
            loop.add_signal_handler(signal.SIGINT, self.action_interrupt)
        self.set_interval(0.1, self._watch_for_failure)
        self._show_current()
        if self._autostart and self.live and self.live.controls:
            self.live.controls.search()

    def close_hunt(self) -> None:
        if self.live:
            self.live.close()

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for key in screen.KEYS if isinstance(screen, BaseScreen) else []:
            yield SystemCommand(key.help, f"key: {key.shown}", partial(screen.run_action, key.action))
        yield SystemCommand("Theme", "Choose a light or dark theme", self.action_change_theme)

    def action_help(self) -> None:
        self.push_screen(HelpScreen())

    def action_interrupt(self) -> None:
        self._end(KeyboardInterrupt())

    def action_leave(self) -> None:
        self.close_hunt()
        self.live, self._came_with_hunt = None, False
        self._show_current()

    def on_start_screen_picked(self, picked: StartScreen.Picked) -> None:
        lacking: list[str] = []
        if isinstance(picked.choice, Path):
            with suppress(UsageError):  # which opening it will report
                lacking = read_state(picked.choice).lacking_secrets
        self._ask_secrets(lacking, partial(self._open, picked.choice, **picked.options))

    def on_finding_actions_wants_control(self, _: FindingActions.WantsControl) -> None:
        if self.live:
            self._open(self.live.session.folder)
            if self.live.controls:
                self.notify("The other kbisect has gone, so the session is yours now. Press that key again.")

    def on_findings_screen_trial_wanted(self, wanted: FindingsScreen.TrialWanted) -> None:
        self.pop_screen()
        if isinstance(self.screen, HuntScreen):
            self.screen.trials.go_to_trial(wanted.number)
            self.screen.trials.focus()
            self.screen.redraw()

    def _ask_secrets(self, names: list[str], then: Callable[[], None]) -> None:
        def answered(value: str | None) -> None:
            if value:
                secrets.give(names[0], value)
            self._ask_secrets(names[1:], then)

        if names:
            question = f"Its secret {names[0]} was not saved. Type it to run trials, or cancel to only look"
            self.push_screen(Ask(question, is_secret=True), answered)
        else:
            then()

    def _open(self, choice: Path | str | list[str], **options: str) -> None:
        try:
            if isinstance(choice, list):
                session = hunts.start_session(
                    hunts.typed_workload(choice, self.store), self._options | options, self.store
                )
            elif isinstance(choice, str):
                session = hunts.start_session(hunts.demo_workload(choice), self._options, self.store)
            else:
                session = hunts.reopen(choice, self._options, may_follow=True)
        except UsageError as error:
            self.notify(printable(str(error)), severity="error", markup=False)
            return
        self.close_hunt()
        self.live = LiveHunt(session)
        self._show_current()
        if isinstance(choice, list) and self.live.controls:
            self.live.controls.search()

    def _show_current(self) -> None:
        while len(self.screen_stack) > 1:
            self.pop_screen()
        self.push_screen(HuntScreen(self.live) if self.live else StartScreen(self.store))
        if self.live:
            self.screen.call_after_refresh(self.live.begin)  # planning would hold up the first frame

    def _watch_for_failure(self) -> None:
        if self.live and self.live.fault:
            self._end(self.live.fault)
        # A hunt that never loaded leaves nothing to look at, and its message is best read in the shell.
        elif self.live and self.live.halted and self._came_with_hunt and not self.live.session.state.traits:
            self._end(UsageError(self.live.halted))

    def _end(self, failure: BaseException) -> None:
        self.failure = failure
        self.exit()

    def _terminal_dropped(self) -> None:
        """There is no terminal left to restore, and Textual would hang trying."""
        self.close_hunt()
        os._exit(128 + signal.SIGHUP)


def show(store: Store, session: Session | None, options: dict[str, Any], autostart: bool) -> Result | None:
    """Run the app. Returns the state of the hunt that was open when it ended."""
    app = KbisectApp(store, session, options, autostart)
    try:
        app.run()
    finally:
        app.close_hunt()
    if app.failure:
        raise app.failure
    if app.return_code:
        raise SystemExit(70)
    return app.live.result if app.live else None
