"""The pictures of a diff as plain shapes, for the report's template to draw in SVG."""

from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from kbisect.errors import UsageError
from kbisect.export import divergence as words
from kbisect.export.text import times
from kbisect.model.divergence import Divergence, FirstDivergence, KeptTensor

WIDTH, HEIGHT = 900, 180
_MOST_ROWS, _MOST_COLUMNS = 64, 150


@dataclass
class Drawing:
    title: str
    series: dict[str, list[tuple[float, float, str]]]  # x, y and a tooltip
    across: dict[float, str]
    down: dict[float, str]
    is_joined: bool


@dataclass
class Heat:
    title: str
    caption: str
    size: tuple[int, int]  # in cells: across and down
    runs: list[tuple[int, int, int, int, str]]  # x, y, length, level and a tooltip
    across: dict[float, int]  # by the share of the way
    down: dict[float, int]


def charts(first: FirstDivergence | None, divergence: Divergence) -> list[Drawing]:
    step, steps = words.step_to_show(first, divergence), divergence["steps"]
    rows = [row for row in divergence["modules"] if row["step"] == step]
    sites = {
        place: f"{row['site']}, {row['pass']}: own {times(row['own'])}, inherited {times(row['inherited'])}"
        for place, row in enumerate(rows)
    }
    numbers = {row["step"]: str(row["step"]) for row in steps[:: 1 + len(steps) // 20]}
    made = [
        _chart(f"Error by module in step {step}, as they ran", words.layer_series(rows), words.passes_of(rows), sites),
        _chart("Error by step", words.step_series(steps), numbers) if steps[1:] else None,
        _chart("Loss", words.loss_series(steps), numbers, has_limit=False) if steps[1:] else None,
    ]
    return [chart for chart in made if chart]


def _chart(
    title: str, series: words.Series, across: dict[int, str], tips: dict[int, str] | None = None, has_limit: bool = True
) -> Drawing | None:
    if not (points := [point for each in series.values() for point in each]):
        return None
    xs, ys = [*across, *(x for x, _ in points)], [y for _, y in points]
    down: dict[float, str] = {y: f"{y:.4g}" for y in (min(ys), (min(ys) + max(ys)) / 2, max(ys))}
    down = {float(y): label for y, label in words.ticks(ys, 8).items()} if has_limit else down
    left, right, low, high = min(xs), max(xs), min(*ys, *down), max(*ys, *down)

    def x_at(x: float) -> float:
        return round(WIDTH * (x - left + 0.5) / (right - left + 1), 1)

    def y_at(y: float) -> float:
        return round(HEIGHT * (1 - (y - low) / (high - low or 1)), 1)

    def tip(x: int, y: float) -> str:
        return tips[x] if tips else f"step {x}: {times(10**y) if has_limit else f'{y:.6g}'}"

    return Drawing(
        title,
        {name: [(x_at(x), y_at(y), tip(x, y)) for x, y in each] for name, each in series.items()},
        {x_at(x): label for x, label in across.items()},
        {y_at(y): label for y, label in down.items()},
        is_joined=not tips,
    )


def heat_map(folder: Path, kept: KeptTensor) -> Heat | None:
    from kbisect.export.heat import ErrorMap  # late: it needs NumPy

    try:
        errors = ErrorMap(folder, kept)
    except UsageError:
        return None
    (down, across), runs = errors.axes, []
    height, width = errors.shape[down], errors.shape[across]
    grid = errors.grid(range(height), range(width), min(height, _MOST_ROWS), min(width, _MOST_COLUMNS))
    for y, levels in enumerate(grid.levels):
        x = 0
        for level, cells in groupby(levels):
            length = len(list(cells))
            if level:
                worst = errors.worst(grid.rows[y], range(grid.columns[x].start, grid.columns[x + length - 1].stop))[1]
                tip = f"{worst.place}: expected {worst.expected:.6g}, actual {worst.actual:.6g}"
                runs.append((x, y, length, level, tip))
            x += length

    def marks(axis: int) -> dict[float, int]:
        length = errors.shape[axis]
        return {place / length: errors.index(axis, place) for place in range(0, length, max(1, length // 8))}

    rest = "; each cell is the worst over the other axes" if len(errors.shape) > 2 else ""
    caption = (
        f"Down: {errors.label(down)}. Across: {errors.label(across)}{rest}. Blank is within the limit, the darkest is "
        f"{times(errors.top)} the limit, and blue is NaN or Inf."
    )
    title = f"{kept['name']}, {kept['dtype']}{kept['shape']}"
    return Heat(title, caption, (len(grid.columns), len(grid.rows)), runs, marks(across), marks(down))
