"""The original code of a module that another has taken the place of, run with the weights of the one that is there."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from kbisect.oracle.weights import Matching, Weights, print_of


class NoTwinError(Exception):
    """The swap cannot be turned off. The message says why."""


class _WithoutDrawingMatrices(TorchFunctionMode):
    """A twin is lent all its weights. To draw its own would take seconds of each trial of a large model."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        filled = kwargs.get("tensor") if "generator" in kwargs else None  # as nn.init passes them on
        return filled if isinstance(filled, nn.Parameter) and filled.dim() > 1 else func(*args, **kwargs)


def built_anew(kind: type, args: tuple[Any, ...], kwargs: dict[str, Any]) -> nn.Module:
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), _WithoutDrawingMatrices():
            return kind(*args, **kwargs)  # type: ignore[no-any-return]
    except Exception as error:
        raise NoTwinError(f"{kind.__name__} cannot be built from the same arguments ({error!r})") from None


@torch.no_grad()
def _offset(old: torch.Tensor, new: torch.Tensor, by_value: bool) -> int:
    """Returns what must be added to a vector to give the old one: 1 for a norm that computes with `1 + weight`.

    A module that was built anew has only its class's first values to go by. If the new one's lie round 0 where the old
    one's start at 1, they have been stored in the other way. Weights that were loaded unconverted have not.
    """
    if old.dim() != 1 or old.shape != new.shape or old.is_meta or new.is_meta or type(new.data) is not torch.Tensor:
        return 0
    differences = old.float().cpu() - new.float().cpu()
    offset = round(float(differences.median()))
    if by_value:
        is_shifted = bool((differences - offset).abs().max() < 0.01 * max(1.0, float(old.abs().max())))
    else:
        is_shifted = bool((old == old[0]).all()) and {float(old[0]), float(old[0]) - offset} == {0.0, 1.0}
    return offset if is_shifted and abs(offset) == 1 else 0


def forward_of(twin: nn.Module, module: nn.Module, by_value: bool) -> Callable[..., Any]:
    """A `forward` for `module`. With `by_value`, the twin has the weights that `module` was made from."""
    if any(part is twin for part in module.modules()):
        return lambda _, *args, **kwargs: twin.forward(*args, **kwargs)
    own: Weights = dict(module.named_parameters())
    # What both have stays one thing, so that a swap inside it has a switch of its own.
    for name in twin._modules.keys() & module._modules.keys():
        twin._modules[name] = module._modules[name]
    shared = set(map(id, own.values()))
    wanted = {name: each for name, each in twin.named_parameters(remove_duplicate=False) if id(each) not in shared}
    matching, like = Matching(), next(iter(own.values()), None)

    def sought(name: str, weight: torch.Tensor) -> torch.Tensor:
        if not by_value and name in own and own[name].shape == weight.shape:
            return own[name]
        return weight if like is None else weight.to(like.dtype)

    with torch.no_grad():
        matching.add({name: print_of(sought(name, each)) for name, each in wanted.items()}, own)
    is_packed = any(type(each.data) is not torch.Tensor or not each.is_floating_point() for each in own.values())
    if matching.unmatched or (wanted and is_packed):
        raise NoTwinError(f"it has no weight like {(matching.unmatched or list(wanted))[0]}")
    offsets = {
        name: offset for name in wanted.keys() & own.keys() if (offset := _offset(wanted[name], own[name], by_value))
    }
    if like is not None:
        twin._apply(lambda each: each if isinstance(each, nn.Parameter) or each.is_meta else each.to(like.device))

    def lend(module: nn.Module) -> None:
        twin.training = module.training
        weights = matching.gathered(dict(module.named_parameters()))
        weights |= {name: weights[name] + offset for name, offset in offsets.items()}
        buffers = dict(module.named_buffers())
        for path, part in twin.named_modules():
            for table, tensors in ((part._parameters, weights), (part._buffers, buffers)):
                table.update({key: tensors[name] for key in table if (name := f"{path}.{key}".lstrip(".")) in tensors})

    def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if matching.has_moved or offsets or not torch.compiler.is_compiling():
            lend(module)
        return twin.forward(*args, **kwargs)

    lend(module)
    return forward
