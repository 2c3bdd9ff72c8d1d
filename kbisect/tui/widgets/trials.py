"""The trials, each with a strip of the changes that were on."""

from collections.abc import Callable
from typing import Any

from rich.text import Text

from kbisect.bits import mask_of
from kbisect.engine.events import TrialClock
from kbisect.export import wording
from kbisect.export.text import StripPainter, duration, one_line, times
from kbisect.model.trial import Status, Trial
from kbisect.tui.live import LiveHunt
from kbisect.tui.palette import Palette
from kbisect.tui.widgets.panes import Rows, next_match

_STATUS_WIDTH = 15
_WIDE, _VERY_WIDE = 64, 100
_ORDERS: dict[str, Callable[[Trial], Any]] = {
    "number": lambda trial: trial.number,
    "status": lambda trial: (not trial.verdict.status.failed, trial.verdict.status),
    "error": lambda trial: -(trial.verdict.margin or 0.0),
    "time": lambda trial: -trial.seconds,
    "changes on": lambda trial: trial.on.bit_count(),
}


class TrialsPane(Rows):
    BORDER_TITLE = "Trials"
    when_empty = "No trials yet. Press a to run the search."

    def __init__(self, live: LiveHunt) -> None:
        super().__init__(id="trials")
        self.live = live
        self.following = True  # the cursor stays on the newest trial
        self.compared: int | None = None
        self._items: list[Trial | TrialClock] = []
        self._present = self._last = 0
        self.order = "number"
        self._painter: tuple[object, StripPainter] | None = None

    @property
    def item(self) -> Trial | TrialClock | None:
        return self._items[self.cursor] if self._items else None

    def tick(self) -> None:
        """Moves the clocks of the running trials on."""
        if running := len(self.live.running):
            self.refresh_lines(max(0, self.count - running), running)

    def show(self, present: int) -> None:
        items = {each.number: each for each in self.live.running} | self.live.session.history.trials
        chosen, self._items, self._present = self.item, [items[number] for number in sorted(items)], present
        self._last = self._items[-1].number if items else 0
        if self.order != "number":
            ended = sorted((each for each in self._items if isinstance(each, Trial)), key=_ORDERS[self.order])
            self._items = [*ended, *(each for each in self._items if not isinstance(each, Trial))]
        self.set_count(len(items))
        if self.following:
            self.go_to(next((row for row in reversed(range(self.count)) if self._items[row].number == self._last), 0))
        elif chosen and self.item and chosen.number != self.item.number:
            self.go_to_trial(chosen.number)

    def sort_by_the_next(self) -> None:
        self.order = [*_ORDERS, "number"][list(_ORDERS).index(self.order) + 1]
        self.border_title = "Trials" if self.order == "number" else f"Trials, by {self.order}"
        self.following = False
        self.show(self._present)
        self.go_to(0 if self.order != "number" else self.cursor)

    def find(self, sought: str) -> bool:
        """Moves to the next trial whose words, traceback or changes hold this text. Returns whether there is one."""
        session, self.sought = self.live.session, sought
        changes = mask_of(place for place, each in enumerate(session.state.changes) if sought in each.id.lower())

        def holds(place: int) -> bool:
            if not isinstance(trial := self._items[place], Trial):
                return False
            words = (wording.status_words(trial), wording.purpose(trial), trial.verdict.detail, trial.verdict.traceback)
            return bool(trial.on & changes) or sought in " ".join(words).lower()

        if (found := next_match(self.count, self.cursor, holds) if sought else None) is not None:
            self.following = False
            self.go_to(found)
        self.refresh()
        return found is not None

    def go_to_trial(self, number: int) -> None:
        self.following = False
        self.go_to(next((index for index, item in enumerate(self._items) if item.number == number), self.cursor))

    def action_move(self, rows: int) -> None:
        self.following = self.cursor + rows >= self.count - 1 and self.order == "number"
        super().action_move(rows)

    def row(self, index: int, width: int, palette: Palette) -> Text:
        item, history = self._items[index], self.live.session.history
        if isinstance(item, Trial):
            (glyph, style), words, seconds = palette.status(item), wording.status_words(item), item.seconds
            if item.variant and width < _WIDE:
                words = item.purpose  # there is no room for both, and it is no trial of the search
            elif width < _WIDE and wording.purpose(item) == "control" and item.verdict.status == Status.PASS:
                words = "pass (control)"
            if mark := history.marks.get(item.number):
                looks = {"good": ("✓", palette.good), "bad": ("✗", palette.bad), "skip": ("!", palette.warning)}
                glyph, style = looks[mark]
                words = f"marked {mark}"
            if item.set_aside or history.is_outdated(item):
                glyph, style, words = "–", palette.dim, words if item.set_aside else "outdated"
        else:
            clock = next((each for each in self.live.running if each.number == item.number), item)
            glyph, style, words, seconds = "▶", palette.accent, f"{clock.phase}...", clock.seconds
        number = f"{item.number:>{len(str(self._last)) + 1}}{'◆' if item.number == self.compared else ' '}"
        text = Text.assemble((number, palette.dim), (f"{glyph} {words:<{_STATUS_WIDTH}}", style))
        if width >= _WIDE:
            text.append(f"{wording.purpose(item):<9}{duration(seconds):>6} ", palette.dim)
        text.append(f"{item.on.bit_count():>{len(str(self._present.bit_count())) + 1}} ", palette.dim)
        if isinstance(item, Trial) and self.order in ("error", "time"):  # the column that they are sorted by
            shown = times(item.verdict.margin) if self.order == "error" else duration(seconds) if width < _WIDE else ""
            text.append(f"{shown:>8} " if shown else "", palette.dim)
        room = width - len(text) - 1
        strip = self._paint(item.on, room * 2 // 3 if width >= _VERY_WIDE else room)
        strip.stylize(style)
        strip.highlight_regex("·+", palette.dim)
        text.append(strip)
        if isinstance(item, Trial) and width - len(text) > 12:
            text.append("  " + one_line(wording.remarks(history, item) + item.verdict.detail), palette.dim)
        return text

    def _paint(self, on: int, width: int) -> Text:
        if not self._painter or self._painter[0] != (width, self._present):
            self._painter = ((width, self._present), StripPainter(self._present, width))
        return Text(self._painter[1].paint(on))
