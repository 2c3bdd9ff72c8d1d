"""The one way in which kbisect alters other code: by patching an attribute, now or once its module is imported."""

from __future__ import annotations

import functools
import importlib._bootstrap
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack
from typing import Any

Scope = Callable[[], AbstractContextManager[Any]]
_LONGEST_SOCKET_PATH = 107


def patch(owner: Any, name: str, value: Any) -> ExitStack:
    """Sets an attribute at once. Leaving or closing the result puts back what was there."""
    undo, own = ExitStack(), vars(owner)
    if name in own:
        undo.callback(setattr, owner, name, own[name])
    else:
        undo.callback(delattr, owner, name)
    setattr(owner, name, value)
    return undo


def wrap(owner: Any, name: str, hook: Callable[..., Any]) -> ExitStack:
    """Patches a function with a hook, which is given the function that was there and then the arguments.

    Callers may name those, so the hook's parameters must have the function's names.
    """
    original = getattr(owner, name)

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        return hook(original, *args, **kwargs)

    # A lazy module's attribute is not there to be found statically.
    is_static = isinstance(inspect.getattr_static(owner, name, None), (staticmethod, classmethod))
    return patch(owner, name, staticmethod(hooked) if is_static else hooked)


class _ImportHook:
    """A hook round the loading of each module, whichever finder has found it."""

    def __init__(self) -> None:
        self.scopes: list[Callable[[Any], AbstractContextManager[Any]]] = []
        self.acts: dict[str, list[Callable[[Any], object]]] = {}
        self._load = vars(importlib._bootstrap)["_load_unlocked"]
        patch(importlib._bootstrap, "_load_unlocked", self)
        wrap(importlib.util.LazyLoader, "exec_module", self._load_lazily)

    def __call__(self, spec: Any) -> Any:
        with ExitStack() as stack:
            for scope in self.scopes:
                stack.enter_context(scope(spec))
            try:
                module = self._load(spec)
            except BaseException as error:
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # hides this frame
                raise
            self._act_on(spec.name, module)
        return module

    def _load_lazily(self, usual: Callable[..., None], loader: Any, module: Any) -> None:
        """Loads a module at once if it is to be patched, since its first use would go past this hook."""
        if module.__name__ not in self.acts:
            return usual(loader, module)
        loader.loader.exec_module(module)
        return self._act_on(module.__name__, module)

    def _act_on(self, name: str, module: Any) -> None:
        for act in self.acts.get(name, ()):
            act(module)


def _import_hook() -> Any:
    """Returns the process's hook. A command has this file under two names, and they share it."""
    load = vars(importlib._bootstrap)["_load_unlocked"]
    return load if hasattr(load, "scopes") else _ImportHook()


def is_being_imported(module: Any) -> bool:
    return bool(getattr(getattr(module, "__dict__", {}).get("__spec__"), "_initializing", False))


def after_import(name: str, act: Callable[[Any], object]) -> None:
    """Calls `act` with a module as soon as its import has ended, which may be now."""
    if name in sys.modules and not is_being_imported(sys.modules[name]):
        act(sys.modules[name])
    else:
        _import_hook().acts.setdefault(name, []).append(act)


def around_imports(scope: Callable[[Any], AbstractContextManager[Any]]) -> ExitStack:
    """Has `scope(spec)` held round the loading of each module, until the result is closed."""
    hook = _import_hook()
    return patch(hook, "scopes", [*hook.scopes, scope])


def packages_since(before: Collection[str]) -> list[str]:
    """Returns the outermost modules with a file that are new. Libraries can share a namespace, such as `cuda`."""
    modules, standard = dict(sys.modules), getattr(sys, "stdlib_module_names", ())

    def has_file(name: str) -> bool:
        return bool(getattr(modules.get(name), "__dict__", {}).get("__file__"))

    outermost = (name for name in modules if name.count(".") < 2 and not has_file(name.rpartition(".")[0]))
    return [name for name in outermost if has_file(name) and name not in before and name not in standard]


def shorten_socket_paths() -> None:
    """Lets multiprocessing work in a trial's own temporary folder, whose path may be too long for a socket's."""

    def address_for(usual: Callable[[str], Any], family: str) -> Any:
        address = usual(family)
        is_too_long = family == "AF_UNIX" and len(os.fsencode(address)) > _LONGEST_SOCKET_PATH
        return f"\0listener-{os.urandom(16).hex()}" if is_too_long else address

    after_import("multiprocessing.connection", lambda module: wrap(module, "arbitrary_address", address_for))
