"""The four panes, kept in step with the hunt."""

from rich.text import Text
from textual.app import ComposeResult
from textual.containers import Grid
from textual.widgets import Footer

from kbisect.engine.events import RunningTrial
from kbisect.export.text import one_line, printable
from kbisect.model.changes import ChangeInfo
from kbisect.model.result import Finding, Outcome
from kbisect.model.trial import Trial
from kbisect.tui import pages
from kbisect.tui.live import LiveHunt
from kbisect.tui.palette import Palette
from kbisect.tui.screens.finding_actions import FindingActions
from kbisect.tui.standings import standings
from kbisect.tui.widgets.changes import ChangesPane
from kbisect.tui.widgets.header import Header
from kbisect.tui.widgets.output import OutputPane
from kbisect.tui.widgets.page import Page
from kbisect.tui.widgets.trials import TrialsPane

_SECONDS_BETWEEN_FRAMES = 0.1


class HuntView(FindingActions):
    AUTO_FOCUS = "#changes"

    def __init__(self, live: LiveHunt) -> None:
        super().__init__()
        self.live, self.session = live, live.session
        self.header, self.changes, self.trials = Header(live), ChangesPane(), TrialsPane(live.session)
        self.output, self.detail = OutputPane(), Page(id="detail")
        self.selection = self.present = 0
        self.unfolded = self.has_selected = False
        self._declared: list[ChangeInfo] | None = None
        self._standings: dict[str, int] = {}
        self._seen = (-1, -1)

    def compose(self) -> ComposeResult:
        yield self.header
        yield Grid(self.changes, self.trials, self.output, self.detail, id="panes", classes="silent")
        yield Footer(compact=True, show_command_palette=False)

    def on_mount(self) -> None:
        self._keep_up()
        self.set_interval(_SECONDS_BETWEEN_FRAMES, self._keep_up)
        self.app.theme_changed_signal.subscribe(self, lambda _: self.redraw())

    def on_rows_moved(self) -> None:
        self.redraw()

    def on_descendant_focus(self) -> None:
        self.redraw()

    def chosen_trial(self) -> Trial | None:
        finding = self.chosen_finding()
        if self._shows_result and finding:
            return self.session.history.trials.get(finding.witness or 0)
        return self.trials.item if isinstance(self.trials.item, Trial) else None

    def chosen_finding(self) -> Finding | None:
        """The one that the chosen trial helps to prove, or else the first."""
        findings, item = self.live.findings, self.trials.item
        proved = (finding for finding in findings if item and item.number in finding.proof and not self._shows_result)
        return next(proved, findings[0] if findings else None)

    def redraw(self) -> None:
        item, palette = self.trials.item, Palette.of(self.app)
        # The tree shows the selection, except while a trial is the thing being looked at.
        watched = item if item and (not self.changes.has_focus or self.is_watching) and not self._shows_result else None
        self.changes.show(self.session.state.changes, watched.on if watched else self.selection, self._standings)
        what = (
            f"in trial {watched.number}"
            if watched
            else f"{self.selection.bit_count()} of {self.present.bit_count()} selected"
        )
        self.changes.border_title = f"Changes: {what}" if self.present else "Changes"
        self.changes.border_subtitle = Text(one_line(f"/{self.changes.filter}") if self.changes.filter else "")
        self._draw_output()
        title, text = self._detail(palette)
        self.detail.border_title = title
        self.detail.show(text)

    @property
    def is_watching(self) -> bool:
        """The search is running, and the user has not touched the selection since starting it."""
        return self.live.is_searching and not self.has_selected

    @property
    def _shows_result(self) -> bool:
        result, item = self.live.result, self.trials.item
        by_hand = item is not None and item.purpose == "by hand"
        ended = result is not None and result.outcome != Outcome.STOPPED and not self.live.running
        return ended and self.trials.following and not self.trials.has_focus and not by_hand

    def _detail(self, palette: Palette) -> tuple[str, Text]:
        item = self.trials.item
        compared = self.session.history.trials.get(self.trials.compared or 0)
        if self.live.halted:
            return "Error", Text.assemble((printable(self.live.halted[:3000]), palette.bad))
        if compared and isinstance(item, Trial) and item is not compared:
            return f"Trial {compared.number} and trial {item.number}", pages.comparison_page(
                self.session, compared, item, palette
            )
        if self._shows_result and self.live.result:
            return "Result", pages.result_page(self.live.result, palette)
        location = self.live.result and self.live.result.location
        if location and self.is_watching and self.trials.following and not self.trials.has_focus:
            return "Inside the compiler", pages.descent_page(location, palette)
        if item is None:
            return "Traceback", pages.welcome_page(palette)
        has_stack = isinstance(item, Trial) and item.verdict.traceback
        return f"{'Traceback of trial' if has_stack else 'Trial'} {item.number}", pages.trial_page(
            self.session, item, palette, self.unfolded
        )

    def _draw_output(self) -> None:
        item = self.trials.item
        elsewhere = self.trials.following and (self.live.preparing or self.live.is_running_elsewhere)
        number = item.number if item and not elsewhere else None
        self.output.border_title = f"Output of trial {number}" if number else "Output"
        self.output.show(number, self.live.output(number))
        if self.output.lines:  # once there has been any, so that the panes do not jump
            self.query_one(Grid).remove_class("silent")

    def _keep_up(self) -> None:
        live = self.live
        self.header.refresh()
        if running := len(live.running):
            self.trials.refresh_lines(max(0, self.trials.count - running), running)
        seen, self._seen = self._seen, (live.version, live.output_version)
        if seen[0] != self._seen[0]:
            self._take_in()
            self.redraw()
        elif seen != self._seen:
            self._draw_output()
        while live.messages:
            self.tell(live.messages.popleft().text)

    def _take_in(self) -> None:
        session, state = self.session, self.session.state
        if state.changes is not self._declared:
            self._declared, self.present = state.changes, session.present
            self.selection = self.present & (-1 if state.selection is None else session.mask(state.selection))
        before, self._standings = self._standings, standings(self.live, self.present)
        if found := self._standings.get("culprit", 0) & ~before.get("culprit", 0):
            self.call_after_refresh(self.changes.reveal, found)
        self.changes.show_errors(self.live.result.sites if self.live.result else [])
        running = self.live.running
        finished = dict(session.history.trials)
        items: list[Trial | RunningTrial] = [
            *finished.values(),
            *(each for each in running if each.number not in finished),
        ]
        self.trials.show(sorted(items, key=lambda item: item.number), self.present)
