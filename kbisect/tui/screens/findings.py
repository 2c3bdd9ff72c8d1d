"""The screens of what has been found: each finding with its proof, its source, and the descent into the compiler."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.message import Message
from textual.widgets import Footer, Static

from kbisect.errors import name_some
from kbisect.export.sources import listings
from kbisect.export.text import one_line, printable
from kbisect.export.wording import part_in_proof
from kbisect.model.changes import short_flag_name
from kbisect.model.result import Finding
from kbisect.model.trial import Trial
from kbisect.tui import keys, pages
from kbisect.tui.live import LiveHunt
from kbisect.tui.palette import Palette
from kbisect.tui.screens.finding_actions import FindingActions
from kbisect.tui.widgets.panes import Page, Rows


class FindingRows(Rows):
    when_empty = "No findings yet."
    findings: list[Finding]

    def row(self, index: int, width: int, palette: Palette) -> Text:
        finding = self.findings[index]
        style = palette.finding(finding)
        changes = one_line(name_some([short_flag_name(change) for change in finding.changes]))
        return Text.assemble(
            (f"{finding.now or finding.kind:<11}", style), (f"{finding.status.words:<15}", palette.dim), changes
        )


class ProofRows(Rows):
    steps: list[tuple[Trial, str]]

    def row(self, index: int, width: int, palette: Palette) -> Text:
        trial, part = self.steps[index]
        glyph, style = palette.status(trial)
        status = f"{glyph} {trial.verdict.status.words:<15}"
        return Text.assemble((f"{trial.number:>4} ", palette.dim), (status, style), one_line(part))


class FindingsScreen(FindingActions):
    KEYS = keys.FINDING + keys.ANY_PANE + keys.EVERYWHERE
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,f", "app.pop_screen", "Back"),
        *keys.bindings(KEYS, also_in_footer="oR"),
    ]

    class TrialWanted(Message):
        def __init__(self, number: int) -> None:
            super().__init__()
            self.number = number

    def __init__(self, live: LiveHunt) -> None:
        super().__init__(live)
        self.rows, self.page, self.proof = FindingRows(id="findings"), Page(id="finding"), ProofRows(id="proof")
        self.rows.findings, self.proof.steps = [], []

    def compose(self) -> ComposeResult:
        self.rows.border_title, self.proof.border_title = "Findings", "Proof"
        self.proof.border_subtitle = "enter goes to the trial"
        yield from (self.header, self.rows, self.page, self.proof, Footer(compact=True))

    def chosen_finding(self) -> Finding | None:
        return self.rows.findings[self.rows.cursor] if self.rows.findings else None

    def chosen_trial(self) -> Trial | None:
        finding = self.chosen_finding()
        return self.live.session.history.trials.get(finding.witness or 0) if finding else None

    def on_rows_moved(self) -> None:
        self.take_in()

    def on_rows_chosen(self) -> None:
        trial = self.proof.steps[self.proof.cursor][0] if self.proof.has_focus else self.chosen_trial()
        if trial:
            self.post_message(self.TrialWanted(trial.number))

    def take_in(self) -> None:
        session, result = self.live.session, self.live.result
        self.rows.findings = self.live.findings
        self.rows.styles.height = min(6, max(1, len(self.rows.findings))) + 2
        self.rows.set_count(len(self.rows.findings))
        finding = self.chosen_finding()
        self.rows.border_subtitle = "from before the last edit" if result and finding in result.earlier_findings else ""
        reason = Text(printable(result.reason if result else ""))
        self.page.show(
            Text("\n").join([pages.finding_page(finding, Palette.of(self.app)), reason]) if finding else reason
        )
        proof = finding.proof if finding else []
        trials = [session.history.trials[number] for number in proof if number in session.history.trials]  # --salvage
        pinned = result.pinned if result else []
        self.proof.steps = [
            (trial, part_in_proof(finding, session.ids(trial.on), pinned)) for trial in trials if finding
        ]
        self.proof.set_count(len(trials))


class LocationScreen(FindingActions):
    KEYS = keys.FINDING + keys.ANY_PANE + keys.EVERYWHERE
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,L", "app.pop_screen", "Back"),
        *keys.bindings(KEYS, also_in_footer="oR"),
    ]

    def __init__(self, live: LiveHunt) -> None:
        super().__init__(live)
        self.descent, self.code = Page(id="descent"), Page(id="code")

    def compose(self) -> ComposeResult:
        self.descent.border_title, self.code.border_title = "Inside the compiler", "Generated code"
        yield from (self.header, Container(self.descent, self.code, classes="halves"), Footer(compact=True))

    def chosen_finding(self) -> Finding | None:
        location = self.live.result and self.live.result.location
        located = (each for each in self.live.findings if location and set(each.changes) == set(location["changes"]))
        return next(located, next(iter(self.live.findings), None))

    def take_in(self) -> None:
        result, palette = self.live.result, Palette.of(self.app)
        location = result.location if result else None
        waiting = "Waiting for a trial that fails under torch.compile." if self.live.is_searching else ""
        nothing = waiting or "\n".join(result.notes[-1:] if result else []) or "There is no failure to locate."
        self.descent.show(pages.location_page(location, palette) if location else Text(printable(nothing)))
        code = ((location and location.get("shrunk")) or {}).get("code")
        self.code.display = bool(code)
        self.code.show(pages.python_page(code or "", palette))


class SourceScreen(FindingActions):
    """A finding's kernel beside its original, its commit's diff, or its setting's two values."""

    KEYS = keys.FINDING + keys.ANY_PANE + keys.EVERYWHERE
    BINDINGS: ClassVar[list[BindingType]] = [
        *keys.bindings([key for key in KEYS if key.action != "source"], also_in_footer="oR"),
        Binding("escape,C", "app.pop_screen", "Back"),
    ]

    def __init__(self, live: LiveHunt, finding: Finding) -> None:
        super().__init__(live)
        self._finding_shown, self.verdict = finding, Static(id="summary")
        self.sides = [Page(id="suspect"), Page(id="original")]

    def compose(self) -> ComposeResult:
        yield from (
            self.header,
            self.verdict,
            Container(*self.sides, classes="halves"),
            Footer(compact=True, show_command_palette=False),
        )

    def chosen_finding(self) -> Finding:
        same = (each for each in self.live.findings if each.changes == self._finding_shown.changes)
        return next(same, self._finding_shown)

    def action_open_editor(self) -> None:
        super().action_open_editor()
        self.take_in()

    def take_in(self) -> None:
        finding, palette = self.chosen_finding(), Palette.of(self.app)
        self.verdict.update(Text("\n").join(pages.finding_page(finding, palette, is_brief=True).split()[:3]))
        with self.telling_errors():
            found = listings(self.live.session, finding)
            for page, shown in zip(self.sides, (found[:1], found[1:]), strict=True):
                page.display = bool(shown)
                if shown:
                    page.border_title = Text(one_line(shown[0].title))
                    parts = [pages.listing_page(shown[0], palette)]
                    for each in shown[1:]:
                        parts += [Text(one_line(each.title), "bold"), pages.listing_page(each, palette)]
                    page.show(Text("\n").join(parts))
