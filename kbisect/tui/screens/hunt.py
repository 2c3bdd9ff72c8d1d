"""The hunt's screen: four panes that are kept in step with the hunt, and what the keys do there."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Grid
from textual.widget import Widget
from textual.widgets import Footer

from kbisect.bits import mask_of, members, within
from kbisect.export.text import one_line, printable
from kbisect.model.changes import ChangeInfo, kernel_name
from kbisect.model.result import Finding, Outcome
from kbisect.model.sections import unjudged
from kbisect.model.trial import Status, Trial
from kbisect.session import logs
from kbisect.tui import keys, pages
from kbisect.tui.live import LiveHunt
from kbisect.tui.palette import Palette
from kbisect.tui.screens.dialogs import Ask
from kbisect.tui.screens.finding_actions import FindingActions
from kbisect.tui.screens.findings import FindingsScreen, LocationScreen
from kbisect.tui.screens.monitor import MonitorScreen
from kbisect.tui.widgets.changes import ChangesPane
from kbisect.tui.widgets.panes import OutputPane, Page, Searchable
from kbisect.tui.widgets.trials import TrialsPane
from kbisect.workloads.monitor.parent import MonitoredCommand

_NO_CHANGE = "No change is listed here. If a filter hides them, esc clears it."


class HuntScreen(FindingActions):
    KEYS = (
        keys.SEARCH
        + keys.CHANGES
        + keys.TRIALS
        + keys.OUTPUT
        + [*keys.ANY_PANE, keys.SORT]
        + keys.FINDING
        + keys.VIEW
        + keys.EVERYWHERE
    )
    BINDINGS: ClassVar[list[BindingType]] = [*keys.bindings(KEYS), Binding("escape", "back", show=False)]
    AUTO_FOCUS = "#changes"

    def __init__(self, live: LiveHunt) -> None:
        super().__init__(live)
        self.session, self.changes, self.trials = live.session, ChangesPane(), TrialsPane(live)
        self.output, self.detail = OutputPane(), Page(id="detail")
        self.selection = self.present = 0
        self.unfolded = self.has_selected = False
        self._declared: list[ChangeInfo] | None = None
        self._standings: dict[str, int] = {}
        self._titles: dict[Widget, tuple[str, str]] = {}

    def compose(self) -> ComposeResult:
        yield self.header
        yield Grid(self.changes, self.trials, self.output, self.detail, id="panes", classes="silent")
        yield Footer(compact=True, show_command_palette=False)

    def on_mount(self) -> None:
        self.app.theme_changed_signal.subscribe(self, lambda _: self.redraw())

    @property
    def help_sections(self) -> list[str]:
        own = {self.changes: "Changes", self.trials: "Trials", self.output: "Output"}
        return [next((title for pane, title in own.items() if pane.has_focus), "Findings"), "Any pane"]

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
        """Returns the finding that the chosen trial helps to prove, or else the first."""
        findings, item = self.live.findings, self.trials.item
        proved = (finding for finding in findings if item and item.number in finding.proof and not self._shows_result)
        return next(proved, findings[0] if findings else None)

    def redraw(self) -> None:
        item, palette = self.trials.item, Palette.of(self.app)
        # The tree shows the selection, except while a trial is the thing being looked at.
        watched = item if item and (not self.changes.has_focus or self.is_watching) and not self._shows_result else None
        if self.session.history.trials and not self.session.state.changes:
            self.changes.when_empty = "No changes."
        self.changes.show(self.session.state.changes, watched.on if watched else self.selection, self._standings)
        selected = f"{self.selection.bit_count()} of {self.present.bit_count()} selected"
        what = f"in trial {watched.number}" if watched else selected
        errors = f"{'by ' if self.changes.is_by_error else ''}worst call's error" if self.changes.has_errors else ""
        below = one_line(f"/{self.changes.filter}") if self.changes.filter else errors
        self._entitle(self.changes, f"Changes: {what}" if self.present else "Changes", below)
        self._draw_output()
        title, text = self._detail(palette)
        self._entitle(self.detail, title)
        self.detail.show(text)

    def _entitle(self, pane: Widget, title: str, subtitle: str = "") -> None:
        """Sets a pane's titles only if they are new, since Textual then paints the whole pane again."""
        if self._titles.get(pane) != (title, subtitle):
            self._titles[pane] = (title, subtitle)
            pane.border_title, pane.border_subtitle = Text(title), Text(subtitle) if subtitle else None

    @property
    def is_watching(self) -> bool:
        """Whether the search is running, and the user has not touched the selection since starting it."""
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
            page = pages.comparison_page(self.session, compared, item, palette)
            return f"Trial {compared.number} and trial {item.number}", page
        if self._shows_result and self.live.result:
            return "Result", pages.result_page(self.live.result, palette)
        location = self.live.result and self.live.result.location
        if location and self.is_watching and self.trials.following and not self.trials.has_focus:
            return "Inside the compiler", pages.descent_page(location, palette)
        if item is None:
            return "Traceback", pages.welcome_page(palette)
        title = "Traceback of trial" if isinstance(item, Trial) and item.verdict.traceback else "Trial"
        return f"{title} {item.number}", pages.trial_page(self.session, item, palette, self.unfolded)

    def _draw_output(self) -> None:
        item = self.trials.item
        elsewhere = self.trials.following and (self.live.preparing or self.live.is_running_elsewhere)
        number = item.number if item and not elsewhere else None
        rank = "" if self.output.rank is None else f", rank {self.output.rank}"
        self._entitle(self.output, (f"Output of trial {number}" if number else "Output") + rank)
        self.output.show(number, self.live.output(number))
        if self.output.lines:  # the pane stays once there has been any output, so that the others do not jump
            self.query_one(Grid).remove_class("silent")

    def keep_up(self, has_news: bool) -> None:
        super().keep_up(has_news)
        if not has_news:
            self.trials.tick()
            self._draw_output()

    def take_in(self) -> None:
        self.session = session = self.live.session
        state = session.state
        if state.changes is not self._declared:
            self._declared, self.present = state.changes, session.present
            self.selection = self.present & (-1 if state.selection is None else session.mask(state.selection))
        before, self._standings = self._standings, self.live.standings(self.present)
        if found := self._standings.get("culprit", 0) & ~before.get("culprit", 0):
            self.call_after_refresh(self.changes.reveal, found)
        self.changes.show_result(self.live.result)
        self.trials.show(self.present)
        self.redraw()

    def action_search(self) -> None:
        if controls := self.steer():
            self.trials.following, self.has_selected = True, False
            controls.search()

    def action_pause(self) -> None:
        if not (self.live.is_searching or self.live.running) and self.live.controls:
            self.tell("The search is not running. Press a to run it.")
        if controls := self.steer():
            controls.pause()

    def action_step(self) -> None:
        if controls := self.steer():
            self.trials.following = True
            controls.step()

    def action_kill(self) -> None:
        if not self.live.running and self.live.controls:
            self.tell("No trial is running.")
        elif controls := self.steer():
            controls.kill()

    def action_timeout(self) -> None:
        def change(answer: str | None) -> None:
            if controls and answer:
                try:
                    controls.set_timeout(float(answer.strip().removesuffix("s")))
                except ValueError:
                    self.tell(f"{answer!r} is no number of seconds.", warning=True)

        if controls := self.steer():
            now = self.session.state.options.timeout
            self.app.push_screen(Ask("Seconds that a trial may take", f"{now:g}" if now else ""), change)

    def action_trust(self) -> None:
        def trust(kernel: str | None) -> None:
            if controls and kernel and kernel.strip():
                controls.trust(kernel.strip())

        if controls := self.steer():
            self.app.push_screen(Ask("A kernel that may go unjudged", self._first_unjudged), trust)

    def action_reference(self) -> None:
        def add(words: str | None) -> None:
            if controls and words and words.strip():
                controls.add_reference(words.strip())

        if controls := self.steer():
            first = self._first_unjudged and f"{self._first_unjudged}="
            self.app.push_screen(
                Ask("A kernel and its reference, as KERNEL=DOTTED.NAME", first, is_a_beginning=True), add
            )

    @property
    def _first_unjudged(self) -> str:
        coverage = self.live.result and self.live.result.coverage
        return next((kernel_name(each["id"]) for each in (unjudged(coverage) if coverage else [])), "")

    def action_allow_writes(self) -> None:
        def allow(path: str | None) -> None:
            if controls and path and path.strip():
                controls.allow_writes(path.strip())

        if controls := self.steer():
            self.app.push_screen(Ask("A path at which trials may change your real files"), allow)

    def action_toggle_change(self) -> None:
        if self.changes.node:
            self._toggle(self.changes.node.mask)
        else:
            self.tell(_NO_CHANGE)

    def action_select_all(self) -> None:
        if self.changes.shown:
            self._toggle(self.changes.shown)
        else:
            self.tell(_NO_CHANGE)

    def action_keep_half(self, half: int) -> None:
        on = members(self.selection & self.changes.shown)
        middle = (len(on) + 1) // 2
        if len(on) > 1:
            self._select(self.selection & ~mask_of(on[:middle] if half else on[middle:]))
        else:
            self.tell("Fewer than two changes are selected, so there is nothing to halve. A selects all.")

    def action_find(self) -> None:
        if isinstance(self.focused, Searchable):
            super().action_find()
        else:
            self._filter()

    def action_sort(self) -> None:
        if not self.changes.has_focus:
            self.trials.focus()
            self.trials.sort_by_the_next()
        elif self.changes.has_errors:
            self.changes.sort_by_the_next()
        else:
            self.tell("No site has an error to sort by yet. The search measures those after its first two trials.")
        self.redraw()

    def action_next_rank(self) -> None:
        if not (ranks := self.output.ranks) and self.output.rank is None:
            self.tell("This output does not come from several ranks.")
            return
        shown = -1 if self.output.rank is None else self.output.rank
        self.output.show_rank(next((each for each in ranks if each > shown), None))
        self._draw_output()

    def action_copy_trial(self) -> None:
        from kbisect.export.repro import trial_command  # late, for the sake of the first frame

        if trial := self._trial():
            if command := trial_command(self.session, trial):
                self.app.copy_to_clipboard(command)
            self.tell(f"Copied: {command}" if command else "No command runs this trial by itself.")

    def action_monitor(self) -> None:
        if isinstance(self.live.workload, MonitoredCommand):
            self.app.push_screen(MonitorScreen(self.live))
        else:
            self.tell("This session is of no monitored job. `kbisect monitor -- COMMAND` starts one.")

    def _filter(self) -> None:
        def apply(text: str | None) -> None:
            self.changes.set_filter(text or "")
            self.redraw()

        self.changes.focus()
        self.app.push_screen(Ask("Show the changes whose name holds", self.changes.filter, as_typed=apply), apply)

    def action_run_selection(self) -> None:
        if controls := self.steer():
            self.trials.following = True
            pinned, excluded = self._standings.get("pinned", 0), self._standings.get("excluded", 0)
            controls.try_set(self.selection & ~excluded | pinned)

    def action_narrow(self) -> None:
        on = self.selection
        if not self.changes.has_focus:
            trial = self._trial()
            if trial is None:
                return
            mark = self.session.history.marks.get(trial.number)
            if not (mark == "bad" or (trial.verdict.status.failed and mark is None)):
                self.tell(f"Trial {trial.number} did not fail, so there is nothing to narrow.")
                return
            on = trial.on
        if not on:
            self.tell("No change is on, so there is nothing to narrow.")
        elif (verdict := self.live.view.worst_at(on)) and verdict.status == Status.PASS:
            self.tell("This selection passes, so there is nothing to narrow. Switch more on, or press a to search.")
        elif controls := self.steer():
            self.trials.following = True
            controls.narrow_from(on)

    def action_pin(self, state: str) -> None:
        node = self.changes.node
        if node is None:
            self.tell(_NO_CHANGE)
        elif controls := self.steer():
            pins = self.session.history.pins
            already = all(pins.get(change) == state for change in self.session.ids(node.mask))
            controls.pin(node.mask, "free" if already else state)

    def action_edit_flag(self) -> None:
        def edit(text: str | None) -> None:
            if controls and change and text and text != change.value:
                controls.edit_flag(change.id, text)

        change = self.changes.node.change if self.changes.node else None
        if change is None or change.kind != "flag":
            self.tell("Move to a config flag first.")
        elif controls := self.steer():
            self.app.push_screen(Ask(f"A new value for {change.target} (default {change.default})", change.value), edit)

    def action_mark(self, verdict: str) -> None:
        trial = self._awaited_or_chosen()
        if trial and (controls := self.steer()):
            controls.mark(trial.number, verdict)

    def action_undo(self) -> None:
        if controls := self.steer():
            controls.undo()

    def action_compare(self) -> None:
        if self.trials.compared is not None:
            self.trials.compared = None
        elif trial := self._trial():
            self.trials.compared = trial.number
            self.trials.focus()
            self.tell(f"Move to another trial to compare it with trial {trial.number}. c ends the comparison.")
        self.trials.refresh()
        self.redraw()

    def action_adopt_selection(self) -> None:
        if trial := self._trial():
            self._select(trial.on & self.present)

    def action_files(self) -> None:
        if trial := self._awaited_or_chosen():
            with self.telling_errors():
                if folder := logs.unpacked(self.session.folder, trial.number):
                    self.app.copy_to_clipboard(str(folder))
                    self.tell(f"The files of trial {trial.number} are in {folder}. Copied that path.")
                else:
                    self.tell(f"No file of trial {trial.number} was kept.")

    def action_unfold(self) -> None:
        if not (isinstance(trial := self.trials.item, Trial) and trial.verdict.frames):
            self.tell("This trial has no traceback. Move to one that raised, crashed or hung.")
            return
        self.unfolded = not self.unfolded
        self.redraw()

    def action_findings(self) -> None:
        self.app.push_screen(FindingsScreen(self.live))

    def action_diff(self) -> None:
        result, trial = self.live.result, self.trials.item
        if self.trials.has_focus and trial:
            self.show_diff(self.session.ids(trial.on & self.present))
        elif self.has_selected or not (self.live.findings or (result and result.divergence)):
            self.show_diff(self.session.ids(self.selection & ~self.live.view.problem.remedies))
        elif result and result.divergence and not self.live.findings:
            self.show_diff(result.divergence["changes"])
        else:
            super().action_diff()

    def action_locate(self) -> None:
        result = self.live.result
        if not (result and result.location and result.location["complete"]) and (controls := self.steer()):
            self.trials.following = True
            controls.analyse(locate=True)
        self.app.push_screen(LocationScreen(self.live))

    def action_back(self) -> None:
        self.trials.compared = None
        for pane in (self.trials, self.output, self.detail):
            pane.find("")
        if self.changes.filter:
            self.changes.set_filter("")
        self.redraw()

    def _awaited_or_chosen(self) -> Trial | None:
        return self.live.awaiting if self.trials.following and self.live.awaiting else self._trial()

    def _trial(self) -> Trial | None:
        if isinstance(self.trials.item, Trial):
            return self.trials.item
        self.tell("Move to a finished trial first.")
        return None

    def _toggle(self, mask: int) -> None:
        self._select(self.selection & ~mask if within(mask, self.selection) else self.selection | mask)

    def _select(self, on: int) -> None:
        self.selection, self.has_selected = on, True
        self.changes.focus()
        self.redraw()
        if self.live.controls:
            self.live.controls.select(on)
