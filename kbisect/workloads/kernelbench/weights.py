"""Giving a solution the reference's weights, be they held under other names or only as something derived from them."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import nn

Tensors = dict[str, torch.Tensor]


@dataclass
class WeightMap:
    """Which of the solution's weights stands for which of the reference's."""

    pairs: dict[str, str] = field(default_factory=dict)
    guessed: list[str] = field(default_factory=list)
    left_over: list[str] = field(default_factory=list)  # the reference's parameters that have no counterpart

    @property
    def notes(self) -> list[str]:
        guesses = ", ".join(f"{name} from {self.pairs[name]}" for name in self.guessed)
        return [
            *([f"Weights were matched by shape and order, which is a guess: {guesses}."] if guesses else []),
            *(
                [f"ModelNew has nothing of the shape of {', '.join(self.left_over)}, which were not carried over."]
                if self.left_over
                else []
            ),
        ]


def match_weights(reference: nn.Module, solution: nn.Module, derived: set[str], sources: set[str]) -> WeightMap:
    """`derived` are the solution's own, which it has worked out from the reference's `sources`."""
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
                alike = (
                    other
                    for other, tensor in theirs.items()
                    if tensor.shape == weight.shape and tensor.dtype == weight.dtype
                )
                if source := next(
                    (other for other in alike if not must_equal or torch.equal(theirs[other], weight)), None
                ):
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

    One seed gives a solution's layers the values of the reference's. By those each is known, as it is initialised.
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
        """Of two builds of a solution: the weights that have changed, and not into what was put in."""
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

        def then_offered(initialise: Callable[..., Any]) -> Callable[..., Any]:
            def wrapper(*args: Any, **kwargs: Any) -> Any:
                result, target = initialise(*args, **kwargs), args[0] if args else kwargs.get("tensor")
                for tensor in target.buffers() if isinstance(target, nn.Module) else [target]:
                    self._offer(tensor)
                return result

            return wrapper

        places: list[tuple[Any, str]] = [
            (nn.init, name) for name in vars(nn.init) if name[0] != "_" and name[-1] == "_"
        ]
        with ExitStack() as stack:
            stack.enter_context(nn.modules.module.register_module_parameter_registration_hook(registered))
            stack.enter_context(nn.modules.module.register_module_buffer_registration_hook(registered))
            for owner, name in [*places, (nn.modules.batchnorm._NormBase, "reset_running_stats")]:
                stack.enter_context(mock.patch.object(owner, name, then_offered(getattr(owner, name))))
            yield

    def _offer(self, tensor: Any) -> None:
        if id(tensor) not in self._named:
            return
        own, earlier = self._named[id(tensor)][0], self._given.get(id(tensor))
        if earlier and _is_same(tensor, self._other[earlier]):
            return
        self._given.pop(id(tensor), None)
        # Ones and zeros are alike, so those go by their names and their order.
        alike = [name for name in self._changed if _is_same(tensor, self._usual[name])]
        alike = [name for name in alike if name.rpartition(".")[2].startswith("running_") == own.startswith("running_")]
        if name := min(alike, key=lambda name: (name.rpartition(".")[2] != own, name in self.sources), default=None):
            self._given[id(tensor)] = name
            tensor.detach().copy_(self._other[name])


def _is_same(tensor: torch.Tensor, model: torch.Tensor) -> bool:
    """As far as the second one's type can tell. A glance at the corner saves moving most of them."""
    if tensor.shape != model.shape:
        return False
    own, wanted = tensor.detach().flatten(), model.detach().flatten()
    return own[:4].to(wanted).equal(wanted[:4]) and own.to(wanted).equal(wanted)
