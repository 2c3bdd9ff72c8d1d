"""Telling other code from the same code in a wrapper, such as a framework puts round it for its own ends."""

import functools
import sys
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from kbisect.changes.bindings import Binding, plain_function
from kbisect.model.places import is_user_file

_DEEPEST = 8


def bare(value: Any) -> Any:
    """The function in a method or a partial."""
    value = plain_function(value)
    while isinstance(value, MethodType | functools.partial):
        value = value.__func__ if isinstance(value, MethodType) else value.func
    return value


def home_of(value: Any) -> tuple[str, str]:
    """The package and the file of the code itself, whatever name it has been given."""
    value = bare(value)
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__")).partition(".")[0], value.__code__.co_filename
    owner = value if isinstance(value, type) or type(value).__module__ == "builtins" else type(value)
    name = getattr(owner, "__module__", None) or "torch"
    return name.partition(".")[0], getattr(sys.modules.get(name), "__file__", None) or "<none>"


def is_users(value: Any) -> bool:
    package, file = home_of(value)
    return package == "__main__" or is_user_file(file)


def name_of(value: Any) -> str:
    return str(getattr(bare(value), "__name__", type(bare(value)).__name__)).strip("<>")


def inside(value: Any, stops: tuple[Any, ...] = ()) -> Any:
    """What is left without libraries' wrappers. It goes no further than the user's own code, or any of `stops`."""
    for _ in range(_DEEPEST):
        inner = getattr(value, "__dict__", {}).get("__wrapped__", getattr(bare(value), "__wrapped__", None))
        if inner is None or is_users(value) or any(bare(value) is bare(stop) for stop in stops):
            break
        value = inner
    return value


def holders_of(wrapper: Any, inner: Any, depth: int = _DEEPEST) -> Iterator[Binding]:
    """The cells and attributes through which a wrapper reaches what it wraps."""
    wrapper = bare(wrapper)
    cells: tuple[CellType, ...] = getattr(wrapper, "__closure__", None) or ()
    places = [(cell, "cell_contents") for cell in cells if cell != CellType()]
    places += [(wrapper, name) for name in getattr(wrapper, "__dict__", {})]
    for owner, key in places:
        if callable(held := getattr(owner, key)) and bare(held) is bare(inner):
            yield Binding(owner, key, held, held)
        elif depth and isinstance(held, FunctionType | MethodType | functools.partial):
            yield from holders_of(held, inner, depth - 1 if hasattr(bare(held), "__wrapped__") else 0)


def is_other_code(new: Any, old: Any, owners_package: str) -> bool:
    """For a library's code: it is not the library's own, and does not go on to call what was there."""
    new = inside(new, (old,))
    if bare(new) is bare(old) or not (callable(bare(new)) and callable(bare(old))):
        return False
    package = home_of(new)[0]
    return is_users(new) or not (package in (owners_package, "kbisect") or any(holders_of(new, old)))
