"""Telling other code from the same code in a wrapper, such as a framework puts round it for its own ends."""

import functools
import sys
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

import torch

from kbisect.changes.bindings import Binding, plain_function
from kbisect.instrument import internals
from kbisect.model.places import is_kbisect_file, is_user_file, real_path
from kbisect.model.quirks import is_triton_kernel

OWN_PACKAGES = ("kbisect", "_kbisect_instrument")
_DEEPEST = 8


def bare(value: Any) -> Any:
    """Returns the code in a method or a partial, or in what torch or Triton makes of a kernel."""
    value = plain_function(value)
    while isinstance(value, MethodType | functools.partial | functools.partialmethod):
        if isinstance(owner := getattr(value, "__self__", None), torch.autograd.function.FunctionMeta):
            return owner
        value = value.__func__ if isinstance(value, MethodType) else value.func
    while is_triton_kernel(value):
        value = value.fn
    if isinstance(value, internals.CustomOp):
        return value._init_fn
    return getattr(value, "_torchdynamo_inline", value) if isinstance(value, torch.jit.ScriptFunction) else value


def home_of(value: Any) -> tuple[str, str]:
    """Returns the package and the file of the code itself, whatever name it has been given."""
    value = bare(value)
    if isinstance(value, FunctionType):
        return str(value.__globals__.get("__name__")).partition(".")[0], value.__code__.co_filename
    if internals.is_op(value):
        namespace = str(value).partition(".")[0]
        return "torch" if namespace == "aten" else namespace, "<none>"
    owner = value if isinstance(value, type) or type(value).__module__ == "builtins" else type(value)
    name = getattr(owner, "__module__", None) or "torch"
    return name.partition(".")[0], getattr(sys.modules.get(name), "__file__", None) or "<none>"


def is_users(value: Any) -> bool:
    package, file = home_of(value)
    return package == "__main__" or is_user_file(file)


def name_of(value: Any) -> str:
    return str(getattr(bare(value), "__name__", type(bare(value)).__name__)).strip("<>")


def dotted_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def layers(value: Any, stops: tuple[Any, ...] = ()) -> Iterator[Any]:
    """Yields a function and what it wraps, from the outside in, as far as the user's own code or any of `stops`."""
    for _ in range(_DEEPEST):
        yield value
        inner = getattr(value, "__dict__", {}).get("__wrapped__", getattr(bare(value), "__wrapped__", None))
        if inner is None or is_users(value) or any(bare(value) is bare(stop) for stop in stops):
            break
        value = inner


def inside(value: Any) -> Any:
    """Returns what is left of a function without libraries' wrappers."""
    return list(layers(value))[-1]


def switchable(forward: Any, usual: Any) -> tuple[Any, bool]:
    """Returns what a switch replaces in a module's `forward`, and whether the wrappers round it hand it the module."""
    is_handed_it = False
    for each in (found := list(layers(forward, (usual,)))):
        if each is found[-1] or (isinstance(each, functools.partial) and "__wrapped__" not in vars(each)):
            break  # a partial's arguments suit its own function only
        is_handed_it |= isinstance(each, MethodType)
    return each, is_handed_it and not isinstance(each, MethodType)


def holders_of(wrapper: Any, inner: Any, depth: int = _DEEPEST) -> Iterator[Binding]:
    """Yields the cells and attributes through which a wrapper reaches what it wraps."""
    wrapper = bare(wrapper)
    cells: tuple[CellType, ...] = getattr(wrapper, "__closure__", None) or ()
    places = [(cell, "cell_contents") for cell in cells if cell != CellType()]
    places += [(wrapper, name) for name in getattr(wrapper, "__dict__", {})]
    for owner, key in places:
        if callable(held := getattr(owner, key)) and bare(held) is bare(inner):
            yield Binding(owner, key, held, held)
        elif depth and callable(held) and "__wrapped__" in getattr(bare(held), "__dict__", {}):
            yield from holders_of(held, inner, depth - 1)
        elif depth and isinstance(held, FunctionType | MethodType | functools.partial):
            yield from holders_of(held, inner, 0)


def is_other_code(new: Any, old: Any, owners_package: str) -> bool:
    """Returns whether `new` is other code than `old`: the user's, or another library's that does not call `old`."""
    *_, inner = found = list(layers(new, (old,)))
    if bare(inner) is bare(old) or not (callable(bare(inner)) and callable(bare(old))):
        return False
    partials = [each for each in found if isinstance(each, functools.partial)]
    given = [argument for each in partials for argument in (*each.args, *each.keywords.values())]
    calls_it = any(holders_of(inner, old)) or any(bare(each) is bare(old) for each in given)
    package, file = home_of(inner)
    # Source that was edited and run in a module's own namespace is not that module's.
    is_own = package in (owners_package, *OWN_PACKAGES, *sys.stdlib_module_names) and file != "<string>"
    return is_users(inner) or not (calls_it or is_own)


def place_of(function: Any) -> tuple[str, int] | None:
    """Returns the file and the line at which a function is written, if it is written in Python."""
    code = getattr(inside(bare(function)), "__code__", None) if function else None
    return (
        (real_path(code.co_filename), code.co_firstlineno) if code and not is_kbisect_file(code.co_filename) else None
    )
