"""A diff in words, the same in every view."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from kbisect.errors import name_some
from kbisect.export.text import count, times, with_class
from kbisect.model.changes import kernel_name
from kbisect.model.divergence import (
    BEYOND_MEASURE,
    PASSES,
    Divergence,
    FirstDivergence,
    ModuleRow,
    RanRow,
    StepRow,
    Texts,
)

_MOST_ROWS, _ROWS_BEFORE = 10, 2
_LOWEST, _HIGHEST = -3, 9
Series = dict[str, list[tuple[int, float]]]


class Sides(NamedTuple):
    """A generation, cut at the first token that differs."""

    shared: str
    first: str
    rest: str


def module_name(site: str, divergence: Divergence) -> str:
    return with_class(site, divergence.get("classes", {}).get(site))


def headline(first: FirstDivergence | None, divergence: Divergence) -> str:
    if first:
        return f"First divergence: step {first['step']}, {first['pass']}, in {module_name(first['site'], divergence)}"
    if not divergence["complete"]:
        return "The diff has not ended"
    if not divergence["compared"]:
        return "No answer"
    return f"No divergence in {count(len(divergence['steps']) or 1, 'step')}"


def changes_in_words(divergence: Divergence) -> str:
    changes = divergence["changes"]
    return f"with {changes[0] if len(changes) == 1 else count(len(changes), 'change') if changes else 'no change'} on"


def facts(first: FirstDivergence | None, divergence: Divergence) -> list[str]:
    lines = []
    if first:
        size = f"{times(first['margin'])} the limit in this module's " if first["margin"] < BEYOND_MEASURE else ""
        lines += (size + first["detail"]).split("\n")
        if op := first.get("op"):
            lines += [f"The first op that parts there is {op['name']}, at {op['source']}:", f"    {op['text']}"]
        lines += [f"What ran there: {name_some(first['kernels'])}"] if first["kernels"] else []
    if found := divergence["not_finite"]:
        where = f" at {found['source']}: {found['text']}" if found["source"] else ""
        lines.append(
            f"The first {found['kind']} is made by {found['op']}, in {found['site']} "
            f"(step {found['step']}, {found['pass']}){where}"
        )
        lines += [f"It is made out of {found['cause']}."] if "cause" in found else []
    if divergence["suite"] != "given":
        lines.append(f"This is on the inputs '{divergence['suite']}'.")
    if (steps := divergence["module_steps"]) and len(steps) < len(divergence["steps"]):
        lines.append(
            f"Each module was compared in {'steps' if len(steps) > 1 else 'step'} {', '.join(map(str, steps))}; "
            "in the others, the model's outputs, gradients and weights."
        )
    return lines + divergence["remarks"]


def is_at(row: ModuleRow, first: FirstDivergence | None) -> bool:
    return bool(first and (row["step"], row["pass"], row["site"]) == (first["step"], first["pass"], first["site"]))


def step_to_show(first: FirstDivergence | None, divergence: Divergence) -> int:
    steps = divergence["module_steps"]
    return first["step"] if first and first["step"] in steps else next(iter(steps), 0)


def telling_rows(first: FirstDivergence | None, divergence: Divergence) -> list[ModuleRow]:
    """Returns the rows of a short table: those round the divergence and those wrong by themselves, else the worst."""
    rows = [row for row in divergence["modules"] if row["step"] == step_to_show(first, divergence)]
    by_error = sorted(range(len(rows)), key=lambda place: -(rows[place]["own"] or 0))
    places = [place for place, row in enumerate(rows) if is_at(row, first)]
    at = max(places, key=lambda place: rows[place]["own"] or 0, default=None)
    near = [] if at is None else range(max(0, at - _ROWS_BEFORE), min(len(rows), at + _ROWS_BEFORE + 1))
    wrong = [place for place, row in enumerate(rows) if (row["own"] or 0) > 1]
    worst = [place for place in by_error[: _MOST_ROWS // 2] if rows[place]["own"]]
    return [rows[place] for place in sorted(list(dict.fromkeys([*near, *wrong] or worst))[:_MOST_ROWS])]


def sides(texts: Texts) -> dict[str, Sides]:
    first = len(texts["expected"]) + len(texts["actual"]) if texts["first"] is None else texts["first"]
    return {
        name: Sides(
            "".join(texts["prompt"] + tokens[:first]), "".join(tokens[first : first + 1]), "".join(tokens[first + 1 :])
        )
        for name, tokens in (("expected", texts["expected"]), ("actual", texts["actual"]))
    }


def texts_title(texts: Texts) -> str:
    if texts["first"] is None:
        return "The generated tokens are the same"
    return f"Sequence {texts['row']} parts at generated token {texts['first']}"


def ran_lines(rows: Iterable[RanRow]) -> list[tuple[str, list[str], bool]]:
    """Returns each kernel's title, a line for each kind of call, and whether any is amiss. Like sites go together."""
    alike: dict[tuple[str, tuple[str, ...], bool], list[str]] = {}
    for row in rows:
        lines = tuple(
            f"{count(each['calls'], 'call')} on {', '.join(each['inputs']) or 'no tensor'}"
            + (f"; launches {', '.join(each['launches'])}" if each["launches"] else "")
            + (f"; FALLS BACK: it {each['fallback']}" if each["fallback"] else "")
            for each in row["by_inputs"]
        )
        is_amiss = not lines or any(each["fallback"] for each in row["by_inputs"])
        alike.setdefault((kernel_name(row["change"]), lines or ("NEVER RAN",), is_amiss), []).append(row["change"])
    entries = []
    for (kernel, lines, is_amiss), ids in alike.items():
        sites = name_some([each.partition("@")[2] for each in ids], 2)
        entries.append((ids[0] if len(ids) == 1 else f"{kernel} at {sites}, each", list(lines), is_amiss))
    return entries


def height(margin: float) -> float:
    """Returns a margin's height on a chart, in powers of ten, with the limit at 0."""
    return min(max(math.log10(margin), _LOWEST), _HIGHEST) if margin else _LOWEST


def ticks(heights: Iterable[float], most: int) -> dict[int, str]:
    top = max(1, math.ceil(max(heights, default=0)))
    gap = math.ceil((top - _LOWEST) / max(1, most - 1))
    places = [place for place in range(_LOWEST, top + gap) if not place % gap]
    return {place: f"{10.0**place:g}×" if place < 4 else f"1e{place}×" for place in places if place} | {0: "limit"}


def layer_series(rows: list[ModuleRow]) -> Series:
    """Returns the modules' inherited and own errors as points of a chart, in order of execution."""
    inherited = [(place, height(row["inherited"])) for place, row in enumerate(rows) if row["inherited"] is not None]
    own = [(place, height(margin)) for place, row in enumerate(rows) if (margin := row["own"])]
    return {"inherited": inherited, "own": own}


def passes_of(rows: list[ModuleRow]) -> dict[int, str]:
    """Returns the name of each pass, by the place of its middle row."""
    places = {name: [place for place, row in enumerate(rows) if row["pass"] == name] for name in PASSES}
    return {each[len(each) // 2]: name for name, each in places.items() if each}


def step_series(steps: list[StepRow]) -> Series:
    return _series(steps, {name: name for name in PASSES}, height)


def loss_series(steps: list[StepRow]) -> Series:
    return _series(steps, {"expected": "expected_loss", "actual": "actual_loss"}, float)


def _series(steps: list[Any], keys: dict[str, str], scale: Callable[[float], float]) -> Series:
    series = {
        name: [(row["step"], scale(row[key])) for row in steps if row.get(key) is not None and math.isfinite(row[key])]
        for name, key in keys.items()
    }
    return {name: points for name, points in series.items() if points}
