"""Kernels that nobody has patched in, but that have a reference or a plain path, as swaps at each of their sites.

A site becomes known when a kernel first runs there. Compiled code gets the kernel as it is, and its calls are then
checked one by one in an eager run.
"""

import functools
import inspect
import itertools
import pkgutil
import sys
import traceback
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.optim import Optimizer

from kbisect.changes.module_registry import ModuleRegistry
from kbisect.changes.swaps import Function, Swap, Switchboard
from kbisect.changes.wrappers import dotted_name, home_of, is_users, layers, name_of
from kbisect.errors import OwnTrouble
from kbisect.execution.fast_paths import PlainAttention, StockPath
from kbisect.execution.kernels import AutogradFunction, CustomOp, Kernel, as_function
from kbisect.execution.optimizers import Twin, unhooked_step
from kbisect.instrument import internals
from kbisect.instrument.patches import Scope, after_import, patch, wrap
from kbisect.model import quirks

OPTIMIZER = "optimizer"  # the site of one


def picked(name: str, kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
    """Runs a kernel that is no change of this hunt's. A census watches for this call."""
    return kernel(*args, **kwargs)


class GivenReferences:
    """The references that `--reference` names, each imported when it is first needed."""

    def __init__(self, dotted_names: dict[str, str]) -> None:
        self.names = dotted_names
        # The script may go on to rebind a name of torch's to the very kernel that is to be judged.
        self._found = {each: _imported(each) for each in dotted_names.values() if each.startswith("torch.")}

    def get(self, *names: str) -> Any:
        """Returns the reference of the kernel that goes by any of these names, or None."""
        if (dotted := next((self.names[each] for each in names if each in self.names), None)) is None:
            return None
        if dotted not in self._found:
            self._found[dotted] = _imported(dotted)
        return self._found[dotted]


class Alternatives:
    def __init__(
        self,
        board: Switchboard,
        registry: ModuleRegistry,
        references: GivenReferences,
        is_change: Callable[[str], bool],
        own_work: Scope,
    ) -> None:
        self._board, self._registry, self._references = board, registry, references
        self._is_change, self._own_work = is_change, own_work
        self._sites: dict[str, tuple[Swap, Function]] = {}
        self._paths: dict[tuple[str, int, Function], Function] = {}
        self._looked_at: set[str] = set()

    def install(self) -> None:
        for (home, kind), is_attention in ((quirks.ATTENTION_PICKER, True), (quirks.EXPERTS_PICKER, False)):
            after_import(home, functools.partial(self._watch_picker, kind, is_attention))
        if self._references.names:
            self._watch_listed_kernels()

    def update(self) -> None:
        """Stands at the functions that have been imported since the last update."""
        for dotted in self._references.names.keys() - self._looked_at:
            if isinstance(function := _already_imported(dotted), FunctionType):
                self._looked_at.add(dotted)
                self._stand_at(function, self._references.get(dotted))
        homes = {record.kind.__module__ for _, record in self._registry.living()} - self._looked_at
        self._looked_at |= homes
        for home in (each for each in homes if each.startswith(quirks.MODELS_PACKAGE)):
            for function in (each for each in vars(sys.modules[home]).values() if isinstance(each, FunctionType)):
                self._stand_at_packages_kernel(function)

    def _run(self, name: str, kernel: Kernel, /, *args: Any, **kwargs: Any) -> Any:
        """Runs a kernel, or its reference where it is a change that is off at this site."""
        site = self._registry.site_of(sys._getframe())
        if not self._is_change(f"{name}@{site}"):
            return picked(name, kernel, *args, **kwargs)
        return self._switch(name, site, kernel)(*args, **kwargs)

    def _switch(self, name: str, site: str, kernel: Kernel) -> Function:
        if (change := f"{name}@{site}") not in self._sites:
            with self._own_work():
                swap = Swap(name, site, kernel.reference, as_function(kernel), lambda _: None, is_stock=kernel.is_stock)
                swap.key = name if is_users(kernel.code) else ""
                swap.is_single_call, swap.is_reference = site != OPTIMIZER, True
                self._sites[change] = swap, self._board.add(swap)
        return self._sites[change][1]

    def _dispatcher(self, name: str, kernel: Kernel) -> Function:
        function = kernel.function

        @functools.wraps(function)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return function(*args, **kwargs)
            return self._run(name, kernel, *args, **kwargs)

        return dispatch

    def _watch_picker(self, kind: str, is_attention: bool, home: ModuleType) -> None:
        def pick(usual: Function, table: Any, path: str, default: Function) -> Any:
            function = usual(table, path, default)
            if torch.compiler.is_compiling() or function is default or "paged" in path:
                return function
            if (key := (path, id(function), default)) not in self._paths:
                self._paths[key] = self._fast_path(
                    path, function, PlainAttention(default, path) if is_attention else default
                )
            return self._paths[key]

        if hasattr(picker := getattr(home, kind, None), quirks.PICKING_METHOD):
            wrap(picker, quirks.PICKING_METHOD, pick)

    def _fast_path(self, path: str, function: Function, plain: Function) -> Function:
        if swap := next((each for each in self._board.swaps.values() if each.switch is function), None):
            if not swap.why_stuck:
                return function  # it took another entry's place, and has that for its original
            function = swap.replacement
        is_stock = path in quirks.STOCK_PATHS and home_of(function)[0] == quirks.MODELS_PACKAGE.partition(".")[0]
        return self._dispatcher(name_of(function), (StockPath if is_stock else Kernel)(function, not is_stock, plain))

    def _stand_at_packages_kernel(self, function: FunctionType) -> None:
        for each in (each for each in layers(function) if isinstance(each, FunctionType)):
            cells = dict(zip(each.__code__.co_freevars, each.__closure__ or (), strict=True))
            if cells.keys() >= {quirks.PACKAGES_KERNEL, quirks.PLAIN_FUNCTION}:
                kernel, plain = (cells[name].cell_contents for name in (quirks.PACKAGES_KERNEL, quirks.PLAIN_FUNCTION))
                if kernel is not plain and home_of(kernel)[0] != "kbisect":
                    dispatcher = self._dispatcher(name_of(kernel), Kernel(kernel, reference=plain))
                    cells[quirks.PACKAGES_KERNEL].cell_contents = dispatcher

    def _stand_at(self, function: FunctionType, reference: Function) -> None:
        """Puts a dispatcher wherever a namespace, a class or a module holds this function."""
        dispatcher = self._dispatcher(function.__name__, Kernel(function, reference=reference))
        homes = [each for name, each in sys.modules.copy().items() if isinstance(each, ModuleType) and name != "torch"]
        for home in (*homes, *(module for module, _ in self._registry.living())):
            vars(home).update({name: dispatcher for name, each in vars(home).items() if each is function})
        owner, _, name = function.__qualname__.rpartition(".")
        if isinstance(kind := function.__globals__.get(owner), type):
            patch(kind, name, staticmethod(dispatcher) if isinstance(vars(kind)[name], staticmethod) else dispatcher)

    def _watch_listed_kernels(self) -> None:
        apply = vars(torch.autograd.Function)["apply"].__func__

        def run(usual: Function, name: str, kernel: Kernel, args: Any, kwargs: Any) -> Any:
            site = self._registry.site_of(sys._getframe())
            if _is_called_by_a_kernel() or not self._is_change(f"{name}@{site}"):
                return usual(*args, **kwargs)
            return self._switch(name, site, kernel)(*args, **kwargs)

        @functools.wraps(apply)  # Dynamo knows it by its name
        def on_apply(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
            with self._own_work():
                reference = self._references.get(kind.__name__, dotted_name(kind))
            if reference is None:
                return apply(kind, *args, **kwargs)
            kernel = AutogradFunction(kind, reference=reference)
            return run(functools.partial(apply, kind), kind.__name__, kernel, args, kwargs)

        def on_op(usual: Function, op: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or (name := "::".join(str(op).split(".")[:2])) not in names:
                return usual(op, *args, **kwargs)
            with self._own_work():
                kernel = CustomOp.of(op, self._references.get(name))
            return run(functools.partial(usual, op), name, kernel, args, kwargs)

        def on_optimizer(usual: Function, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
            kind = type(optimizer)
            with self._own_work():
                reference = self._references.get(kind.__name__, dotted_name(kind))
            if reference not in (None, kind) and self._is_change(change := f"{kind.__name__}@{OPTIMIZER}"):
                if not (isinstance(reference, type) and issubclass(reference, Optimizer)):
                    with self._own_work():
                        raise OwnTrouble(f"The reference of {kind.__name__} must be an optimizer class.")
                if change not in self._sites:
                    kernel = Kernel(unhooked_step(kind), reference=self._step_of(reference))
                    patch(kind, "step", self._switch(kind.__name__, OPTIMIZER, kernel))
            usual(optimizer, *args, **kwargs)

        names = self._references.names
        patch(torch.autograd.Function, "apply", classmethod(on_apply))
        wrap(Optimizer, "__init__", on_optimizer)
        for kind in (internals.OpOverload, internals.OpOverloadPacket) if any("::" in each for each in names) else ():
            wrap(kind, "__call__", on_op)

    def _step_of(self, reference: type[Optimizer]) -> Function:
        """Returns a `step` in which an optimizer of the reference's class does the work."""
        twins = weakref.WeakKeyDictionary[Optimizer, Twin]()

        def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            groups = optimizer.param_groups
            if optimizer not in twins:
                with self._own_work():
                    twins[optimizer] = Twin(reference, groups, [each["params"] for each in groups])
            return twins[optimizer].take_over(optimizer, *args, **kwargs)

        step.__qualname__ = reference.__qualname__
        return step


def _is_called_by_a_kernel() -> bool:
    """Tells whether the hook that asks was reached through a `Kernel`, which must get the real thing."""
    callers = itertools.islice(traceback.walk_stack(sys._getframe()), 3, 5)
    return any(each.f_globals is vars(sys.modules[Kernel.__module__]) for each, _ in callers)


def _script_name() -> str | None:
    """Returns the name by which the running script would be imported."""
    return inspect.getmodulename(getattr(sys.modules["__main__"], "__file__", None) or "")


def _already_imported(dotted: str) -> Any:
    """Returns what a dotted name stands for, or None if it would take an import to tell."""
    parts = dotted.replace(":", ".").split(".")
    for length in range(len(parts) - 1, 0, -1):
        name = ".".join(parts[:length])
        if home := sys.modules.get("__main__" if name == _script_name() else name):
            with suppress(AttributeError):
                return functools.reduce(getattr, parts[length:], home)
    return None


def _imported(dotted: str) -> Any:
    """Returns a reference. One in the script itself is taken from there, since importing that would run it again."""
    try:
        found = _already_imported(dotted)
        if found is None and dotted.replace(":", ".").partition(".")[0] != _script_name():
            found = pkgutil.resolve_name(dotted)
    except Exception as error:
        raise OwnTrouble(f"The reference {dotted} cannot be imported: {error!r}.") from None
    if not callable(found):
        raise OwnTrouble(f"The reference {dotted} is no function and no optimizer class.")
    return found
