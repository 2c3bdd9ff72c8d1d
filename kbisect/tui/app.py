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
from kbisect.engine.events import Halted
from kbisect.errors import KbisectError, UsageError
from kbisect.export.text import one_line, printable
from kbisect.model import secrets
from kbisect.model.result import Result
from kbisect.process.messages import Note
from kbisect.session.session import Session
from kbisect.session.state import read_state
from kbisect.session.store import Store
from kbisect.tui.live import Crashed, LiveHunt
from kbisect.tui.screens.base import BaseScreen, LiveScreen
from kbisect.tui.screens.dialogs import Ask, HelpScreen
from kbisect.tui.screens.finding_actions import FindingActions
from kbisect.tui.screens.findings import FindingsScreen, SourceScreen
from kbisect.tui.screens.hunt import HuntScreen
from kbisect.tui.screens.monitor import MonitorScreen
from kbisect.tui.screens.start import StartScreen
from kbisect.tui.widgets.header import state_of
from kbisect.workloads.monitor.parent import MonitoredCommand

_SECONDS_BETWEEN_FRAMES = 0.08


class KbisectApp(App[None]):
    TITLE = "kbisect"
    CSS_PATH = "app.tcss"
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "interrupt", show=False, priority=True)]

    def __init__(self, store: Store, session: Session | None, options: dict[str, Any], autostart: bool = False) -> None:
        super().__init__()
        self.store, self._options, self._autostart = store, options, autostart
        self.live = LiveHunt(session, self.post_message) if session else None
        self._came_with_hunt = session is not None
        self.failure: BaseException | None = None
        self._is_frame_due = self._has_news = False
        self._is_hunting = autostart  # the hunt that is being opened is to run at once, so no monitor screen covers it
        self._title, self._was_searching, self._alarms = "", False, 0

    def on_mount(self) -> None:
        with suppress(ValueError, RuntimeError):  # only the main thread may handle signals
            loop = asyncio.get_running_loop()
            loop.add_signal_handler(signal.SIGHUP, self._terminal_dropped)
            loop.add_signal_handler(signal.SIGTERM, self._end, SystemExit(128 + signal.SIGTERM))
            loop.add_signal_handler(signal.SIGINT, self.action_interrupt)
        self._write("\x1b[22;0t")  # has the terminal keep its title
        self._show_current()
        self._is_hunting = False
        if self._autostart and self.live and self.live.controls:
            self.live.controls.search()

    def on_unmount(self) -> None:
        self._write("\x1b[23;0t")

    def close_hunt(self) -> None:
        if self.live:
            self.live.close()

    def get_system_commands(self, screen: Screen[Any]) -> Iterable[SystemCommand]:
        for key in screen.KEYS if isinstance(screen, BaseScreen) else []:
            yield SystemCommand(key.help, f"key: {key.shown}", partial(screen.run_action, key.action))
        yield SystemCommand("Theme", "Choose a light or dark theme", self.action_change_theme)

    def action_help(self) -> None:
        self.push_screen(HelpScreen(self.screen.help_sections if isinstance(self.screen, BaseScreen) else []))

    def action_interrupt(self) -> None:
        self._end(KeyboardInterrupt())

    def action_leave(self) -> None:
        self.close_hunt()
        self.live, self._came_with_hunt = None, False
        self._show_current()

    def on_start_screen_picked(self, picked: StartScreen.Picked) -> None:
        lacking: list[str] = []
        if isinstance(picked.choice, Path):
            with suppress(UsageError):  # a damaged session is reported as it is opened
                lacking = read_state(picked.choice).lacking_secrets
        self._ask_secrets(lacking, partial(self._open, picked.choice, **picked.options))

    def on_finding_actions_wants_control(self, _: FindingActions.WantsControl) -> None:
        if self.live:
            self._open(self.live.session.folder)
            if self.live.controls:
                self.notify("The other kbisect has gone, so the session is yours now. Press that key again.")

    def on_finding_actions_wants_source(self, wanted: FindingActions.WantsSource) -> None:
        if self.live:
            self.push_screen(SourceScreen(self.live, wanted.finding))

    def on_monitor_screen_alarm_chosen(self, chosen: MonitorScreen.AlarmChosen) -> None:
        self._is_hunting = True
        if self.live and self.live.controls and chosen.folder == self.live.session.folder:
            self.pop_screen()
        else:
            self.close_hunt()
            self._open(chosen.folder)
        self._is_hunting = False
        if self.live and self.live.controls:
            self.live.controls.search()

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
                workload = hunts.typed_workload(choice, self.store)
                session = hunts.start_session(workload, self._options | options, self.store)
            elif isinstance(choice, str):
                session = hunts.start_session(hunts.demo_workload(choice), self._options, self.store)
            else:
                session = hunts.reopen(choice, self._options, may_follow=True)
        except UsageError as error:
            self.notify(printable(str(error)), severity="error", markup=False)
            return
        self.close_hunt()
        self.live = LiveHunt(session, self.post_message)
        self._show_current()
        for note in session.history.notes if not isinstance(choice, Path) else ():
            self.notify(printable(note), markup=False)  # such as the writes that a project's defaults allow
        if isinstance(choice, list) and self.live.controls:
            self.live.controls.search()

    def _show_current(self) -> None:
        while len(self.screen_stack) > 1:
            self.pop_screen()
        self.push_screen(HuntScreen(self.live) if self.live else StartScreen(self.store))
        if (
            self.live
            and isinstance(self.live.workload, MonitoredCommand)
            and not (self._is_hunting or len(self.live.session.history.trials) > 1)  # opening it runs trial 1
        ):
            self.push_screen(MonitorScreen(self.live))
        self._title = ""
        self._tell_the_terminal()
        if self.live:
            self.screen.call_after_refresh(self.live.begin)  # planning would hold up the first frame

    def on_live_hunt_heard(self, heard: LiveHunt.Heard) -> None:
        if heard.live is not self.live:
            return
        self._has_news |= heard.live.hear(heard.news)
        self._was_searching |= self._is_searching  # a quick search may begin and end between two frames
        match heard.news:
            case Note(text):
                self.notify(printable(text[:1000]), markup=False)
            case Crashed(fault):
                self._end(fault)
            # A hunt that never loaded leaves nothing to look at, and its message is best read in the shell.
            case Halted(message) if self._came_with_hunt and not heard.live.session.state.traits:
                self._end(UsageError(message))
        if not self._is_frame_due:
            self._is_frame_due = True
            self.set_timer(_SECONDS_BETWEEN_FRAMES, self._draw_frame)

    def _draw_frame(self) -> None:
        has_news, self._has_news, self._is_frame_due = self._has_news, False, False
        for screen in self.screen_stack:
            if isinstance(screen, LiveScreen) and screen.is_mounted:
                screen.keep_up(has_news)
        self._tell_the_terminal()

    @property
    def _is_searching(self) -> bool:
        live = self.live
        return bool(live and live.is_searching and not live.awaiting and state_of(live) == "RUNNING")

    def _tell_the_terminal(self) -> None:
        """Puts the hunt's state in the terminal's title, and rings when it ends, asks a question, or has an alarm."""
        live = self.live
        title = f"kbisect: {live.session.name}, {state_of(live).lower()}" if live else "kbisect"
        is_searching = self._is_searching
        alarms = len(live.session.history.alarms) if live else 0
        if self._title and (
            (self._was_searching and not is_searching and "paused" not in title) or alarms > self._alarms
        ):
            self.bell()
        if title != self._title:
            self._write(f"\x1b]2;{one_line(title)}\x1b\\")
        self._title, self._was_searching, self._alarms = title, is_searching, alarms

    def _write(self, codes: str) -> None:
        if self._driver and not self.is_headless:
            self._driver.write(codes)

    def _end(self, failure: BaseException) -> None:
        self.failure = failure
        self.exit()

    def _terminal_dropped(self) -> None:
        """Exits at once. There is no terminal left to restore, and Textual would hang trying."""
        self.close_hunt()
        os._exit(128 + signal.SIGHUP)


def show(store: Store, session: Session | None, options: dict[str, Any], autostart: bool) -> Result | None:
    """Runs the app, and returns the result of the hunt that was open when it ended."""
    app = KbisectApp(store, session, options, autostart)
    try:
        app.run()
    finally:
        app.close_hunt()
    if app.failure:
        raise app.failure
    if app.return_code:
        raise SystemExit(KbisectError.exit_code)
    return app.live.result if app.live else None
