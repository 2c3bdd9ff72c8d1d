"""All of a session's changes: those that its hunt declares, and those that its options add."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from kbisect.changes.config_space import space_flags
from kbisect.changes.cures import cure_flags
from kbisect.changes.typed_flags import flags_of, split_dicts
from kbisect.model.assignments import split_assignment
from kbisect.model.changes import STATIC_SHAPES, Change, Env, Flag, Replace, Toggle
from kbisect.model.options import Options
from kbisect.model.traits import Traits


@dataclass
class ChangeList:
    changes: list[Change] = field(default_factory=list)
    meanings: dict[str, list[str]] = field(default_factory=dict)  # what the user typed -> the ids that it stands for
    remedies: list[str] = field(default_factory=list)  # tried only when the baseline fails
    always_on: list[str] = field(default_factory=list)

    def add(self, changes: list[Any], whole: bool = False) -> list[str]:
        """Returns their ids, and skips those that are there already."""
        known = {change.id for change in self.changes if not isinstance(change, Replace)}
        parts = changes if whole else split_dicts(changes)
        split = {change.id: change for change in parts if not isinstance(change, Replace)}
        self.changes += [change for change_id, change in split.items() if change_id not in known]
        return list(split)

    @property
    def traits(self) -> Traits:
        return Traits(meanings=self.meanings, remedies=self.remedies, always_on=self.always_on)


def gather(declared: list[Change], options: Options, known: Collection[str] = ()) -> ChangeList:
    """`known` are the ids of changes that the caller has by other means."""
    gathered = ChangeList(split_dicts(declared))
    for assignment in options.flags:
        gathered.meanings[assignment] = gathered.add(flags_of(assignment))
    gathered.add([Env(*split_assignment(assignment, "--env")) for assignment in options.env])
    ids = {change.id for change in gathered.changes if not isinstance(change, Replace)}
    for typed in {typed for exact in options.only for typed in exact} - ids - set(known):
        if re.match(r"\w+(\.\w+)+=", typed):
            gathered.meanings[typed] = gathered.add(flags_of(typed))
    if options.cure:
        own = {change.dotted_name for change in gathered.changes if isinstance(change, Flag)}
        cures = [flag for flag in cure_flags() if flag.dotted_name not in own]
        gathered.remedies = gathered.add([*cures, Toggle(STATIC_SHAPES, tuple)])  # which the job's steering applies
    if (fuzz := options.fuzz) is not None:
        # A dict that lacks some of its usual keys would fail, and that would be no bug.
        gathered.add(space_flags(fuzz, options.seed or 0), whole=True)
        gathered.always_on = gathered.add([flag for pin in fuzz.get("pins", []) for flag in flags_of(pin)])
    return gathered
