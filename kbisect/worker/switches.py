"""Turning a hunt's declared changes into single switches, and turning those on."""

import dataclasses
import functools
import inspect
import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from types import MethodType
from typing import Any

from kbisect.errors import UsageError, did_you_mean
from kbisect.hunt.changes import Change, ChangeInfo, Env, Flag, Patch, Replace, Toggle, stable_repr
from kbisect.sources.configs import Slot, resolve

MAX_CHANGES = 100_000
_LONGEST_VALUE = 200

_ran: set[str] = set()


def _mark_ran(change_id: str) -> bool:
    _ran.add(change_id)
    return True


# Dynamo calls such a function while it traces and keeps it out of the graph, so the graph is the user's own.
_mark_ran._dynamo_marked_constant = True  # type: ignore[attr-defined]


def sites_of(change: Replace, model: Any) -> dict[str, Any]:
    modules = dict(model.named_modules()) if hasattr(model, "named_modules") else {}
    target = change.target
    if isinstance(target, type):
        return {name: module for name, module in modules.items() if isinstance(module, target)}
    return {name: module for name, module in modules.items() if name == target or (name and fnmatchcase(name, target))}


def site_id(change: Replace, site: str) -> str:
    return f"{change.kernel}@{site or 'model'}"


def describe(changes: Sequence[Change], model: Any, folder: Path) -> list[ChangeInfo]:
    infos = [
        dataclasses.replace(info, defined_at=_defined_at(change, folder))
        for change in changes
        for info in _describe(change, model)
    ]
    for change_id, count in Counter(info.id for info in infos).items():
        if count > 1:
            raise UsageError(f"Two changes have the id {change_id!r}. Give one of them another name=.")
    if len(infos) > MAX_CHANGES:
        raise UsageError(f"The hunt has {len(infos):,} changes, and the limit is {MAX_CHANGES:,}. Narrow its targets.")
    return infos


def _describe(change: Change, model: Any) -> list[ChangeInfo]:
    match change:
        case Replace():
            sites = sites_of(change, model) or _no_sites(change, model)
            return [
                ChangeInfo(site_id(change, site), "replace", kernel=change.kernel, target=site, value=_brief(change.fn))
                for site in sites
            ]
        case Flag(is_entry=True):
            ((key, value),) = change.value.items()
            return [
                ChangeInfo(
                    change.id, "flag", target=f"{change.dotted_name}[{key!r}]", value=_brief(value), default="unset"
                )
            ]
        case Patch() | Flag():
            kind, default = type(change).__name__.lower(), _brief(resolve(change.dotted_name).get())
            return [ChangeInfo(change.id, kind, target=change.dotted_name, value=_brief(change.value), default=default)]
        case Env():
            return [ChangeInfo(change.id, "env", target=change.variable, value=str(change.value))]
        case Toggle():
            return [ChangeInfo(change.id, "toggle", value=_brief(change.apply))]


def _defined_at(change: Change, folder: Path) -> tuple[str, int] | None:
    function = getattr(change, "fn", None) or getattr(change, "apply", None) or getattr(change, "value", None)
    code = getattr(inspect.unwrap(function), "__code__", None) if inspect.isfunction(function) else None
    return (os.path.relpath(code.co_filename, folder), code.co_firstlineno) if code else None


def _no_sites(change: Replace, model: Any) -> dict[str, Any]:
    if not hasattr(model, "named_modules"):
        raise UsageError(f"Replace needs a torch.nn.Module, but model= returned a {type(model).__name__}. Use Patch.")
    if isinstance(change.target, type):
        classes = ", ".join(sorted({type(module).__name__ for module in model.modules()})[:20])
        raise UsageError(f"Replace({change.target.__name__}) matches no module. The model has: {classes}.")
    names = [name for name, _ in model.named_modules() if name]
    hint = did_you_mean(change.target, names) or f" Its names look like: {', '.join(names[:6])}."
    raise UsageError(f"Replace({change.target!r}) matches no module.{hint}")


def _brief(value: Any) -> str:
    named = callable(value) and getattr(value, "__qualname__", None)
    return str(named or stable_repr(value) or type(value).__name__)[:_LONGEST_VALUE]


class Switchboard:
    """The changes that are on in one trial. Where two claim one place, the later wins and the earlier is idle."""

    def __init__(self, changes: Sequence[Change], on: Sequence[str]) -> None:
        self._changes, self._on = changes, set(on)
        self._must_run: set[str] = set()
        self._claims: dict[Any, str] = {}
        self._overridden: set[str] = set()
        self._patches: list[tuple[Slot, Any, Any]] = []
        self._entries: dict[Any, dict[Any, Any]] = {}
        self.acted_before_build = False

    @property
    def idle(self) -> list[str]:
        return sorted(self._overridden | (self._must_run - _ran))

    def apply_before_build(self) -> None:
        for change in self._changes:
            if isinstance(change, Replace) or change.id not in self._on:
                continue
            self.acted_before_build = True
            if isinstance(change, Toggle):
                change.apply()
            elif isinstance(change, Env):
                self._claim(change.variable, change.id)
            elif isinstance(change, Flag):
                self._set(change)
            else:
                self._patch(change)

    def apply_to(self, model: Any) -> None:
        for change in self._changes:
            if isinstance(change, Replace):
                for site, module in sites_of(change, model).items():
                    if (change_id := site_id(change, site)) in self._on:
                        module.forward = MethodType(self._watched(change.fn, change_id), module)
        # A site that this build lacks never ran either.
        self._must_run |= self._on - {change.id for change in self._changes if not isinstance(change, Replace)}

    @contextmanager
    def patches(self) -> Iterator[None]:
        """Only around the user's code: the oracle must not judge with the very functions that are on trial."""
        with ExitStack() as undo:
            for slot, value, original in self._patches:
                undo.callback(slot.set, original)
                slot.set(value)
            yield

    def _set(self, flag: Flag) -> None:
        slot = resolve(flag.dotted_name)
        if flag.is_entry:
            self._claim((slot.identity, *flag.value), flag.id)
            slot.set(self._entries.setdefault(slot.identity, {}))
            self._entries[slot.identity].update(flag.value)
        else:
            self._claim(slot.identity, flag.id)
            slot.set(flag.value)

    def _patch(self, change: Patch) -> None:
        slot = resolve(change.dotted_name)
        self._claim(slot.identity, change.id)
        original, value = inspect.getattr_static(slot.owner, slot.attribute, None), change.value
        in_class = isinstance(slot.owner, type)
        if inspect.isfunction(value) or (
            not in_class and (inspect.isroutine(value) or isinstance(value, functools.partial))
        ):
            value = functools.wraps(value)(self._watched(value, change.id))
            if isinstance(original, staticmethod | classmethod) and in_class:
                value = type(original)(value)
        self._patches.append((slot, value, original if in_class else slot.get()))

    def _watched(self, function: Callable[..., Any], change_id: str) -> Callable[..., Any]:
        self._must_run.add(change_id)

        def watched(*args: Any, **kwargs: Any) -> Any:
            _mark_ran(change_id)
            return function(*args, **kwargs)

        return watched

    def _claim(self, place: Any, change_id: str) -> None:
        if place in self._claims:
            self._overridden.add(self._claims[place])
        self._claims[place] = change_id
