"""A patch function, taken apart into pieces that can be switched one by one.

The function is called, everything that it rebound is bound back, and a trial then binds the pieces that are on.
"""

import inspect
from dataclasses import dataclass, field
from typing import Any

import torch

from kbisect.changes.bindings import ABSENT, Binding, plain_function
from kbisect.changes.namespaces import Namespace, rebound_by
from kbisect.errors import UsageError
from kbisect.model.changes import Patcher
from kbisect.model.declaration import required_arguments, takes_keyword


@dataclass(eq=False)
class Piece:
    what: str
    shared: list[Binding] = field(default_factory=list)  # in modules and classes
    own: list[tuple[Any, Binding]] = field(default_factory=list)  # in the model, each with its module

    @property
    def bindings(self) -> list[Binding]:
        return self.shared + [binding for _, binding in self.own]

    @property
    def is_swap(self) -> bool:
        """Whether only functions differ, so that the old code still works beside the new."""
        if self.own:
            are_methods = all(inspect.isroutine(binding.new) or binding.is_function for binding in self.bindings)
            return are_methods and not self.shared and any(binding.key == "forward" for binding in self.bindings)
        return len({id(each.new) for each in self.shared}) == 1 and all(each.is_function for each in self.shared)


def takes_model(patcher: Patcher) -> bool:
    return takes_keyword(patcher.fn, "model", only_by_name=True)


def pieces_of(patcher: Patcher, model: Any) -> list[Piece]:
    """Calls a patch function, binds all back, and returns its pieces. `model` is None before the build."""

    def call() -> None:
        returned = patcher.fn() if model is None else patcher.fn(model=model)
        if isinstance(returned, torch.nn.Module) and returned is not model:
            raise UsageError(f"Patcher({patcher.id}) returns a new model. It must change the one that it is given.")

    seen = rebound_by(call, model)
    for _, binding in reversed(seen):
        binding.put(binding.old)
    pieces: dict[str, Piece] = {}
    for space, binding in seen:
        if space.module is not None:
            what = _site(space, binding)
            pieces.setdefault(what, Piece(what)).own.append((space.module, binding))
        elif model is None or not is_module_class(binding.new):  # after the build, nothing will be made of it
            what = space.name_of(binding.key)
            pieces.setdefault(what, Piece(what)).shared.append(binding)
    return _joined(list(pieces.values()))


def is_module_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, torch.nn.Module)


def _site(space: Namespace, binding: Binding) -> str:
    assert space.module is not None
    is_child_swap = binding.owner is space.module._modules and ABSENT not in (binding.old, binding.new)
    return (f"{space.label}.{binding.key}".lstrip(".") if is_child_swap else space.label) or "model"


def _joined(pieces: list[Piece]) -> list[Piece]:
    """Merges the pieces that only work together, so that they are one change."""
    for piece in [piece for piece in pieces if piece.shared]:
        while piece in pieces and (needed := [each for each in pieces if each is not piece and _needs(piece, each)]):
            for other in needed:
                piece.shared += other.shared
                piece.own += other.own
                pieces.remove(other)
    return pieces


def _needs(piece: Piece, other: Piece) -> bool:
    for ours in piece.shared:
        is_class = isinstance(ours.owner, type)
        named = getattr(getattr(plain_function(ours.new), "__code__", None), "co_names", ())
        for theirs in other.shared:
            if callable(ours.new) and ours.new is theirs.new:
                return True  # one function under two names
            if is_class and ours.owner is theirs.owner and "__init__" in (ours.key, theirs.key):
                return True
            versions = map(plain_function, (theirs.new, theirs.hidden))
            if theirs.key in named and len(set(map(required_arguments, versions))) > 1:
                return True  # a helper that is now called in another way
        is_only_data = other.own and not any(callable(binding.new) for binding in other.bindings)
        if is_class and is_only_data and all(isinstance(module, ours.owner) for module, _ in other.own):
            return True  # weights laid out for the class's new method
    return False
