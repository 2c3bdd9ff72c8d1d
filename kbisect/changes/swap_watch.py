"""Finding what a running script has put in the place of other code.

Each library's namespaces are copied as its import ends, and each module is noted as it is built.
What differs from that when a model is called is a swap, unless it is a library's own doing or a mere wrapper.
"""

import functools
import importlib._bootstrap
import inspect
import math
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from types import MethodType, ModuleType
from typing import Any

import numpy as np
import numpy.random
import torch
from torch import nn

from kbisect.changes.applying import Function
from kbisect.changes.bindings import ABSENT, Binding, plain_function, standing_for
from kbisect.changes.births import Births
from kbisect.changes.module_swaps import ModuleSwaps
from kbisect.changes.patchers import is_module_class
from kbisect.changes.rebinding import Namespace, take_spaces
from kbisect.changes.swaps import ClassSwap, Swap
from kbisect.changes.watching import mark_ran
from kbisect.changes.wrappers import (
    OWN_PACKAGES,
    bare,
    holders_of,
    home_of,
    inside,
    is_other_code,
    is_triton_kernel,
    is_users,
    name_of,
)
from kbisect.model.places import is_local_file

_FULL_SCANS = 12


class SwapWatch:
    def __init__(self, only: list[str] | None = None) -> None:
        """`only` are the libraries' modules to watch, where an earlier run has shown which matter."""
        self._only = only
        # Is held round the watch's own work in the midst of the script's, which must not take its errors for its own.
        self.own_work: Callable[[], AbstractContextManager[Any]] = nullcontext
        self._spaces: dict[int, Namespace] = {}
        self._homes: dict[int, str] = {}  # for each namespace, the module that it was found in
        self._put_here: dict[int, Any] = {}
        self._rebound_names: list[Swap] = []  # held for good, as no module holds them
        self._scans = 0
        self.other_classes: dict[type, ClassSwap] = {}
        self.libraries: list[str] = []  # those that the user's code imported, in that order
        self.is_library_aliased = False  # one of them took in a swap as it was imported
        for name, module in list(sys.modules.items()):
            spec = getattr(module, "__dict__", {}).get("__spec__")
            if getattr(spec, "_initializing", False):  # it is what imports torch
                _after_its_import(spec, functools.partial(self._take, name, module))
            else:
                self._take(name, module)
        self._watch_imports()
        self._watch_classes()
        self.births = Births(self._note_classes, lambda kind: kind in self._modules.classes)
        self._modules = ModuleSwaps(self.births, self._pristine_forward, self._put_here)

    def scan(self) -> Iterator[Swap]:
        """Those that are new since the last scan."""
        # All of torch takes a twentieth of a second, so after the first few scans that is done ever more seldom.
        self._scans += 1
        is_due = self._only is not None or self._scans <= _FULL_SCANS or self._scans % math.isqrt(self._scans) == 0
        for space, binding in self._bindings() if is_due else ():
            self._note_class(space, binding)
            for swap in self._rebound(space, binding):
                self._rebound_names.append(swap)
                yield swap
        yield from self._modules.scan()

    def _bindings(self) -> Iterator[tuple[Namespace, Binding]]:
        for space in list(self._spaces.values()):
            if self._only is None or self._homes[id(space.owner)] in self._only or not self._homes[id(space.owner)]:
                yield from ((space, binding) for binding in space.bindings())

    def _note_classes(self) -> None:
        """A class may be swapped for the build alone, and be put back before the model is called."""
        with self.own_work():
            for space, binding in self._bindings():
                self._note_class(space, binding)

    def _note_class(self, space: Namespace, binding: Binding) -> None:
        old, new, home = binding.hidden, bare(binding.new), self._homes[id(space.owner)]
        if not (issubclass(type(old), type) and issubclass(type(new), type)) or new is old:
            return
        if not is_users(new) and home_of(new)[0] in (space.label.partition(".")[0], *OWN_PACKAGES):
            return
        if is_module_class(old) and is_module_class(new):
            self._modules.classes.setdefault(new, (old, home, str(binding.key)))
        elif home and not issubclass(new, torch.autograd.Function):
            own = (base for base in new.__mro__ if base not in old.__mro__ and home_of(base)[0] != "torch")
            methods = (inspect.unwrap(plain_function(each)) for base in own for each in vars(base).values())
            codes = [each.__code__ for each in methods if inspect.isfunction(each)]
            self.other_classes.setdefault(new, ClassSwap(new.__name__, space.name_of(binding.key), home, codes))

    def _take(self, name: str, module: Any) -> None:
        package = name.partition(".")[0]
        if not issubclass(type(module), ModuleType) or package in sys.stdlib_module_names or package in OWN_PACKAGES:
            return
        own = vars(module)
        is_local = is_local_file(own.get("__file__") or "<none>")
        modules = (each.__name__ for each in own.values() if type(each) is ModuleType)
        if is_local or name in (self._only or ()):
            self._add(name, own, "" if is_local else name)
        elif self._only is None and any(each.partition(".")[0] == "torch" for each in (package, *modules)):
            self._add(name, own, name)

    def _add(self, label: str, owner: Any, home: str) -> None:
        known = len(self._spaces)
        take_spaces(self._spaces, label, owner)
        keys = reversed(self._spaces)
        self._homes |= {next(keys): home for _ in range(len(self._spaces) - known)}

    def _watch_imports(self) -> None:
        machinery: Any = importlib._bootstrap
        load, depth = machinery._load_unlocked, 0

        def watched_load(spec: Any) -> Any:
            nonlocal depth
            is_library = not (spec.has_location and is_local_file(spec.origin))
            # What a library draws as it is imported would otherwise depend on whether a template has imported it.
            states = (
                (random.getstate(), np.random.get_state(), torch.get_rng_state()) if is_library and not depth else None
            )
            depth += is_library
            try:
                module = load(spec)
            finally:
                depth -= is_library
                if states:
                    random.setstate(states[0])
                    np.random.set_state(states[1])
                    torch.set_rng_state(states[2])
            self.libraries += [spec.name] * bool(states)
            with self.own_work():
                self._take(spec.name, module)
            return module

        machinery._load_unlocked = watched_load

    def _watch_classes(self) -> None:
        def subclassed(kind: type, /, **keywords: Any) -> None:
            super(nn.Module, kind).__init_subclass__(**keywords)  # type: ignore[misc]
            if is_users(kind):  # the file that defines it may go on to patch it
                with self.own_work():
                    self._add(f"{kind.__module__}.{kind.__qualname__}", kind, "")

        nn.Module.__init_subclass__ = classmethod(subclassed)  # type: ignore[method-assign,assignment]

    def _rebound(self, space: Namespace, binding: Binding) -> Iterator[Swap]:
        old, new = binding.hidden, binding.new
        if new is ABSENT or id(new) in self._put_here or isinstance(new, property | type):
            return
        if old is ABSENT:
            yield from self._added(space, binding)
            return
        is_forward = is_module_class(space.owner) and binding.key == "forward"
        if is_forward or (str(binding.key).startswith("__") and space.owner is not torch.Tensor):
            return
        was_function = inspect.isroutine(plain_function(old)) or is_triton_kernel(old)
        if not (was_function or binding.is_function or isinstance(new, nn.Module) or space.is_table):
            return
        if not is_other_code(new, old, space.label.partition(".")[0]):
            return
        # The library may since have wrapped it for its own ends, as torch does an optimizer's step. That must stay.
        is_wrapped = home_of(new)[0] == space.label.partition(".")[0] and inside(new) is not new
        if holders := list(holders_of(new, inside(new))) if is_wrapped else []:
            self._put_here[id(new)], new = new, inside(new)
        replacement, marked = plain_function(new), next(filter(_is_marked, (new, old)), None)
        if isinstance(space.owner, type) and not (marked or space.is_table or inspect.isfunction(new)):
            replacement = _as_a_method(new)
        aliases = list(self._aliases(new, binding))

        def put(function: Function) -> None:
            value = type(marked)(function) if marked else function
            if function is plain_function(old):
                value = old
            elif is_triton_kernel(new):  # it is launched, or compiled into another, so nothing can stand round it
                value = new
                mark_ran(swap.id)
            self._put_here[id(value)] = value
            for each in (*(holders or [binding]), *aliases):
                each.put(value)

        homes = [self._homes.get(id(each.owner), "") for each in (binding, *aliases)]
        self.is_library_aliased |= any(homes[1:])
        what = space.name_of(binding.key)
        swap = Swap(name_of(new), what, plain_function(old), replacement, put, str(binding.key), homes)
        swap.is_single_call = not isinstance(space.owner, type) or is_module_class(space.owner)
        swap.is_single_call &= not is_triton_kernel(new)
        yield swap

    def _added(self, space: Namespace, binding: Binding) -> Iterator[Swap]:
        """A new entry in a library's registry, as transformers takes an attention kernel."""
        is_registry = space.is_table and not isinstance(space.owner, dict) and self._homes[id(space.owner)]
        is_foreign = is_users(binding.new) or home_of(binding.new)[0] != space.label.partition(".")[0]
        if is_registry and callable(binding.new) and is_foreign:

            def put(function: Function) -> None:
                self._put_here[id(function)] = function
                binding.put(function)

            why = "it took the place of no entry. Assign it to the entry that it stands for"
            what, home = space.name_of(binding.key), self._homes[id(space.owner)]
            yield Swap(name_of(binding.new), what, None, binding.new, put, str(binding.key), [home], why)

    def _aliases(self, new: Any, binding: Binding) -> Iterator[Binding]:
        """Where the name was read after it had been rebound: by `from module import name`, or into a module."""
        home = getattr(bare(new), "__globals__", None)
        for space in self._spaces.values():
            if isinstance(space.owner, dict) and space.owner is not binding.owner:
                found = dict.get(space.owner, binding.key) is new and space.owner is not home
                if found and (self._homes[id(space.owner)] or binding.key != name_of(new)):
                    yield Binding(space.owner, binding.key, binding.old, new)
        for module, _ in self.births.living():
            yield from (
                Binding(vars(module), key, binding.old, new) for key, each in vars(module).items() if each is new
            )

    def _pristine_forward(self, kind: type) -> tuple[Function, str]:
        for base in kind.__mro__:
            space = self._spaces.get(id(base))
            if forward := (space.before if space else vars(base)).get("forward"):
                return forward, self._homes.get(id(base), "")
        raise AssertionError


def _after_its_import(spec: Any, act: Callable[[], None]) -> None:
    kind = type(spec)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
        if name == "_initializing":
            object.__setattr__(self, "__class__", kind)
            act()

    spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": __setattr__})


def _is_marked(value: Any) -> bool:
    return isinstance(value, staticmethod | classmethod)


def _as_a_method(value: Any) -> Function:
    """What a class holds need be no function, and then it decides itself whether it is handed `self`."""

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_descriptor = hasattr(value, "__get__") and not isinstance(value, MethodType)
        return (value.__get__(self, type(self)) if is_descriptor else value)(*args, **kwargs)

    return standing_for(method, value)
