"""Giving a solution the reference's weights, be they held under other names or only as something derived from them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from kbisect.instrument import internals
from kbisect.instrument.patches import wrap
from kbisect.oracle.parts import buffers_of

Tensors = dict[str, torch.Tensor]


@dataclass
class WeightMap:
    """Which of the solution's weights stands for which of the reference's."""

    pairs: dict[str, str] = field(default_factory=dict)
    guessed: list[str] = field(default_factory=list)
    left_over: list[str] = field(default_factory=list)  # the reference's parameters that have no counterpart

    @property
    def notes(self) -> list[str]:
        notes = []
        if guesses := ", ".join(f"{name} from {self.pairs[name]}" for name in self.guessed):
            notes.append(f"Weights were matched by shape and order, which is a guess: {guesses}.")
        if left_over := ", ".join(self.left_over):
            notes.append(f"ModelNew has nothing of the shape of {left_over}, which were not carried over.")
        return notes


def match_weights(reference: nn.Module, solution: nn.Module, derived: set[str], sources: set[str]) -> WeightMap:
    """Pairs a solution's weights with the reference's, but for those `derived` from the reference's `sources`."""
    weights = WeightMap()
    for kind in ("named_parameters", "named_buffers"):
        theirs, ours = dict(getattr(reference, kind)()), dict(getattr(solution, kind)())
        ours = {name: tensor for name, tensor in ours.items() if name not in derived}
        for name in [name for name in ours if name in theirs and ours[name].shape == theirs[name].shape]:
            weights.pairs[name] = name
            del theirs[name], ours[name]
        # The same seed often gave the same values, or the same constant. That beats the order.
        for must_equal in (True, False) if kind == "named_parameters" else (True,):
            for name, weight in list(ours.items()):
                wanted = (weight.shape, weight.dtype)
                alike = (key for key, tensor in theirs.items() if (tensor.shape, tensor.dtype) == wanted)
                if source := next((key for key in alike if not must_equal or torch.equal(theirs[key], weight)), None):
                    weights.pairs[name] = source
                    weights.guessed.append(name)
                    del theirs[source], ours[name]
        weights.left_over += [name for name in theirs if name not in sources and kind == "named_parameters"]
    return weights


def copy_weights(reference: nn.Module, solution: nn.Module, weights: WeightMap) -> None:
    theirs, ours = weights_of(reference), weights_of(solution)
    for name, source in weights.pairs.items():
        ours[name].detach().copy_(theirs[source])


def weights_of(model: nn.Module) -> Tensors:
    return dict(model.named_parameters()) | dict(model.named_buffers())


class Substitution:
    """Builds a solution as if its layers had come up with other values, so that what it derives from them follows.

    With one seed, a solution's layers get the same values as the reference's. So each weight is recognised by its
    values as it is initialised.
    """

    def __init__(self, usual: nn.Module, other: nn.Module) -> None:
        self._usual, self._other = weights_of(usual), weights_of(other)
        self._changed = [name for name, each in self._usual.items() if not each.equal(self._other[name])]
        self._named: dict[int, tuple[str, torch.Tensor]] = {}
        self._given: dict[int, str] = {}

    @property
    def sources(self) -> set[str]:
        """The reference's weights that were put in."""
        return set(self._given.values())

    def derived(self, usual: nn.Module, substituted: nn.Module) -> set[str]:
        """Returns the weights that differ between two builds of a solution, other than those that were put in."""
        plain, put_in = weights_of(usual), [self._other[name] for name in self.sources]
        return {
            name
            for name, each in weights_of(substituted).items()
            if name in plain and not _is_same(each, plain[name]) and not any(_is_same(each, one) for one in put_in)
        }

    @contextmanager
    def applied(self) -> Iterator[None]:
        def registered(_: nn.Module, name: str, tensor: torch.Tensor | None) -> None:
            if tensor is not None and (isinstance(tensor, nn.Parameter) or name.startswith("running_")):
                self._named[id(tensor)] = name, tensor
                self._offer(tensor)

        def then_offered(initialise: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            result, target = initialise(*args, **kwargs), args[0] if args else kwargs.get("tensor")
            for tensor in buffers_of(target) if isinstance(target, nn.Module) else [target]:
                self._offer(tensor)
            return result

        with ExitStack() as stack:
            stack.enter_context(nn.modules.module.register_module_parameter_registration_hook(registered))
            stack.enter_context(nn.modules.module.register_module_buffer_registration_hook(registered))
            for name in [name for name in vars(nn.init) if name.endswith("_") and not name.startswith("_")]:
                stack.enter_context(wrap(nn.init, name, then_offered))
            stack.enter_context(wrap(internals.NormBase, "reset_running_stats", then_offered))
            yield

    def _offer(self, tensor: Any) -> None:
        if id(tensor) not in self._named:
            return
        own, earlier = self._named[id(tensor)][0], self._given.get(id(tensor))
        if earlier and _is_same(tensor, self._other[earlier]):
            return
        self._given.pop(id(tensor), None)
        # Many weights start as all ones or all zeros, so those are told apart by their names and their order.
        alike = [name for name in self._changed if _is_same(tensor, self._usual[name])]
        alike = [name for name in alike if name.rpartition(".")[2].startswith("running_") == own.startswith("running_")]
        if name := min(alike, key=lambda name: (name.rpartition(".")[2] != own, name in self.sources), default=None):
            self._given[id(tensor)] = name
            tensor.detach().copy_(self._other[name])


def _is_same(tensor: torch.Tensor, model: torch.Tensor) -> bool:
    """Returns whether two tensors are equal in the second one's type. A look at the first values saves moving most."""
    if tensor.shape != model.shape:
        return False
    own, wanted = tensor.detach().flatten(), model.detach().flatten()
    return own[:4].to(wanted).equal(wanted[:4]) and own.to(wanted).equal(wanted)
