"""What each module of a running script was built as: its class, its arguments, its children and its functions."""

import copy
import gc
import inspect
import itertools
import sys
import traceback
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from kbisect.changes.bindings import plain_function
from kbisect.instrument import internals
from kbisect.instrument.internals import untraced
from kbisect.instrument.patches import Scope, patch
from kbisect.model import quirks
from kbisect.model.divergence import OUTSIDE
from kbisect.oracle.parts import parameters_of

_OLDEST_GENERATION = 2
MODULE_CALL = internals.module_call.__code__
_CONTAINERS = (list, tuple, dict, OrderedDict)


@dataclass
class ModuleRecord:
    """What one module was built as. It lasts as long as the module does, and never keeps that alive."""

    module: weakref.ref[nn.Module]
    kind: type
    arguments: tuple[tuple[Any, ...], dict[str, Any]] | None = ((), {})  # None where they could not be kept
    # The first under each name; or, once that has been let go, only how many weights it had.
    children: dict[str, nn.Module | int] = field(default_factory=dict)
    functions: dict[str, Any] = field(default_factory=dict)  # as its constructor left them
    examined: tuple[Any, Any] | None = None  # its forwards, as they were last left
    swaps: list[Any] = field(default_factory=list)  # those in this module, which nothing else holds

    def let_go(self, module: nn.Module) -> None:
        """Forgets the children that were deleted or gave way to one of torch's own, since no swap needs those."""
        for name, first in self.children.items():
            if (now := module._modules.get(name)) is first:
                continue
            if now is None or (unwrapped(now) is not first and type(unwrapped(now)).__module__.startswith("torch.")):
                self.children[name] = size_of(first)


class ModuleRegistry:
    def __init__(
        self,
        on_new_class: Callable[[], None],
        is_a_swap: Callable[[type], bool],
        own_work: Scope,
    ) -> None:
        """Starts to note each module that is built.

        `on_new_class` is called before the first module of each class is built. `is_a_swap` says whether a class has
        taken another's place, which will be built from the same arguments. `own_work` is held round the noting.
        """
        # By id. torch's weak dictionaries call a key's `__getattr__`, which fails in a wrapper that is half built.
        self._by_id: dict[int, ModuleRecord] = {}
        self._is_paused, self._own_work = False, own_work
        self._sites = weakref.WeakKeyDictionary[nn.Module, str]()
        self._on_new_class, self._is_a_swap, self._classes = on_new_class, is_a_swap, weakref.WeakSet[type]()
        self._watch()
        gc.callbacks.append(self._around_collection)

    def of(self, module: nn.Module) -> ModuleRecord:
        return self._by_id.get(id(module)) or self._note(module)

    def function(self, module: nn.Module, name: str) -> Any:
        """Returns the function that the module was built with under this name, or None."""
        kind, method = type(module), inspect.getattr_static(type(module), name, None)
        inherited = method.__get__(module, kind) if method and inspect.isfunction(plain_function(method)) else None
        return self.of(module).functions.get(name, inherited)

    def living(self) -> list[tuple[nn.Module, ModuleRecord]]:
        return [(module, record) for record in self._by_id.copy().values() if (module := record.module()) is not None]

    def paused(self) -> AbstractContextManager[Any]:
        return patch(self, "_is_paused", True)

    @property
    def models(self) -> list[nn.Module]:
        """The modules that are part of no other, but for torch's wrappers round them."""
        built = [each for each, _ in self.living() if "_modules" in vars(each) and not is_wrapper(each)]
        parts = {id(part) for each in built for _, part in _children(each)}
        parts |= {id(part) for each in built for part in self.of(each).children.values()}
        return [each for each in built if id(each) not in parts]

    def wrappers(self) -> list[nn.Module]:
        return [each for each, _ in self.living() if is_wrapper(each) and "_modules" in vars(each)]

    def site_of(self, frame: FrameType) -> str:
        """Returns the name of the innermost module whose call has led to a frame."""
        for module in modules_round(frame):
            if module not in self._sites:
                self._sites[module] = ""
                for top in self.models:
                    root = "model" if has_weights(top) else type(top).__name__
                    self._sites.update({part: site or root for site, part in sites_in(top)})
            if site := self._sites[module]:
                return site
        return OUTSIDE

    def _note(self, module: nn.Module) -> ModuleRecord:
        key = id(module)
        self._by_id[key] = ModuleRecord(weakref.ref(module, lambda _: self._by_id.pop(key)), type(module))
        return self._by_id[key]

    def _note_building(self, module: nn.Module, kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        record = self.of(module)
        if kind not in self._classes:
            self._classes.add(kind)
            self._on_new_class()
        is_kept = self._is_a_swap(kind) or not _holds_weights([*args, *kwargs.values()])
        record.arguments = (args, kwargs) if is_kept else None

    def _note_copy(self, source: nn.Module, made: nn.Module, memo: dict[int, Any] | None) -> None:
        first, record = self._by_id[id(source)], self._by_id[id(made)]
        record.kind, record.arguments = first.kind, first.arguments
        parts = {name: part for name, part in first.children.items() if name in source._modules}
        held = (parts, dict(first.functions))
        with suppress(Exception):  # the module may have left out of its state what cannot be copied
            record.children, record.functions = held if memo is None else copy.deepcopy(held, memo)

    @untraced
    def _around_collection(self, phase: str, about: dict[str, int]) -> None:
        """Lets the collector free a module to which its own record leads back, as a bound method does.

        For the time of a full collection, only the module holds its record: in a table of hooks that nobody reads then.
        """
        for module, record in self.living() if about["generation"] == _OLDEST_GENERATION else ():
            if type(hooks := vars(module).get("_state_dict_hooks")) is OrderedDict:
                name = f"record of {id(module)}"
                if phase == "start":
                    record.let_go(module)
                    vars(hooks)[name], self._by_id[id(module)] = record, ModuleRecord(record.module, record.kind)
                else:
                    self._by_id[id(module)] = vars(hooks).pop(name, record)

    def _watch(self) -> None:
        assign, reconstruct = nn.Module.__setattr__, copy._reconstruct  # type: ignore[attr-defined]

        @untraced
        def new(kind: type, /, *args: Any, **kwargs: Any) -> Any:
            # Dynamo traces this where compiled code builds a module, as a slice of a ModuleList does.
            if _has_later_new(kind):
                module = super(nn.Module, kind).__new__(kind, *args, **kwargs)  # type: ignore[misc]
            else:
                module = object.__new__(kind)  # unlike a mixin's, it refuses the constructor's arguments
            if isinstance(module, nn.Module) and not torch.compiler.is_compiling() and not self._is_paused:
                with self._own_work():
                    self._note_building(module, kind, args, kwargs)
            return module

        @untraced
        def assigned(module: nn.Module, name: str, value: Any) -> None:
            assign(module, name, value)
            is_noted = not torch.compiler.is_compiling() and is_function(value) and id(module) in self._by_id
            if is_noted and _is_being_built(module):
                self._by_id[id(module)].functions[name] = value

        def copied(source: Any, memo: dict[int, Any] | None, *args: Any, **kwargs: Any) -> Any:
            """Copies an object, and gives a module's copy its source's record, since it goes through no constructor."""
            made = reconstruct(source, memo, *args, **kwargs)
            if not torch.compiler.is_compiling() and id(source) in self._by_id and id(made) in self._by_id:
                with self._own_work():
                    self._note_copy(source, made, memo)
            return made

        def registered(parent: nn.Module, name: str, child: nn.Module | None) -> None:
            if not torch.compiler.is_compiling() and child is not None and id(parent) in self._by_id:
                self._by_id[id(parent)].children.setdefault(name, child)

        patch(nn.Module, "__new__", staticmethod(new))
        patch(nn.Module, "__setattr__", assigned)
        patch(copy, "_reconstruct", untraced(copied))
        register_module_module_registration_hook(registered)


@internals.constant_to_dynamo
def _has_later_new(kind: type) -> bool:
    """Returns whether a mixin that comes after nn.Module has a `__new__`. Dynamo would get this comparison wrong."""
    return super(nn.Module, kind).__new__ is not object.__new__  # type: ignore[misc]


def _holds_weights(arguments: list[Any]) -> bool:
    """Returns whether keeping these arguments could keep a module or a tensor that the script has let go."""
    inner = (each.values() if isinstance(each, dict) else each for each in arguments if type(each) in _CONTAINERS)
    return any(issubclass(type(each), nn.Module | torch.Tensor) for each in itertools.chain(arguments, *inner))


def size_of(module: nn.Module | int) -> int:
    return module if isinstance(module, int) else sum(weight.numel() for weight in parameters_of(module))


def is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, type | nn.Module)


def _is_being_built(module: nn.Module) -> bool:
    frame: FrameType | None = sys._getframe()
    while frame:
        code = frame.f_code
        if code.co_name == "__init__" and code.co_argcount and frame.f_locals.get(code.co_varnames[0]) is module:
            return True
        frame = frame.f_back
    return False


def has_weights(module: nn.Module) -> bool:
    return any(True for _ in parameters_of(module))


def is_wrapper(module: nn.Module) -> bool:
    """Returns whether this is one of torch's wrappers round a whole module, as the compiler's and DDP's are."""
    return own_class(module).__module__.startswith(quirks.WRAPPER_PACKAGES)


def own_class(module: nn.Module) -> type:
    """Returns a module's class, and not the one that FSDP2 derives from that."""
    first, *others = type(module).__bases__
    return others[0] if others and first.__name__ == "FSDPModule" else type(module)


def unwrapped(module: nn.Module) -> nn.Module:
    while is_wrapper(module) and len(module._modules) == 1:
        module = next(module.children())
    return module


def _children(module: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yields a module's children, also those that Hugging Face keeps in a table, out of torch's sight."""
    for table in (each for each in vars(module).values() if type(each) is dict and each):
        yield from ((name, unwrapped(each)) for name, each in table.items() if isinstance(each, nn.Module))


def sites_in(top: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    seen, waiting = set(), [("", top)]
    while waiting:
        site, module = waiting.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield site, module
            waiting += [(f"{site}.{name}".lstrip("."), child) for name, child in _children(module)][::-1]


def modules_round(frame: FrameType) -> Iterator[nn.Module]:
    """Yields the modules whose calls have led to a frame, the innermost first."""
    return (each.f_locals["self"] for each, _ in traceback.walk_stack(frame) if each.f_code is MODULE_CALL)


def is_in_a_module(frame: FrameType) -> bool:
    return next(modules_round(frame), None) is not None  # a module's own truth is its length, if it has one
