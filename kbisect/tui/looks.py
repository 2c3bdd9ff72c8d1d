"""Styles by meaning, from the current theme, and the glyphs that say the same without colour."""

from dataclasses import dataclass
from typing import Any

from rich.style import Style
from textual.app import App
from textual.color import Color

from kbisect.hunt.trial import Status, Trial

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
class Looks:
    good: Style
    bad: Style
    warning: Style
    accent: Style
    dim: Style
    dark: bool

    @classmethod
    def of(cls, app: App[Any]) -> "Looks":
        def style(name: str) -> Style:
            return Style(color=Color.parse(app.theme_variables[f"text-{name}"]).rich_color)

        return cls(
            style("success"),
            style("error"),
            style("warning"),
            style("primary"),
            Style(dim=True),
            app.current_theme.dark,
        )

    def standing(self, name: str) -> Style:
        styles = {
            "culprit": self.bad + Style(bold=True),
            "cure": self.good,
            "pinned": self.accent,
            "suspect": self.warning,
        }
        return styles.get(name, self.warning if name == "never ran" else self.dim)

    def status(self, trial: Trial) -> tuple[str, Style]:
        status = trial.verdict.status
        if status == Status.PASS:
            return "✓", self.good
        return ("✗", self.bad) if status.failed else ("!", self.warning)
