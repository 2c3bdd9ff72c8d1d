"""The changes as a tree: by kind, then by kernel, then site."""

import math
import os
from dataclasses import dataclass, field
from typing import ClassVar

from rich.text import Text
from textual.binding import Binding, BindingType

from kbisect.export.text import one_line, with_class
from kbisect.model.changes import DIFFERENCE_KINDS, ChangeInfo, short_flag_name
from kbisect.model.result import Result
from kbisect.model.trial import Effect, SiteRow, Status
from kbisect.tui.pages import site_error
from kbisect.tui.palette import MIXED, OFF, ON, STANDINGS, Palette
from kbisect.tui.widgets.panes import Rows

_HEADINGS = {
    "flag": "Config flags",
    "replace": "Kernels",
    "patch": "Patches",
    "env": "Environment",
    "toggle": "Toggles",
    "arg": "Arguments",
    "solution": "Solutions",
    "cuda": "CUDA kernels",
    "mutant": "Mutants",
    "commit": "Commits, the oldest first",
    "base": "Older commits that they descend from",
    "today": "Today",
    "value": "Values",
    "option": "Options, good→bad",
    "variable": "Variables, good→bad",
    "key": "Keys, good→bad",
    "package": "Packages, good→bad",
}


@dataclass
class TreeNode:
    key: tuple[str, ...]
    label: str
    mask: int = 0
    change: ChangeInfo | None = None
    children: dict[str, "TreeNode"] = field(default_factory=dict)


class ChangesPane(Rows):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("left", "fold(True)", show=False),
        Binding("right", "fold(False)", show=False),
    ]
    when_empty = "Loading..."

    def __init__(self) -> None:
        super().__init__(id="changes")
        self.filter = ""
        self.is_by_error = False
        self.shown = 0  # the changes that pass the filter
        self._changes: list[ChangeInfo] = []
        self._rows: list[TreeNode] = []
        self._root = TreeNode((), "")
        self._folded: set[tuple[str, ...]] = set()
        self._on = 0
        self._standings: dict[str, int] = {}
        self._errors: dict[str, SiteRow] = {}
        self._effects: dict[str, str | None] = {}

    @property
    def node(self) -> TreeNode | None:
        return self._rows[self.cursor] if self._rows else None

    def show(self, changes: list[ChangeInfo], on: int, standings: dict[str, int]) -> None:
        if changes is not self._changes:
            self._changes = changes
            self._grow()
        if (on, standings) != (self._on, self._standings):
            self._on, self._standings = on, standings
            self.refresh()

    def show_result(self, result: Result | None) -> None:
        self._errors = {row["change"]: row for row in result.sites} if result else {}
        self._effects = {row["id"]: row["effect"] for row in result.differences} if result else {}
        self.refresh()

    @property
    def has_errors(self) -> bool:
        return bool(self._errors)

    def sort_by_the_next(self) -> None:
        self.is_by_error = not self.is_by_error
        self._flatten()
        self.go_to(0)

    def _worst(self, node: TreeNode) -> float:
        if (row := self._errors.get(node.change.id) if node.change else None) is None:
            return max(map(self._worst, node.children.values()), default=-1.0)
        return row.get("margin") or (math.inf if Status(row["status"]).failed else 0.0)

    def set_filter(self, text: str) -> None:
        self.filter, self.cursor = text, 0
        self._grow()

    def reveal(self, mask: int) -> None:
        self.go_to(
            next((index for index, node in enumerate(self._rows) if node.change and node.mask & mask), self.cursor)
        )

    def action_fold(self, fold: bool) -> None:
        if node := self.node:
            key = node.key if node.children and not (fold and node.key in self._folded) else node.key[:-1] or node.key
            self._folded = self._folded | {key} if fold else self._folded - {node.key}
            self._flatten()
            self.go_to(next(index for index, each in enumerate(self._rows) if each.key == (key if fold else node.key)))

    def action_choose(self) -> None:
        if self.node and self.node.children:
            self.action_fold(self.node.key not in self._folded)

    def row(self, index: int, width: int, palette: Palette) -> Text:
        node = self._rows[index]
        on = node.mask & self._on
        switch = ON if on == node.mask else MIXED if on else OFF
        standing = next((name for name in STANDINGS if self._standings.get(name, 0) & node.mask), "")
        style = palette.standing(standing) if standing else ""
        text = Text.assemble(
            " " * (len(node.key) - 1),
            (switch, palette.accent if on else palette.dim),
            " ",
            (STANDINGS.get(standing, " "), style),
            " ",
        )
        if node.change is None:
            arrow = "▸ " if node.key in self._folded else ""
            first = next(iter(node.children.values())).change
            made_at = first and first.kernel and first.made_at
            place = one_line(f"  {os.path.basename(made_at[0])}:{made_at[1]}") if made_at else ""
            counts = f"  {on.bit_count()}/{node.mask.bit_count()}"
            return text.append(arrow + node.label, "bold").append(counts + place, palette.dim)
        change = node.change
        values = f"{change.value}, as it was" if change.default == change.value else f"{change.default}→{change.value}"
        values = one_line(values if change.kind in ("flag", *DIFFERENCE_KINDS) else "", max(12, width // 2))
        error = site_error(self._errors[change.id], palette) if change.id in self._errors else Text()
        if effect := self._effects.get(change.id):
            error = Text(effect, palette.bad if Effect(effect).is_fault else palette.dim)
        room = width - len(text) - len(values) - len(error) - 1
        # The end of a long name is what tells it from its neighbours.
        label = node.label if len(node.label) <= room else "…" + node.label[-max(1, room - 1) :]
        label = one_line(node.label, max(2, room)) if change.kind in ("commit", "base") else label
        text.append(label, style if standing == "culprit" else "").append(f" {values}", palette.dim)
        if standing and standing not in ("suspect", "cleared") and len(text + error) + len(standing) + 2 < width:
            text.append(f" {standing}", style)
        return text.append(" " * (width - len(text + error) - 1)).append(error) if error else text

    def _grow(self) -> None:
        self._root, wanted = TreeNode((), ""), self.filter.lower()
        for place, change in enumerate(self._changes):
            if change.present and (wanted in change.id.lower() or wanted in change.target.lower()):
                node = self._root
                for group in filter(None, (_HEADINGS.get(change.kind, change.kind), _group(change))):
                    if group not in node.children:
                        node.children[group] = TreeNode((*node.key, group), one_line(group))
                    node = node.children[group]
                    node.mask |= 1 << place
                node.children[change.id] = TreeNode((*node.key, change.id), _label(change), 1 << place, change)
        self.shown = sum(node.mask for node in self._root.children.values())
        self.when_empty = "Nothing matches." if self.filter else "No changes." if self._changes else self.when_empty
        self._flatten()

    def _flatten(self) -> None:
        def walk(node: TreeNode) -> None:
            children = list(node.children.values())
            for child in sorted(children, key=self._worst, reverse=True) if self.is_by_error else children:
                self._rows.append(child)
                if child.children and child.key not in self._folded:
                    walk(child)

        self._rows = []
        walk(self._root)
        self.set_count(len(self._rows))


def _group(change: ChangeInfo) -> str:
    return change.target.rpartition(":")[0] if change.kind == "key" else change.kernel


def _label(change: ChangeInfo) -> str:
    if change.kind == "replace":
        return one_line(with_class(change.target or "the whole model", change.module_class))
    if change.kind in DIFFERENCE_KINDS:
        return one_line(change.target.rpartition(":")[2] if change.kind == "key" else change.target)
    if change.kind in ("commit", "base"):
        return one_line(f"{change.id[:7]} {change.value}")
    if change.kind == "mutant":
        return one_line(change.id.removeprefix(f"{change.kernel}@"))
    unnamed_flag = change.kind == "flag" and change.id.startswith(f"{change.target}=")
    return one_line(short_flag_name(change.target) if unnamed_flag else change.id)
