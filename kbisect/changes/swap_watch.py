"""Finding what a running script has put in the place of other code.

Each library's namespaces are copied as its import ends, and each module is noted as it is built.
What differs from that when a model is called is a swap, unless it is a library's own doing or a mere wrapper.
"""

import functools
import gc
import inspect
import math
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from types import CodeType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import numpy.random
import torch
from torch import nn

from kbisect.changes.bindings import ABSENT, Binding, plain_function, standing_for
from kbisect.changes.module_registry import ModuleRegistry
from kbisect.changes.module_swaps import ModuleSwaps
from kbisect.changes.namespaces import Namespace, is_library, take_spaces
from kbisect.changes.patchers import is_module_class
from kbisect.changes.swaps import Function, Swap, Switchboard, mark_ran
from kbisect.changes.wrappers import (
    OWN_PACKAGES,
    bare,
    dotted_name,
    holders_of,
    home_of,
    inside,
    is_other_code,
    is_users,
    name_of,
)
from kbisect.instrument.patches import Scope, after_import, around_imports, patch, wrap
from kbisect.model.places import is_local_file
from kbisect.model.quirks import is_triton_kernel

_FULL_SCANS = 12


class ClassSwap(NamedTuple):
    """A class that is no module, in the place of a library's."""

    kernel: str
    what: str
    home: str  # the library's module that shows it
    methods: list[CodeType]  # those that the old class lacks


class SwapWatch:
    """Finds the swaps that a running script makes, and hands each to a switchboard."""

    def __init__(self, only: list[str] | None = None) -> None:
        """Starts to watch. `only` are the libraries' modules to watch, where an earlier run has shown which matter."""
        self._only = only
        self.undoes_draws = True  # those that a library makes as it is imported
        # Is held round the watch's own work, so that the script does not take the watch's errors for its own.
        self.own_work: Scope = nullcontext
        self._spaces: dict[int, Namespace] = {}
        self._homes: dict[int, str] = {}  # for each namespace, the module that it was found in
        self._put_here: dict[int, Any] = {}
        self._rebound_names: list[Swap] = []  # held for good, as no module holds them
        self._scans = 0
        self._new_classes: list[Swap] = []
        self.other_classes: dict[type, ClassSwap] = {}
        self.libraries: list[str] = []  # those that the user's code imported, in that order
        self.on_import: Callable[[str], None] = lambda _: None  # is told of each once its import has ended
        self.is_library_aliased = False  # one of them took in a swap as it was imported
        for name in list(sys.modules):
            after_import(name, functools.partial(self._take, name))  # one of them is in the midst of importing torch
        self._is_in_library = False
        around_imports(self._importing)
        self._watch_classes()
        self.registry = ModuleRegistry(
            self._note_classes, lambda kind: kind in self._modules.classes, lambda: self.own_work()
        )
        self._modules = ModuleSwaps(self.registry, self._pristine_forward, self._put_here)

    def connect(self, board: Switchboard) -> None:
        """Has this board switch the swaps. A kernel over one of torch's own ops is off if it is never registered."""

        def impl(register: Function, library: Any, op_name: Any, fn: Function, *args: Any, **kwargs: Any) -> Any:
            with self.own_work():
                if library.ns == "aten" and home_of(fn)[0] != "torch":
                    name = (op_name if isinstance(op_name, str) else op_name.name()).removeprefix("aten::")
                    swap = Swap(name_of(fn), f"torch.ops.aten.{name}", None, fn, lambda _: None, name)
                    swap.is_single_call = False
                    self._rebound_names.append(swap)
                    fn = board.add(swap)
            return register(library, op_name, fn, *args, **kwargs) if fn is not None else None

        self._board = board
        wrap(torch.library.Library, "impl", impl)

    def narrow(self, only: list[str]) -> None:
        """Watches only these modules from now on, as they were when they were imported."""
        earlier, self._only, self._spaces, self._homes = self._spaces, only, {}, {}
        for name, module in list(sys.modules.items()):
            self._take(name, module, earlier)

    def update(self) -> None:
        """Switches the swaps that are new since the last update."""
        for swap in self._scan():
            if swap.is_site and swap.id in self._board.seen:  # two models can have a site of one name
                swap.what += f"#{sum(each.startswith(swap.id) for each in self._board.seen) + 1}"
            swap.put(self._board.add(swap))

    def _scan(self) -> Iterator[Swap]:
        # All of torch takes a twentieth of a second, so after the first few scans that is done ever more seldom.
        self._scans += 1
        is_due = self._only is not None or self._scans <= _FULL_SCANS or self._scans % math.isqrt(self._scans) == 0
        for space, binding in self._bindings() if is_due else ():
            self._note_class(space, binding)
            for swap in self._rebound(space, binding):
                self._rebound_names.append(swap)
                yield swap
        yield from self._modules.scan()
        for swap in self._new_classes:
            yield swap
            _mark_when_built(swap)
        self._rebound_names += self._new_classes
        self._new_classes = []

    def _bindings(self) -> Iterator[tuple[Namespace, Binding]]:
        for space in list(self._spaces.values()):
            if self._only is None or self._homes[id(space.owner)] in self._only or not self._homes[id(space.owner)]:
                yield from ((space, binding) for binding in space.bindings())

    def _note_classes(self) -> None:
        """Notes the swapped classes now, since one may be swapped for the build alone and then be put back."""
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
            if isinstance(binding.new, functools.partial):
                self._modules.presets.setdefault(new, {}).update(binding.new.keywords)
        elif home and not issubclass(new, torch.autograd.Function):
            own = (base for base in new.__mro__ if base not in old.__mro__ and home_of(base)[0] != "torch")
            methods = (inspect.unwrap(plain_function(each)) for base in own for each in vars(base).values())
            codes = [each.__code__ for each in methods if inspect.isfunction(each)]
            what = space.name_of(binding.key)
            if new not in self.other_classes and space.label == home and not space.is_table:
                swap = Swap(new.__name__, what, old, new, lambda _: None, str(binding.key))
                swap.is_single_call = swap.is_function = False
                self._new_classes.append(swap)
            for swap in (each for each in self._new_classes if each.replacement is new and home not in each.watched):
                swap.watched.append(home)
            self.other_classes.setdefault(new, ClassSwap(new.__name__, what, home, codes))

    def _take(self, name: str, module: Any, earlier: dict[int, Namespace] | None = None) -> None:
        package = name.partition(".")[0]
        if not issubclass(type(module), ModuleType) or package in sys.stdlib_module_names or package in OWN_PACKAGES:
            return
        own = vars(module)
        is_local = is_local_file(own.get("__file__") or "<none>")
        modules = (each.__name__ for each in own.values() if type(each) is ModuleType)
        if is_local or name in (self._only or ()):
            self._add(name, own, "" if is_local else name, earlier)
        elif self._only is None and any(each.partition(".")[0] == "torch" for each in (package, *modules)):
            self._add(name, own, name)

    def _add(self, label: str, owner: Any, home: str, earlier: dict[int, Namespace] | None = None) -> None:
        known = len(self._spaces)
        take_spaces(self._spaces, label, owner, earlier)
        keys = reversed(self._spaces)
        self._homes |= {next(keys): home for _ in range(len(self._spaces) - known)}

    @contextmanager
    def _importing(self, spec: Any) -> Iterator[None]:
        with ExitStack() as stack:
            if is_outermost := is_library(spec) and not self._is_in_library:
                stack.enter_context(patch(self, "_is_in_library", True))
            if is_outermost and self.undoes_draws:
                # What a library draws as it is imported would otherwise depend on whether a template has imported it.
                stack.callback(random.setstate, random.getstate())
                stack.callback(np.random.set_state, np.random.get_state())
                stack.callback(torch.set_rng_state, torch.get_rng_state())
            yield
        if is_outermost:
            self.libraries.append(spec.name)
            self.on_import(spec.name)
        with self.own_work():
            self._take(spec.name, sys.modules.get(spec.name))

    def _watch_classes(self) -> None:
        def subclassed(kind: type, /, **keywords: Any) -> None:
            super(nn.Module, kind).__init_subclass__(**keywords)  # type: ignore[misc]
            with self.own_work():
                if is_users(kind):  # the file that defines it may go on to patch it
                    self._add(dotted_name(kind), kind, "")

        patch(nn.Module, "__init_subclass__", classmethod(subclassed))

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
        replacement, marked = plain_function(new), any(plain_function(each) is not each for each in (new, old))
        if isinstance(space.owner, type) and not (marked or space.is_table or inspect.isfunction(new)):
            replacement = _as_a_method(new)
        aliases = list(self._aliases(new, binding))

        def put(function: Function) -> None:
            value = binding.value_for(function)
            if value is not old and is_triton_kernel(new):  # it is launched or inlined, so nothing can stand round it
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
        """Yields a swap for a new entry in a library's registry, as when transformers takes an attention kernel."""
        is_registry = space.is_table and not isinstance(space.owner, dict) and self._homes[id(space.owner)]
        is_foreign = is_users(binding.new) or home_of(binding.new)[0] != space.label.partition(".")[0]
        if is_registry and callable(binding.new) and is_foreign:

            def put(function: Function) -> None:
                self._put_here[id(function)] = function
                binding.put(function)

            why = "it has a new key, and so no original. Assign it to the key of the function that it replaces"
            what, home = space.name_of(binding.key), self._homes[id(space.owner)]
            yield Swap(name_of(binding.new), what, None, binding.new, put, str(binding.key), [home], why)

    def _aliases(self, new: Any, binding: Binding) -> Iterator[Binding]:
        """Yields the places that took the name after it was rebound: by `from module import name`, or into a module."""
        home = getattr(bare(new), "__globals__", None)
        for space in self._spaces.values():
            if isinstance(space.owner, dict) and space.owner is not binding.owner:
                found = dict.get(space.owner, binding.key) is new and space.owner is not home
                if found and (self._homes[id(space.owner)] or binding.key != name_of(new)):
                    yield Binding(space.owner, binding.key, binding.old, new)
        for module, _ in self.registry.living():
            own = vars(module)
            yield from (Binding(own, key, binding.old, new) for key, each in own.items() if each is new)

    def _pristine_forward(self, kind: type) -> tuple[Function, str]:
        for base in kind.__mro__:
            space = self._spaces.get(id(base))
            if forward := (space.before if space else vars(base)).get("forward"):
                return forward, self._homes.get(id(base), "")
        raise AssertionError


def keep_out(kind: str, home: ModuleType) -> None:
    """Has a library's module drop each assignment of the class with this dotted name."""

    class Unchanging(type(home)):  # type: ignore[misc]
        def __setattr__(self, name: str, value: Any) -> None:
            if not (isinstance(value, type) and dotted_name(value) == kind):
                super().__setattr__(name, value)

    home.__class__ = Unchanging


def _mark_when_built(swap: Swap) -> None:
    """Marks a class as having run once it has an instance."""

    def build(usual: Function, /, *args: Any, **kwargs: Any) -> Any:
        mark_ran(swap.id)
        return usual(*args, **kwargs)

    if any(swap.replacement in type(each).__mro__ for each in gc.get_objects()):
        mark_ran(swap.id)
    else:
        with suppress(TypeError):  # a compiled class cannot be patched
            wrap(swap.replacement, "__init__", build)


def _as_a_method(value: Any) -> Function:
    """Returns a method that calls a class's attribute, which is no function and decides itself if it takes `self`."""

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_descriptor = hasattr(value, "__get__") and not isinstance(value, MethodType)
        return (value.__get__(self, type(self)) if is_descriptor else value)(*args, **kwargs)

    return standing_for(method, value)
