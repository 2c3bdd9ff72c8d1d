"""A captured call with other sizes, simpler values, or a plain layout."""

import inspect
import math
import zlib
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kbisect.execution.calls import Call
from kbisect.oracle.layouts import deep_copy, laid_like
from kbisect.oracle.leaves import map_tensors
from kbisect.oracle.observed import is_inexact
from kbisect.oracle.tolerance import MASK_SIZE
from kbisect.search.shrink import Variation

Place = tuple[str, int]  # a tensor's name, and one of its dimensions
_MOST_PLACES_TO_PROBE = 24
_ABOUT_THE_SHAPE = ("__get__", "size", "dim", "numel", "stride", "is_contiguous")


@dataclass
class Axis:
    """Dimensions that must keep one size."""

    name: str
    size: int
    places: list[Place]
    is_named: bool = True  # by any equal number among the arguments or the module's attributes


def axes_of(call: Call) -> list[Axis]:
    """Equal sizes go together, but for those that the original lets differ."""
    tensors, alike = call.tensors, defaultdict(list)
    for name, tensor in tensors.items():
        for dim, size in enumerate(tensor.shape):
            if size > 1:
                alike[size].append((name, dim))

    def axis(size: int, places: list[Place], is_named: bool) -> Axis:
        name, dim = places[0]
        words = "the last dimension" if dim == tensors[name].dim() - 1 else f"dimension {dim}"
        return Axis(
            words if name == next(iter(tensors)) else f"{words} of {call.names.get(name, name)}", size, places, is_named
        )

    axes = []
    for size, places in alike.items():
        # From 2 to 1 anything broadcasts.
        may_split = size > 2 and 1 < len(places) <= _MOST_PLACES_TO_PROBE
        # Queries and keys may differ in length as far as the original goes, although this model's never do.
        groups = defaultdict(list)
        for name, dim in places:
            is_batched = name.startswith("input") and tensors[name].dim() > 2
            groups[tensors[name].dim() if is_batched else name, dim].append((name, dim))
        free = [group for group in groups.values() if may_split and _runs_with_one_less(call, group)]
        tied = [place for group in groups.values() if group not in free for place in group]
        # A number that only happens to be equal, such as a stride of 2 beside a batch of 2, must stay.
        is_named = any(not name.startswith("input") for name, _ in tied) or not _runs_with_one_less(call, tied)
        axes += [axis(size, group, False) for group in free] + ([axis(size, tied, is_named)] if tied else [])
    return axes


def read_by_one_side(call: Call, may_run: bool) -> str:
    """Returns a mask, an index or a length that only the original reads, or only the replacement; or else "".

    The other side then has the same fact in another form, as a window's width says what a mask does. A variation would
    make the two disagree, and a right kernel would fail on it. Without `may_run`, only the signatures are looked at.
    """
    declared = [_parameters_of(call.bound(each)) for each in (call.original, call.replacement)]
    for name, value in call.kwargs.items():
        if type(value) is int and all(declared) and (name in declared[0]) != (name in declared[1]):
            return name
    structural = {name for name, each in call.tensors.items() if name.startswith("input") and _is_structural(each)}
    if not (may_run and structural):
        return ""
    unshared = _read_by(call, call.original) ^ _read_by(call, call.replacement)
    return next((call.names.get(name, name) for name in sorted(unshared & structural)), "")


def _parameters_of(function: Callable[..., Any]) -> set[str]:
    with suppress(TypeError, ValueError):
        parameters = inspect.signature(function).parameters.values()
        return {each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    return set()


def _is_structural(tensor: torch.Tensor) -> bool:
    return not is_inexact(tensor) or (tensor.is_floating_point() and bool((tensor.float() <= -MASK_SIZE).any()))


class _Reads(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in _ABOUT_THE_SHAPE:
            self.ids.update(map(id, tree_leaves((args, kwargs))))
        return func(*args, **(kwargs or {}))


def _read_by(call: Call, function: Callable[..., Any]) -> set[str]:
    """Returns the names of the inputs whose values a function uses."""
    with replace(call, backward=False).copy() as instance:
        autocast = torch.autocast(instance.device_type, call.autocast, enabled=bool(call.autocast))
        with torch.no_grad(), autocast, _Reads() as reads, suppress(Exception):
            call.bound(function)(*instance.args, **instance.kwargs)
    return {name for name, each in instance.inputs.items() if id(each) in reads.ids}


def _runs_with_one_less(call: Call, places: list[Place]) -> bool:
    """On the meta device, where only shapes are checked and nothing can go wrong."""
    known: dict[int, Any] = {}
    for name, tensor in call.tensors.items():
        shape = [size - ((name, dim) in places) for dim, size in enumerate(tensor.shape)]
        known[id(tensor)] = torch.empty(shape, dtype=tensor.dtype, device="meta")
    try:
        module, args, kwargs = deep_copy((call.module, call.args, call.kwargs), lambda x: x.detach().to("meta"), known)
        with torch.no_grad():
            replace(call, module=module).bound(call.original)(*args, **kwargs)
    except Exception:
        return False
    return True


def vary(call: Call, axes: list[Axis], variation: Variation) -> None:
    """It changes the call and its module."""
    sizes = variation.sizes or [axis.size for axis in axes]
    starts = variation.starts or [0] * len(axes)
    windows = {
        place: (start, size)
        for axis, start, size in zip(axes, starts, sizes, strict=True)
        if (start, size) != (0, axis.size)
        for place in axis.places
    }
    names = {id(tensor): name for name, tensor in reversed(call.tensors.items())}
    simpler = set(variation.simpler)

    def varied(tensor: torch.Tensor) -> torch.Tensor:
        name = names.get(id(tensor), "")
        values = given = tensor.detach()
        for dim, length in enumerate(tensor.shape):
            if window := windows.get((name, dim)):  # past its end, the tensor repeats itself
                values = values.index_select(dim, (window[0] + torch.arange(window[1], device=tensor.device)) % length)
        is_input = name.startswith("input")
        group = "values" if is_input else "parameters" if isinstance(tensor, torch.nn.Parameter) else ""
        if tensor.is_floating_point() and group in simpler:
            values = _whole_numbers(values, name)
        elif is_input and "indices" in simpler and tensor.dtype in (torch.int32, torch.int64):
            values = torch.zeros_like(values)
        if is_input and "layout" in simpler:
            return values.contiguous()
        return values if values is given else laid_like(values, given)

    def renamed(value: Any) -> Any:
        if type(value) in (tuple, list, torch.Size):
            return type(value)([renamed(item) for item in value])
        return new_sizes.get(value, value) if type(value) is int else value

    new_sizes = {axis.size: size for axis, size in zip(axes, sizes, strict=True) if axis.is_named}
    args, kwargs = map_tensors(_keeping_gradient(varied), (call.args, call.kwargs))
    call.args, call.kwargs = renamed(args), {key: renamed(value) for key, value in kwargs.items()}
    if call.module is not None:
        for tensor in (*call.module.parameters(), *call.module.buffers()):
            tensor.grad, tensor.data = None, varied(tensor)
        for part in call.module.modules():
            vars(part).update({key: renamed(value) for key, value in vars(part).items()})


def _keeping_gradient(change: Callable[[torch.Tensor], torch.Tensor]) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda tensor: change(tensor).detach().requires_grad_(tensor.requires_grad)


def _whole_numbers(like: torch.Tensor, name: str) -> torch.Tensor:
    """From -5 to 6 without 0, and no two neighbours alike, so that no row is degenerate."""
    steps = (torch.arange(math.prod(like.shape), device=like.device) * 7 + zlib.crc32(name.encode()) % 11) % 11 - 5
    return steps.masked_fill(steps == 0, 6).to(like.dtype).view(like.shape)
