"""All of a session's changes, from its hunt and its options, as a list of single things that can be on or off."""

import dataclasses
import inspect
import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from kbisect.changes.bindings import Binding, plain_function
from kbisect.changes.catalogues import cure_flags, space_flags
from kbisect.changes.flags import flags_of, resolve, split_dicts
from kbisect.errors import UsageError, did_you_mean
from kbisect.model import secrets
from kbisect.model.assignments import split_assignment
from kbisect.model.changes import (
    STATIC_SHAPES,
    Change,
    ChangeInfo,
    Env,
    Flag,
    Patch,
    Patcher,
    Replace,
    Toggle,
    stable_repr,
)
from kbisect.model.options import Options
from kbisect.model.traits import Traits

MAX_CHANGES = 100_000
_LONGEST_VALUE = 200


@dataclass
class ChangeList:
    changes: list[Change] = field(default_factory=list)
    meanings: dict[str, list[str]] = field(default_factory=dict)  # what the user typed -> the ids that it stands for
    remedies: list[str] = field(default_factory=list)  # tried only when the baseline fails
    always_on: list[str] = field(default_factory=list)

    def add(self, changes: list[Any], whole: bool = False) -> list[str]:
        """Adds the changes that are not there already, and returns the ids of all that were given."""
        known = {change.id for change in self.changes if not isinstance(change, Replace)}
        parts = changes if whole else split_dicts(changes)
        split = {change.id: change for change in parts if not isinstance(change, Replace)}
        self.changes += [change for change_id, change in split.items() if change_id not in known]
        return list(split)

    @property
    def traits(self) -> Traits:
        return Traits(meanings=self.meanings, remedies=self.remedies, always_on=self.always_on)


def gather(declared: list[Change], options: Options, known: Collection[str] = ()) -> ChangeList:
    """Returns the declared changes and those of the options. `known` are ids that the caller has by other means."""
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


def sites_of(change: Replace, model: Any) -> dict[str, Any]:
    modules = dict(model.named_modules()) if hasattr(model, "named_modules") else {}
    target = change.target
    if isinstance(target, type):
        return {name: module for name, module in modules.items() if isinstance(module, target)}
    return {name: module for name, module in modules.items() if name == target or (name and fnmatchcase(name, target))}


def site_id(change: Replace, site: str) -> str:
    return f"{change.kernel}@{site or 'model'}"


def describe(changes: Sequence[Change], model: Any, folder: Path) -> list[ChangeInfo]:
    infos = [info for change in changes for info in _describe(change, model, folder)]
    for change_id, count in Counter(info.id for info in infos).items():
        if count > 1:
            raise UsageError(f"Two changes have the id {change_id!r}. Give one of them another name=.")
    if len(infos) > MAX_CHANGES:
        raise UsageError(f"The hunt has {len(infos):,} changes, and the limit is {MAX_CHANGES:,}. Narrow its targets.")
    return infos


def _class_at(site: str, model: Any) -> str:
    with suppress(AttributeError):
        return type(model.get_submodule(site)).__name__
    return ""


def binding_of(patch: Patch) -> Binding:
    slot = resolve(patch.dotted_name)
    in_class = isinstance(slot.owner, type)
    old = inspect.getattr_static(slot.owner, slot.attribute, None) if in_class else slot.get()
    return Binding(slot.owner, slot.attribute, old, patch.value)


def _describe(change: Change, model: Any, folder: Path) -> list[ChangeInfo]:
    def about(value: Any, change_id: str, kind: str, **fields: Any) -> ChangeInfo:
        return ChangeInfo(change_id, kind, value=_brief(value), defined_at=_defined_at(value, folder), **fields)

    match change:
        case Replace():
            if not (sites := sites_of(change, model)):
                raise UsageError(_why_no_sites(change, model))
            shared = about(change.fn, "", "replace", kernel=change.kernel, is_swap=True)
            return [
                dataclasses.replace(shared, id=site_id(change, site), target=site, module_class=_class_at(site, model))
                for site in sites
            ]
        case Flag(is_entry=True):
            ((key, value),) = change.value.items()
            return [about(value, change.id, "flag", target=f"{change.dotted_name}[{key!r}]", default="unset")]
        case Patch() | Flag():
            kind, default = type(change).__name__.lower(), resolve(change.dotted_name).get()
            is_swap = isinstance(change, Patch) and callable(default) and binding_of(change).is_function
            fields = {"target": change.dotted_name, "default": _brief(default), "is_swap": is_swap}
            return [about(change.value, change.id, kind, **fields)]
        case Env():
            return [ChangeInfo(change.id, "env", target=change.variable, value=str(change.value))]
        case Toggle():
            return [about(change.apply, change.id, "toggle")]
        case Patcher():
            return [
                about(new, f"{change.id}@{what}", "replace", kernel=change.id, target=what, is_swap=is_swap)
                for what, new, is_swap in _pieces(change, model)
            ]


def _pieces(patcher: Patcher, model: Any) -> list[tuple[str, Any, bool]]:
    # Imported late, since a command's changes are listed without torch.
    from kbisect.changes.patchers import pieces_of, takes_model
    from kbisect.oracle.leaves import checksum
    from kbisect.oracle.parts import parameters_of

    def weights() -> list[str]:
        return list(map(checksum, parameters_of(model))) if hasattr(model, "named_parameters") else []

    before = weights()
    pieces = pieces_of(patcher, model if takes_model(patcher) else None)
    if weights() != before:
        raise UsageError(
            f"Patcher({patcher.id}) writes to weights in place, which cannot be switched off piece by piece. "
            "Have it assign new tensors, or use Replace."
        )
    if not pieces:
        raise UsageError(
            f"Patcher({patcher.id}) rebinds nothing. Has it been called already, or does it fall back to torch on "
            "this device?"
        )
    return [
        (piece.what, max(piece.bindings, key=lambda each: each.key == "forward").new, piece.is_swap) for piece in pieces
    ]


def _defined_at(value: Any, folder: Path) -> tuple[str, int] | None:
    function = getattr(value, "__func__", None) if inspect.ismethod(value) else plain_function(value)
    code = getattr(inspect.unwrap(function), "__code__", None) if inspect.isfunction(function) else None
    return (os.path.relpath(code.co_filename, folder), code.co_firstlineno) if code else None


def _why_no_sites(change: Replace, model: Any) -> str:
    if not hasattr(model, "named_modules"):
        return f"Replace needs a torch.nn.Module, but model= returned a {type(model).__name__}. Use Patch."
    if isinstance(change.target, type):
        classes = ", ".join(sorted({type(module).__name__ for _, module in model.named_modules()})[:20])
        return f"Replace({change.target.__name__}) matches no module. The model has: {classes}."
    names = [name for name, _ in model.named_modules() if name]
    hint = did_you_mean(change.target, names) or f" Its names look like: {', '.join(names[:6])}."
    return f"Replace({change.target!r}) matches no module.{hint}"


def _brief(value: Any) -> str:
    named = callable(value) and getattr(value, "__qualname__", None)
    return str(secrets.hidden(named or stable_repr(value) or type(value).__name__))[:_LONGEST_VALUE]
