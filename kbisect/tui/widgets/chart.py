"""A chart whose series differ by their marks, so that it reads without colour."""

from textual_plotext import PlotextPlot

from kbisect.export.divergence import Series, ticks
from kbisect.tui.palette import Palette

# The colours are the theme's, by meaning. Those stay legible when they are shown in grey.
_MARKS = {
    "": ("braille", "accent"),  # a curve by itself
    "own": ("x", "bad"),
    "inherited": ("·", "accent"),
    "forward": ("f", "bad"),
    "backward": ("b", "warning"),
    "update": ("u", "accent"),
    "expected": ("o", "good"),
    "actual": ("x", "bad"),
}


class Chart(PlotextPlot):
    """A scatter plot of named series. With `has_limit`, the heights are errors in powers of ten."""

    def __init__(self, title: str, has_limit: bool) -> None:
        super().__init__()
        self.border_title, self._has_limit = title, has_limit
        self._series: Series = {}
        self._labels: dict[int, str] = {}
        self._cursor: int | None = None

    def show(self, series: Series, labels: dict[int, str] | None = None, cursor: int | None = None) -> None:
        self._series, self._labels, self._cursor = series, labels or {}, cursor
        self.border_subtitle = "  ".join(f"{_MARKS[name][0]} {name}" for name in series if name)
        self.on_resize()

    def on_resize(self) -> None:
        plot, points = self.plt, [point for each in self._series.values() for point in each]
        plot.clear_figure()
        plot.frame(False)
        if points:
            first, last = min(x for x, _ in points), max(x for x, _ in points)
            labels = self._labels or {
                x: str(x) for x in range(first, last + 1, 1 + (last - first) * len(str(last)) // 20)
            }
            plot.xlim(first - 0.5, last + 0.5)
            plot.xticks(list(labels), list(labels.values()))
            if self._has_limit:
                heights = ticks((y for _, y in points), max(3, self.size.height // 2))
                plot.ylim(min(*heights, *(y for _, y in points)), max(heights))
                plot.yticks(list(heights), list(heights.values()))
                plot.hline(0, "gray")
            if self._cursor is not None:
                plot.vline(self._cursor, "gray")
        for place, (name, each) in enumerate(self._series.items()):
            # Without a cursor the series stand a little apart, or one would hide another.
            shift = 0.2 * (place - (len(self._series) - 1) / 2) if self._cursor is None else 0.0
            if each:
                marker, meaning = _MARKS[name]
                colour = tuple(getattr(Palette.of(self.app), meaning).color.get_truecolor())
                plot.scatter([x + shift for x, _ in each], [y for _, y in each], marker=marker, color=colour)
        self.refresh()
