"""A name that has been bound to something else, and can be bound back."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from types import MethodType
from typing import Any, cast

ABSENT: Any = object()


@dataclass(eq=False)
class Binding:
    owner: Any  # a dict, or anything with attributes
    key: Any
    old: Any
    new: Any
    is_entry: bool = False  # the owner is a table, which need not be a dict

    def put(self, value: Any) -> None:
        if not (self.is_entry or isinstance(self.owner, dict)):
            delattr(self.owner, self.key) if value is ABSENT else setattr(self.owner, self.key, value)
        elif value is ABSENT:
            self.owner.pop(self.key, None)
        else:
            self.owner[self.key] = value

    def value_for(self, function: Any) -> Any:
        """Returns what to bind so that `function` is called, as a static or class method where those were."""
        marked = next((each for each in (self.new, self.hidden) if isinstance(each, staticmethod | classmethod)), None)
        if function is plain_function(self.hidden):
            return self.hidden
        return type(marked)(function) if marked else function

    @property
    def hidden(self) -> Any:
        """What the name meant before, also where a class only inherited it."""
        if self.old is ABSENT and isinstance(self.owner, type):
            return next((vars(base)[self.key] for base in self.owner.__mro__[1:] if self.key in vars(base)), ABSENT)
        return self.old

    @property
    def is_function(self) -> bool:
        """Whether the new value is a function. In a class it must be a real one, since only that is handed `self`."""
        new = plain_function(self.new)
        if isinstance(self.owner, type):
            return inspect.isfunction(new)
        return inspect.isroutine(new) or (callable(new) and (hasattr(new, "func") or hasattr(new, "__wrapped__")))


def plain_function(value: Any) -> Any:
    return value.__func__ if isinstance(value, staticmethod | classmethod) else value


def unbound_forward(module: Any, forward: Any) -> Any:
    """Returns an instance's `forward`, which may be ABSENT, as a function that takes the module first."""
    if forward is ABSENT:
        return type(module).forward
    if isinstance(forward, MethodType) and forward.__self__ is module:
        return forward.__func__
    return standing_for(lambda _, /, *args, **kwargs: forward(*args, **kwargs), forward)


def standing_for(method: Any, function: Any) -> Callable[..., Any]:
    """Gives a method that only calls `function` the signature of that function, which libraries read."""
    method.__wrapped__, method.__signature__ = function, inspect.signature(method)
    with suppress(TypeError, ValueError):
        first = inspect.Parameter("_", inspect.Parameter.POSITIONAL_ONLY)
        method.__signature__ = inspect.Signature([first, *inspect.signature(function).parameters.values()])
    return cast(Callable[..., Any], method)
