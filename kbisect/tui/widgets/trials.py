"""The trials, each with a strip of the changes that were on."""

from rich.text import Text

from kbisect.engine.events import TrialClock
from kbisect.export import wording
from kbisect.export.text import StripPainter, duration, one_line
from kbisect.model.trial import Status, Trial
from kbisect.tui.live import LiveHunt
from kbisect.tui.palette import Palette
from kbisect.tui.widgets.panes import Rows

_STATUS_WIDTH = 15
_WIDE, _VERY_WIDE = 64, 100


class TrialsPane(Rows):
    BORDER_TITLE = "Trials"
    when_empty = "No trials yet. Press a to run the search."

    def __init__(self, live: LiveHunt) -> None:
        super().__init__(id="trials")
        self.live = live
        self.following = True  # the cursor stays on the newest trial
        self.compared: int | None = None
        self._items: list[Trial | TrialClock] = []
        self._present = 0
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
        self._items, self._present = [items[number] for number in sorted(items)], present
        self.set_count(len(items))
        if self.following:
            self.go_to(self.count - 1)

    def go_to_trial(self, number: int) -> None:
        self.following = False
        self.go_to(next((index for index, item in enumerate(self._items) if item.number == number), self.cursor))

    def action_move(self, rows: int) -> None:
        self.following = self.cursor + rows >= self.count - 1
        super().action_move(rows)

    def row(self, index: int, width: int, palette: Palette) -> Text:
        item, history = self._items[index], self.live.session.history
        if isinstance(item, Trial):
            (glyph, style), words, seconds = palette.status(item), item.verdict.status.words, item.seconds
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
        number = f"{item.number:>{len(str(self._items[-1].number)) + 1}}{'◆' if item.number == self.compared else ' '}"
        text = Text.assemble((number, palette.dim), (f"{glyph} {words:<{_STATUS_WIDTH}}", style))
        if width >= _WIDE:
            text.append(f"{wording.purpose(item):<9}{duration(seconds):>6} ", palette.dim)
        text.append(f"{item.on.bit_count():>{len(str(self._present.bit_count())) + 1}} ", palette.dim)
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
