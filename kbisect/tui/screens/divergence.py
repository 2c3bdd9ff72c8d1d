"""Where a run first goes wrong: by layer, by step, in one tensor, and what ran. A small screen shows one at a time."""

from typing import ClassVar

from rich.style import Style
from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Grid, Vertical
from textual.widgets import Footer, Static

from kbisect import followups
from kbisect.export import divergence as words
from kbisect.export.text import one_line, times, with_class
from kbisect.model.divergence import Divergence, FirstDivergence, ModuleRow, Texts
from kbisect.tui import keys
from kbisect.tui.live import LiveHunt
from kbisect.tui.palette import Palette
from kbisect.tui.screens.base import LiveScreen
from kbisect.tui.widgets.chart import Chart
from kbisect.tui.widgets.heat_map import HeatMap
from kbisect.tui.widgets.panes import Page, Rows

_BOLD = Style(bold=True)
_VIEWS = ("Layers", "Steps", "Tensor", "Details")


class ModuleRows(Rows):
    when_empty = "No module was seen."
    rows: list[ModuleRow]
    kinds: dict[str, str]  # each module's class
    first: FirstDivergence | None = None

    def row(self, index: int, width: int, palette: Palette) -> Text:
        row = self.rows[index]
        is_wrong, room = (row["own"] or 0) > 1, max(8, width - 33)
        site = one_line(with_class(row["site"], self.kinds.get(row["site"])))
        return Text.assemble(
            ("✗ " if is_wrong or words.is_at(row, self.first) else "  ", palette.bad),
            (f"{row['pass']:<9}", palette.dim),
            (f"{site if len(site) <= room else '…' + site[1 - room :]:<{room}}", "bold" if is_wrong else ""),
            (f"{times(row['own']):>10}", palette.bad if is_wrong else palette.dim),
            (f"{times(row['inherited']):>11}", palette.warning if (row["inherited"] or 0) > 1 else palette.dim),
        )


class StepsPane(Vertical, can_focus=True):
    ALLOW_MAXIMIZE = True


class DivergenceScreen(LiveScreen):
    KEYS = keys.DIVERGENCE + keys.EVERYWHERE
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape,d", "app.pop_screen", "Back"),
        *keys.bindings([keys.ZOOM, *KEYS]),
    ]

    def __init__(self, live: LiveHunt, changes: list[str]) -> None:
        super().__init__(live)
        self._changes = changes
        self._shown: tuple[FirstDivergence | None, Divergence] | None = None
        self._view = self._step = 0
        self.summary, self.modules, self.details = Static(id="summary"), ModuleRows(id="modules"), Page(id="facts")
        self.by_layer, self.by_step = Chart("Error by module", True), Chart("Error by step", True)
        self.losses, self.texts, self.heat = Chart("Loss", False), Static(id="texts"), HeatMap(live.session.folder)
        self.modules.rows = []
        self.steps = StepsPane(self.by_step, self.losses, self.texts)
        self._panes = [Vertical(self.by_layer, self.modules, id="layers"), self.steps, self.heat, self.details]

    def compose(self) -> ComposeResult:
        self.details.border_title, self.modules.border_subtitle = "Details", "own · inherited"
        layers, steps, heat, details = self._panes
        yield from (self.header, self.summary, Grid(layers, heat, steps, details, id="views"))
        yield Footer(compact=True, show_command_palette=False)

    @property
    def help_sections(self) -> list[str]:
        return ["Divergence"]

    def on_mount(self) -> None:
        self.call_next(self.action_view, 0)

    def on_rows_moved(self) -> None:
        rows = self.modules.rows
        self.by_layer.show(words.layer_series(rows), words.passes_of(rows), self.modules.cursor)

    def action_view(self, number: int) -> None:
        self._view = number
        for place, pane in enumerate(self._panes):
            pane.set_class(place != number, "behind")
        self.call_after_refresh((self.modules, self.steps, self.heat, self.details)[number].focus)
        self._summarise()

    def action_next_step(self) -> None:
        if self._shown and (steps := self._shown[1]["module_steps"]):
            self._show_step(steps[(steps.index(self._step) + 1) % len(steps)])
        if not (self._shown and self._shown[1]["module_steps"][1:]):
            self.tell("The modules of no other step were compared.")

    def take_in(self) -> None:
        result = self.live.result
        found = result.divergence if result else None
        is_ready = result is not None and followups.is_done(result, self._changes)
        shown = (result.first_divergence, found) if result and found and is_ready else None
        self.header.display, self.summary.display = not is_ready, is_ready
        self.query_one("#views").visible = is_ready
        if shown and shown != self._shown:
            self._shown = shown
            self._show(*shown)
            self.action_view(self._view)

    def _show(self, first: FirstDivergence | None, divergence: Divergence) -> None:
        palette, losses, texts = Palette.of(self.app), words.loss_series(divergence["steps"]), divergence["texts"]
        self.by_step.show(words.step_series(divergence["steps"]))
        self.losses.display, self.texts.display = bool(losses), bool(texts)
        self.losses.show(losses)
        if texts:
            self.texts.border_title = words.texts_title(texts)
            self.texts.update(_texts_page(texts, palette))
        self.heat.show(first["kept"] if first else [], "No tensor was kept." if first else "No tensor differs.")
        self.details.show(_details_page(first, divergence, palette))
        self._show_step(words.step_to_show(first, divergence))

    def _show_step(self, step: int) -> None:
        assert self._shown is not None
        first, divergence = self._shown
        self._step, self.modules.first, self.modules.kinds = step, first, divergence.get("classes", {})
        self.modules.rows = rows = [row for row in divergence["modules"] if row["step"] == step]
        self.modules.border_title = f"Modules in step {step}, as they ran"
        self.modules.set_count(len(rows))
        self.modules.go_to(next((place for place, row in enumerate(rows) if words.is_at(row, first)), 0))
        self.call_after_refresh(self.modules.scroll_to, y=max(0, self.modules.cursor - 3), animate=False)
        self.on_rows_moved()

    def _summarise(self) -> None:
        if self._shown:
            palette, (first, divergence) = Palette.of(self.app), self._shown
            is_wrong = first or divergence["not_finite"]
            style = palette.bad if is_wrong else palette.good if divergence["compared"] else palette.warning
            tabs = (
                (f" {place + 1} {name} ", "reverse bold" if place == self._view else palette.dim)
                for place, name in enumerate(_VIEWS)
            )
            fact = next(iter(words.facts(first, divergence)), "")
            lines = [
                Text.assemble((one_line(words.headline(first, divergence)), style + _BOLD)),
                Text(one_line(fact)),
                Text.assemble(*tabs),
            ]
            self.summary.update(Text("\n").join(lines))


def _texts_page(texts: Texts, palette: Palette) -> Text:
    return Text("\n").join(
        Text.assemble(
            (f"{name:<9}", palette.dim),
            one_line(side.shared[-90:]),
            (f"[{one_line(side.first)}]" if side.first else "", palette.bad + _BOLD),
            one_line(side.rest, 100),
        )
        for name, side in words.sides(texts).items()
    )


def _details_page(first: FirstDivergence | None, divergence: Divergence, palette: Palette) -> Text:
    lines = [Text(one_line(fact, 1000)) for fact in words.facts(first, divergence)]
    lines += [
        Text(one_line(f"For torch.load, in the session's folder: {each['file']}"), palette.dim)
        for each in (first["kept"] if first else [])
    ]
    lines += [Text(), Text.assemble((f"What ran, {one_line(words.changes_in_words(divergence))}", "bold"))]
    for title, calls, is_amiss in words.ran_lines(divergence["ran"]):
        lines.append(Text.assemble((one_line(title), palette.warning if is_amiss else palette.accent)))
        lines += [Text(f"  {one_line(call, 1000)}") for call in calls]
    return Text("\n").join(lines)
