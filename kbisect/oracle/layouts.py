"""Copies that keep how a tensor lies in memory, since that is often what a kernel gets wrong."""

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from kbisect.oracle.leaves import leaves_with_paths, map_tensors

T = TypeVar("T")
_ALIGNMENT = 16  # elements


def exact_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a copy with the same strides, gaps and alignment, and no history."""
    return changed_in_memory(tensor, torch.clone)


def changed_in_memory(tensor: torch.Tensor, change: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Returns a new tensor made by an elementwise change, with the same strides, gaps and alignment."""
    source = tensor.detach()
    if not is_strided(source) or not source.numel():
        return change(source)
    lead = int(source.storage_offset()) % _ALIGNMENT
    memory = change(source.as_strided((lead + span_of(source),), (1,), source.storage_offset() - lead))
    return memory.new_empty(0).set_(memory.untyped_storage(), lead, source.shape, source.stride())


def is_strided(tensor: torch.Tensor) -> bool:
    """Tells whether this is an ordinary tensor, whose elements lie in one block of memory."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    )


def map_aliased(change: Callable[[torch.Tensor], torch.Tensor], value: T) -> T:
    """Applies an elementwise change to each tensor in a value. Views of one memory stay views of one memory."""
    groups: dict[object, dict[int, torch.Tensor]] = defaultdict(dict)
    for _, tensor in leaves_with_paths(value, tensors_only=True):
        if type(tensor) is torch.Tensor and tensor.layout == torch.strided and tensor.numel():
            groups[tensor.untyped_storage().data_ptr(), tensor.dtype, tensor.device][id(tensor)] = tensor
    views: dict[int, torch.Tensor] = {}
    for group in (group for group in groups.values() if len(group) > 1):
        first = min(int(each.storage_offset()) for each in group.values())
        span = max(int(each.storage_offset()) + span_of(each) for each in group.values()) - first
        memory = next(iter(group.values())).detach().as_strided((span,), (1,), first)
        if (changed := change(memory)) is memory:
            views |= group
            continue
        for key, each in group.items():
            offset = changed.storage_offset() + each.storage_offset() - first
            view = changed.as_strided(each.shape, each.stride(), offset)
            views[key] = view.detach().requires_grad_(each.requires_grad)
    return map_tensors(lambda tensor: views[id(tensor)] if id(tensor) in views else change(tensor), value)  # type: ignore[no-any-return]


def span_of(tensor: torch.Tensor) -> int:
    """Returns how many elements of memory lie from a tensor's first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


class Writable(torch.autograd.Function):
    """An exact copy that passes its gradient on. Autograd forbids a write to a leaf, but not to this."""

    @staticmethod
    def forward(context: Any, leaf: torch.Tensor) -> torch.Tensor:
        return exact_copy(leaf)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


def deep_copy(value: T, copy_tensor: Callable[[torch.Tensor], torch.Tensor], known: dict[int, Any]) -> T:
    """Copies a value, also inside objects such as a key-value cache. `known` maps an id to its stand-in."""

    class Copying(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return copy_tensor(args[0]) if func is torch.Tensor.__deepcopy__ else func(*args, **(kwargs or {}))

    with Copying():
        return copy.deepcopy(value, dict(known))


def layout_in_words(tensor: torch.Tensor) -> str:
    """Returns "broadcast", "transposed" or "strided", or "" for a contiguous tensor."""
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return ""
    if any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        return "broadcast"
    return "transposed" if tensor.permute(dims_by_stride(tensor)[::-1]).is_contiguous() else "strided"


def laid_like(values: torch.Tensor, model: torch.Tensor) -> torch.Tensor:
    """Returns `values`, of any shape, with the order of dimensions, the gaps and the broadcasting of `model`."""
    if model.is_contiguous():
        return values.contiguous()
    strides, reach, their_reach = [0] * model.dim(), 1, 1
    for dim in dims_by_stride(model):
        if model.shape[dim] > 1 and not model.stride(dim):
            continue
        has_gap = model.shape[dim] > 1 and model.stride(dim) > their_reach
        strides[dim] = reach * (2 if has_gap else 1)
        reach = strides[dim] * values.shape[dim]
        their_reach = max(their_reach, model.stride(dim) * model.shape[dim]) if model.shape[dim] > 1 else their_reach
    distinct = values[tuple(slice(None if stride else 1) for stride in strides)]
    return values.new_zeros(reach).as_strided(distinct.shape, strides).copy_(distinct).expand(values.shape)


def dims_by_stride(tensor: torch.Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=lambda dim: (tensor.stride(dim), -dim))
