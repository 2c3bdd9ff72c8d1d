"""Finding what a running script has put in the place of other code.

Each library's namespaces are copied as its import ends, and each module's class and children are noted as it is built.
What differs from that when a model is called is a swap, unless it is a library's own doing or a mere wrapper.
"""

import functools
import importlib._bootstrap
import math
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import MethodType, ModuleType
from typing import Any

import numpy as np
import numpy.random
import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from kbisect.changes import twins
from kbisect.changes.applying import Function
from kbisect.changes.bindings import ABSENT, Binding, plain_function, unbound_forward
from kbisect.changes.patchers import is_module_class
from kbisect.changes.rebinding import Namespace, take_spaces
from kbisect.changes.wrappers import bare, holders_of, home_of, inside, is_other_code, is_users, name_of
from kbisect.model.places import is_local_file

_FULL_SCANS = 12


@dataclass(eq=False)
class Swap:
    kernel: str
    what: str
    original: Function | None  # a module's takes the module first
    replacement: Any
    put: Callable[[Function], None]
    key: str  # the name that was assigned to
    watched: list[str] = field(default_factory=list)  # the libraries' modules that show it
    why_stuck: str = ""
    is_site: bool = False  # a module's forward
    is_single_call: bool = True  # the original can be run beside it, on a copy of its arguments

    @property
    def id(self) -> str:
        return f"{self.kernel}@{self.what}"


@dataclass
class _Birth:
    module: weakref.ref[nn.Module]
    kind: type
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    children: dict[str, nn.Module] = field(default_factory=dict)  # the first under each name
    examined: tuple[Any, Any] | None = None  # its forwards, as they were last left


class SwapWatch:
    def __init__(self, only: list[str] | None = None) -> None:
        """`only` are the libraries' modules to watch, where an earlier run has shown which matter."""
        self._only = only
        self._spaces: dict[int, Namespace] = {}
        self._homes: dict[int, str] = {}  # for each namespace, the module that it was found in
        # By id. torch's weak dictionaries call a key's `__getattr__`, which fails in a wrapper that is half built.
        self._births: dict[int, _Birth] = {}
        self._class_swaps: dict[type, tuple[type, Namespace, Any]] = {}
        self._replaced: dict[int, nn.Module] = {}  # by the id of what took its place
        self._put_here: dict[int, Any] = {}
        self._is_building_twin, self._scans = False, 0
        self.libraries: list[str] = []  # those that the user's code imported, in that order
        self.is_library_aliased = False  # one of them took in a swap as it was imported
        for name, module in list(sys.modules.items()):
            spec = getattr(module, "__dict__", {}).get("__spec__")
            if getattr(spec, "_initializing", False):  # it is what imports torch
                _after_its_import(spec, functools.partial(self._take, name, module))
            else:
                self._take(name, module)
        self._watch_imports()
        self._watch_modules()

    def scan(self) -> Iterator[Swap]:
        """Those that are new since the last scan."""
        # All of torch takes a twentieth of a second, so after the first few scans that is done ever more seldom.
        self._scans += 1
        is_due = self._only is not None or self._scans <= _FULL_SCANS or self._scans % math.isqrt(self._scans) == 0
        for space in list(self._spaces.values()) if is_due else ():
            if self._only is None or self._homes[id(space.owner)] in self._only or not self._homes[id(space.owner)]:
                for binding in space.bindings():
                    yield from self._rebound(space, binding)
        self._note_replacements()
        for top in self.models:
            for site, module in _sites_in(top):
                if swap := self._swapped_forward(site, module):
                    yield swap

    @property
    def models(self) -> list[nn.Module]:
        """Those that are part of no other, but for torch's wrappers round them."""
        built = [each for each, _ in self._living() if "_modules" in vars(each) and not is_wrapper(each)]
        parts = {id(part) for each in built for _, part in _children(each)}
        parts |= {id(part) for each in built for part in self._births[id(each)].children.values()}
        return [each for each in built if id(each) not in parts]

    def _note_birth(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Birth:
        key = id(module)
        self._births[key] = _Birth(weakref.ref(module, lambda _: self._births.pop(key)), type(module), args, kwargs)
        return self._births[key]

    def _living(self) -> list[tuple[nn.Module, _Birth]]:
        return [(module, birth) for birth in self._births.copy().values() if (module := birth.module()) is not None]

    def _take(self, name: str, module: Any) -> None:
        package = name.partition(".")[0]
        if not issubclass(type(module), ModuleType) or package in sys.stdlib_module_names or "kbisect" in package:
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
            self._take(spec.name, module)
            return module

        machinery._load_unlocked = watched_load

    def _watch_modules(self) -> None:
        def new(kind: type, /, *args: Any, **kwargs: Any) -> Any:
            module: Any = object.__new__(kind)
            if not torch.compiler.is_compiling() and not self._is_building_twin:
                self._note_birth(module, args, kwargs)
            return module

        def subclassed(kind: type, /, **keywords: Any) -> None:
            super(nn.Module, kind).__init_subclass__(**keywords)  # type: ignore[misc]
            if is_users(kind):  # the file that defines it may go on to patch it
                self._add(f"{kind.__module__}.{kind.__qualname__}", kind, "")

        def registered(parent: nn.Module, name: str, child: nn.Module | None) -> None:
            if not torch.compiler.is_compiling() and child is not None and id(parent) in self._births:
                self._births[id(parent)].children.setdefault(name, child)

        nn.Module.__new__ = staticmethod(new)  # type: ignore[method-assign,assignment]
        nn.Module.__init_subclass__ = classmethod(subclassed)  # type: ignore[method-assign,assignment]
        register_module_module_registration_hook(registered)

    def _rebound(self, space: Namespace, binding: Binding) -> Iterator[Swap]:
        old, new = binding.hidden, binding.new
        if old is ABSENT or new is ABSENT or id(new) in self._put_here or isinstance(new, property):
            return
        if is_module_class(old) and is_module_class(new):
            if new is not old and (is_users(new) or home_of(new)[0] != space.label.partition(".")[0]):
                self._class_swaps.setdefault(new, (old, space, binding.key))
            return
        is_forward = is_module_class(space.owner) and binding.key == "forward"
        if (
            is_forward
            or isinstance(new, type)
            or str(binding.key).startswith("__")
            or not (binding.is_function or isinstance(new, nn.Module) or space.is_table)
        ):
            return
        if not is_other_code(new, old, space.label.partition(".")[0]):
            return
        aliases = list(self._aliases(new, binding))

        def put(function: Function) -> None:
            marked = next((each for each in (new, old) if isinstance(each, staticmethod | classmethod)), None)
            value = type(marked)(function) if marked else function
            if function is plain_function(old):
                value = old
            self._put_here[id(value)] = value
            for each in (binding, *aliases):
                each.put(value)

        homes = [self._homes.get(id(each.owner), "") for each in (binding, *aliases)]
        self.is_library_aliased |= any(homes[1:])
        what = space.name_of(binding.key)
        swap = Swap(name_of(new), what, plain_function(old), plain_function(new), put, str(binding.key), homes)
        swap.is_single_call = not isinstance(space.owner, type) or is_module_class(space.owner)
        yield swap

    def _aliases(self, new: Any, binding: Binding) -> Iterator[Binding]:
        """Where the name was read after it had been rebound: by `from module import name`, or into a module."""
        for space in self._spaces.values():
            if isinstance(space.owner, dict) and space.owner is not binding.owner:
                found = dict.get(space.owner, binding.key) is new and space.owner is not getattr(
                    new, "__globals__", None
                )
                if found and (self._homes[id(space.owner)] or binding.key != name_of(new)):
                    yield Binding(space.owner, binding.key, binding.old, new)
        for module, _ in self._living():
            yield from (
                Binding(vars(module), key, binding.old, new) for key, each in vars(module).items() if each is new
            )

    def _swapped_forward(self, site: str, module: nn.Module) -> Swap | None:
        kind, birth = type(module), self._births.get(id(module)) or self._note_birth(module, (), {})
        own = vars(module).get("forward", ABSENT)
        if birth.examined and own is birth.examined[0] and (own is not ABSENT or kind.forward is birth.examined[1]):
            return None
        birth.examined = (own, kind.forward)
        wrapper, present = own, kind.forward if own is ABSENT else inside(own, (kind.forward,))
        if home_of(present)[0] == "kbisect" and not is_users(present):
            return None  # a copy of a module that has its switch already
        replacement = unbound_forward(module, present) if present is own or isinstance(present, MethodType) else present
        swap = Swap(name_of(present), site, None, replacement, lambda _: None, "forward", is_site=True)
        try:
            if not self._find_original(swap, module, birth, is_own=bare(present) is not bare(kind.forward)):
                return None
        except twins.NoTwinError as error:
            swap.why_stuck = str(error)
        holders = [] if present is own or own is ABSENT else list(holders_of(wrapper, present))
        holders += [
            Binding(vars(module), key, each, each)
            for key, each in vars(module).items()
            if holders and callable(each) and bare(each) is bare(present)
        ]

        def put(function: Function) -> None:
            for each in holders:
                each.put(MethodType(function, module) if isinstance(each.old, MethodType) else function)
            if not holders:
                vars(module)["forward"] = MethodType(function, module)
            birth.examined = (vars(module)["forward"], kind.forward)

        swap.put = put
        return swap

    def _find_original(self, swap: Swap, module: nn.Module, birth: _Birth, is_own: bool) -> bool:
        """False if this module runs the code that it was born with."""
        kind = type(module)
        if kind in self._class_swaps:
            old, space, key = self._class_swaps[kind]
            swap.kernel, swap.key, swap.watched = kind.__name__, str(key), [self._homes[id(space.owner)]]
            self._is_building_twin = True
            try:
                twin = twins.built_anew(old, birth.args, birth.kwargs)
            finally:
                self._is_building_twin = False
            swap.original = self._twins_forward(twin, module, by_value=False)
        elif (twin := self._replaced_by(module)) is not None:  # type: ignore[assignment]
            swap.kernel, swap.key = kind.__name__, swap.what.rpartition(".")[2]
            swap.original = self._twins_forward(twin, module, by_value=True)
        elif native := getattr(kind, "forward_native", None):
            chosen = vars(module).get("_forward_method", swap.replacement)
            swap.kernel, swap.key, swap.original = name_of(chosen), name_of(chosen), native
            return bare(chosen) is not native
        else:
            swap.original, home = self._pristine_forward(birth.kind)
            swap.watched = [home]
            if birth.kind is not kind and not is_own:
                swap.kernel, swap.key = kind.__name__, "__class__"
            return is_other_code(swap.replacement, swap.original, home_of(birth.kind)[0])
        return True

    def _twins_forward(self, twin: nn.Module, module: nn.Module, by_value: bool) -> Function:
        vars(twin)["forward"] = MethodType(self._pristine_forward(type(twin))[0], twin)
        return twins.forward_of(twin, module, by_value)

    def _pristine_forward(self, kind: type) -> tuple[Function, str]:
        for base in kind.__mro__:
            space = self._spaces.get(id(base))
            if forward := (space.before if space else vars(base)).get("forward"):
                return forward, self._homes.get(id(base), "")
        raise AssertionError

    def _replaced_by(self, module: nn.Module) -> nn.Module | None:
        """A new head or an adapter changes the model, and is no swap: it is torch's own, or has other weights."""
        old = self._replaced.get(id(module))
        if old is None or type(old) is type(module) or home_of(type(module))[0] == "torch":
            return None
        size, old_size = (sum(weight.numel() for weight in each.parameters()) for each in (module, old))
        is_packed = any(not each.is_floating_point() for each in (*module.parameters(), *module.buffers()))
        return old if size == old_size or (size < old_size and is_packed) else None

    def _note_replacements(self) -> None:
        self._replaced = {
            id(unwrapped(now)): first
            for parent, birth in self._living()
            for name, first in birth.children.items()
            if (now := parent._modules.get(name)) is not None and unwrapped(now) is not first
        }


def _after_its_import(spec: Any, act: Callable[[], None]) -> None:
    kind = type(spec)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
        if name == "_initializing":
            object.__setattr__(self, "__class__", kind)
            act()

    spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": __setattr__})


def is_wrapper(module: nn.Module) -> bool:
    """One of torch's own round a whole module, as the compiler's and DDP's are."""
    return type(module).__module__.startswith(("torch._dynamo", "torch.nn.parallel", "torch.distributed"))


def unwrapped(module: nn.Module) -> nn.Module:
    while is_wrapper(module) and len(module._modules) == 1:
        module = next(module.children())
    return module


def _children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Also those that Hugging Face keeps in a table, out of torch's sight."""
    for table in (each for each in vars(module).values() if type(each) is dict and each):
        yield from ((name, unwrapped(each)) for name, each in table.items() if isinstance(each, nn.Module))


def _sites_in(top: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    seen, waiting = set(), [("", top)]
    while waiting:
        site, module = waiting.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield site or "model", module
            waiting += [(f"{site}.{name}".lstrip("."), child) for name, child in _children(module)][::-1]
