"""The findings, each with its proof."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.message import Message
from textual.widgets import Footer

from kbisect.errors import name_some
from kbisect.export.finding_wording import part_in_proof
from kbisect.export.text import one_line, printable
from kbisect.model.changes import short_flag_name
from kbisect.model.result import Finding
from kbisect.model.trial import Trial
from kbisect.tui import keys, pages
from kbisect.tui.live import LiveHunt
from kbisect.tui.palette import Palette
from kbisect.tui.screens.finding_actions import FindingActions
from kbisect.tui.widgets.header import Header
from kbisect.tui.widgets.page import Page
from kbisect.tui.widgets.rows import Rows


class FindingRows(Rows):
    when_empty = "No findings yet."
    findings: list[Finding]

    def row(self, index: int, width: int, palette: Palette) -> Text:
        finding = self.findings[index]
        style = palette.standing("cure" if finding.kind == "cure" or finding.now == "fixed" else "culprit")
        changes = one_line(name_some([short_flag_name(change) for change in finding.changes]))
        return Text.assemble(
            (f"{finding.now or finding.kind:<11}", style), (f"{finding.status.words:<15}", palette.dim), changes
        )


class ProofRows(Rows):
    steps: list[tuple[Trial, str]]

    def row(self, index: int, width: int, palette: Palette) -> Text:
        trial, part = self.steps[index]
        glyph, style = palette.status(trial)
        return Text.assemble(
            (f"{trial.number:>4} ", palette.dim),
            (f"{glyph} {trial.verdict.status.words:<15}", style),
            one_line(part),
        )


class FindingsScreen(FindingActions):
    KEYS = keys.FINDING + keys.EVERYWHERE
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,f", "app.pop_screen", "Back"),
        *keys.bindings(KEYS, all_in_footer=True),
    ]

    class TrialWanted(Message):
        def __init__(self, number: int) -> None:
            super().__init__()
            self.number = number

    def __init__(self, live: LiveHunt) -> None:
        super().__init__()
        self.live = live
        self.rows, self.page, self.proof = FindingRows(id="findings"), Page(id="finding"), ProofRows(id="proof")
        self.rows.findings, self.proof.steps = [], []

    def compose(self) -> ComposeResult:
        self.rows.border_title, self.proof.border_title = "Findings", "Proof"
        self.proof.border_subtitle = "enter goes to the trial"
        yield from (Header(self.live), self.rows, self.page, self.proof, Footer(compact=True))

    def on_mount(self) -> None:
        self._show()
        self.set_interval(0.2, self._show)

    def chosen_finding(self) -> Finding | None:
        return self.rows.findings[self.rows.cursor] if self.rows.findings else None

    def chosen_trial(self) -> Trial | None:
        finding = self.chosen_finding()
        return self.live.session.history.trials.get(finding.witness or 0) if finding else None

    def on_rows_moved(self) -> None:
        self._show()

    def on_rows_chosen(self) -> None:
        trial = self.proof.steps[self.proof.cursor][0] if self.proof.has_focus else self.chosen_trial()
        if trial:
            self.post_message(self.TrialWanted(trial.number))

    def _show(self) -> None:
        session, result = self.live.session, self.live.result
        self.query(Header).refresh()
        self.rows.findings = self.live.findings
        self.rows.styles.height = min(6, max(1, len(self.rows.findings))) + 2
        self.rows.set_count(len(self.rows.findings))
        finding = self.chosen_finding()
        self.rows.border_subtitle = "from before the last edit" if result and finding in result.earlier_findings else ""
        reason = Text(printable(result.reason if result else ""))
        self.page.show(
            Text("\n").join([pages.finding_page(finding, Palette.of(self.app)), reason]) if finding else reason
        )
        trials = [session.history.trials[number] for number in finding.proof] if finding else []
        pinned = result.pinned if result else []
        self.proof.steps = [
            (trial, part_in_proof(finding, session.ids(trial.on), pinned)) for trial in trials if finding
        ]
        self.proof.set_count(len(trials))
