"""Styles by meaning, from the current theme, and the glyphs that say the same without colour."""

import functools
from dataclasses import dataclass
from typing import Any

from rich.style import Style
from textual.app import App
from textual.color import Color

from kbisect.model.result import Finding, FindingKind
from kbisect.model.trial import Status, Trial

ON, OFF, MIXED = "●", "○", "◐"
STANDINGS = {
    "culprit": "✗",
    "cure": "+",
    "pinned": "▲",
    "excluded": "⊘",
    "suspect": "?",
    "never ran": "∅",
    "cleared": "✓",
}


@dataclass(frozen=True)
class Palette:
    good: Style
    bad: Style
    warning: Style
    accent: Style
    dim: Style
    dark: bool
    has_colour: bool

    @classmethod
    def of(cls, app: App[Any]) -> "Palette":
        colours = tuple(app.theme_variables[f"text-{name}"] for name in ("success", "error", "warning", "primary"))
        return _palette(colours, app.current_theme.dark, not app.no_color)

    def standing(self, name: str) -> Style:
        styles = {
            "culprit": self.bad + Style(bold=True),
            "cure": self.good,
            "pinned": self.accent,
            "suspect": self.warning,
            "never ran": self.warning,
        }
        return styles.get(name, self.dim)

    def finding(self, finding: Finding) -> Style:
        return self.standing("cure" if finding.kind == FindingKind.CURE or finding.now == "fixed" else "culprit")

    def status(self, trial: Trial) -> tuple[str, Style]:
        status = trial.verdict.status
        if trial.purpose == "diff":  # it measures, and passes no verdict on its changes
            return "·", self.dim
        if status == Status.PASS:
            return "✓", self.good
        return ("✗", self.bad) if status.failed else ("!", self.warning)


@functools.cache
def _palette(colours: tuple[str, ...], dark: bool, has_colour: bool) -> Palette:
    good, bad, warning, accent = (Style(color=Color.parse(colour).rich_color) for colour in colours)
    return Palette(good, bad, warning, accent, Style(dim=True), dark, has_colour)
