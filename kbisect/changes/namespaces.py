"""Seeing what a function rebinds, by comparing namespaces before and after it."""

import sys
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import is_
from types import ModuleType
from typing import Any

import torch

from kbisect.changes.bindings import ABSENT, Binding, plain_function
from kbisect.changes.wrappers import dotted_name
from kbisect.instrument.patches import around_imports, patch
from kbisect.model import quirks
from kbisect.model.places import is_local_file
from kbisect.oracle.parts import own_parameters_of

_LARGEST_TABLE = 1000
_SCALARS = (bool, int, float, str, type(None))


@dataclass
class Namespace:
    label: str  # a dotted name; within the model, the site
    owner: Any
    module: torch.nn.Module | None = None  # the part of the model that it belongs to
    is_table: bool = False
    before: dict[Any, Any] = field(init=False)

    def __post_init__(self) -> None:
        self.before = self._contents()

    def _contents(self) -> dict[Any, Any]:
        # It calls no method of a subclass, which may load a whole library to answer.
        if self.is_table and not isinstance(self.owner, dict):  # a registry: its own entries hide those of its class
            holders = (*type(self.owner).__mro__[::-1], self.owner)
            layers = (each for holder in holders for name, each in vars(holder).items() if not name.startswith("__"))
            return {key: value for layer in layers if type(layer) is dict for key, value in layer.items()}
        return dict(dict.items(self.owner) if isinstance(self.owner, dict) else vars(self.owner))

    def name_of(self, key: Any) -> str:
        return f"{self.label}[{key!r}]" if self.is_table else f"{self.label}.{key}"

    def bindings(self) -> Iterator[Binding]:
        now, before = self._contents(), self.before
        if len(now) == len(before) and all(map(is_, now.values(), before.values())) and all(map(is_, now, before)):
            return
        for key in before | now:
            old, new = before.get(key, ABSENT), now.get(key, ABSENT)
            if old is not new and not (type(old) is type(new) and type(old) in _SCALARS and old == new):
                yield Binding(self.owner, key, old, new, is_entry=self.is_table)


Seen = list[tuple[Namespace, Binding]]


def rebound_by(function: Callable[[], None], model: Any) -> Seen:
    """Calls a function, and returns what it rebound in modules, classes, their tables and the model."""
    # Mere additions are not listed.
    parts = list(model.named_modules()) if isinstance(model, torch.nn.Module) else []
    own = list({id(space.owner): space for site, part in parts[::-1] for space in _spaces_of(site, part)}.values())
    kinds = [(site, part, type(part)) for site, part in parts]
    weights = [(site, part, weight, weight.data) for site, part in parts for weight in own_parameters_of(part)]
    watch = _GlobalWatch({kind for _, part in parts for kind in type(part).__mro__})
    with around_imports(watch.importing):
        function()
    watch.collect()
    seen = list(watch.seen.values())
    seen += [(space, each) for space in own[::-1] for each in space.bindings() if _alters_the_model(space, each)]
    seen += [
        (Namespace(site, {}, part), Binding(part, "__class__", kind, type(part)))
        for site, part, kind in kinds
        if type(part) is not kind
    ]
    return seen + [
        (Namespace(site, {}, part), Binding(weight, "data", data, weight.data))
        for site, part, weight, data in weights
        if not weight.is_set_to(data)
    ]


def _spaces_of(site: str, part: torch.nn.Module) -> Iterator[Namespace]:
    yield Namespace(site, vars(part), part)
    for key, value in vars(part).items():
        if isinstance(value, dict):
            yield Namespace(site, value, part, is_table=True)
            # Hugging Face keeps the modules that stand for functions in a table, out of torch's sight.
            for name, held in value.items() if key != "_modules" else ():
                if isinstance(held, torch.nn.Module):
                    yield Namespace(f"{site}.{name}".lstrip("."), vars(held), held)
        elif key == quirks.SETTINGS_ATTRIBUTE and hasattr(value, "__dict__"):
            yield Namespace(f"{site}.{key}".lstrip("."), vars(value), part)


def _alters_the_model(space: Namespace, binding: Binding) -> bool:
    if space.is_table or binding.old is not ABSENT:
        return True
    inherited = getattr(type(space.module), binding.key, ABSENT)
    # kernelize falls back to torch by binding the class's own forward.
    return inherited is not ABSENT and getattr(binding.new, "__func__", binding.new) is not inherited


class _GlobalWatch:
    def __init__(self, classes: set[type]) -> None:
        self.seen: dict[tuple[int, Any], tuple[Namespace, Binding]] = {}
        self._classes = classes
        self._spaces = self._look()
        self._in_library = False

    def collect(self) -> None:
        for space in self._spaces.values():
            for binding in space.bindings():
                if (key := (id(binding.owner), binding.key)) in self.seen:
                    self.seen[key][1].new = binding.new
                elif _is_a_patch(space, binding):
                    self.seen[key] = space, binding

    @contextmanager
    def importing(self, spec: Any) -> Iterator[None]:
        """Excuses what a library rebinds as it is imported. Patch functions import what they patch."""
        if self._in_library:
            yield
            return
        if is_library(spec):
            self.collect()
        try:
            with patch(self, "_in_library", is_library(spec)):
                yield
        finally:
            self._spaces = self._look() | ({} if is_library(spec) else self._spaces)

    def _look(self) -> dict[int, Namespace]:
        spaces: dict[int, Namespace] = {}
        for name, module in list(sys.modules.items()):
            package = name.partition(".")[0]
            if package != "kbisect" and package not in sys.stdlib_module_names and issubclass(type(module), ModuleType):
                take_spaces(spaces, name, vars(module))
        for kind in self._classes:
            take_spaces(spaces, dotted_name(kind), kind)
        return spaces


def is_library(spec: Any) -> bool:
    return not (spec.has_location and is_local_file(spec.origin))


def take_spaces(
    spaces: dict[int, Namespace], label: str, owner: Any, earlier: dict[int, Namespace] | None = None
) -> None:
    """Adds a module's namespace or a class, and the classes and the tables that it holds, by the owner's id.

    One that is among the `earlier` ones is added as it was then.
    """
    if id(owner) in spaces:
        return
    earlier = earlier or {}
    space = spaces[id(owner)] = earlier.get(id(owner)) or Namespace(label, owner)
    # By type(), since isinstance() wakes lazy proxies.
    for key, value in space.before.items():
        if id(value) in spaces or str(key).startswith("__"):
            continue
        if issubclass(kind := type(value), type):
            take_spaces(spaces, f"{vars(value).get('__module__')}.{value.__qualname__}", value, earlier)
        elif dict.__len__(value) < _LARGEST_TABLE if issubclass(kind, dict) else _is_registry(kind):
            spaces[id(value)] = earlier.get(id(value)) or Namespace(f"{label}.{key}", value, is_table=True)


def _is_registry(kind: type) -> bool:
    return (
        MutableMapping in kind.__mro__ and kind.__dictoffset__ != 0 and kind.__module__ not in sys.stdlib_module_names
    )


def _is_a_patch(space: Namespace, binding: Binding) -> bool:
    """Returns whether a rebinding is a patch, as opposed to a cache that was filled or a counter that moved."""
    old = plain_function(binding.hidden)
    if old is ABSENT:
        return False
    if callable(old) or isinstance(old, property):
        return True
    is_setting = type(old) in _SCALARS and type(binding.new) in _SCALARS
    is_public = not str(binding.key).startswith("_") or type(old) is bool
    return is_public and not space.is_table and (is_setting or callable(binding.new))
