"""Nested outputs as named leaves, and walks over the tensors in nested inputs."""

import copy
import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
import torch

from kbisect.errors import UsageError

Leaves = dict[str, Any]  # a tensor, or the text of something that is compared as text

MAX_NESTING = 64
# An object such as a key-value cache is searched this deep for tensors.
_OBJECT_DEPTH = 4
CHUNK = 1 << 23
_SAMPLE = 4096


def flatten(value: Any, name: str) -> Leaves:
    return dict(_walk(value, name, (), 0))


def _walk(value: Any, name: str, parents: tuple[int, ...], objects: int) -> Iterator[tuple[str, Any]]:
    if len(parents) > MAX_NESTING:
        raise UsageError(f"{name[:40]}... is nested more than {MAX_NESTING} deep. Pick what to judge with outputs=.")
    if id(value) in parents:
        return
    parents = (*parents, id(value))
    if isinstance(value, torch.Tensor):
        if value.is_nested:
            yield from _walk(list(value.unbind()), name, parents, objects)
        else:
            yield name, value
    elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        yield name, torch.from_numpy(np.array(value))
    elif isinstance(value, Mapping):
        for key, item in value.items():
            step = f".{key}" if isinstance(key, str) and key.isidentifier() else f"[{key!r}]"
            yield from _walk(item, name + step, parents, objects)
    elif isinstance(value, list | tuple):
        fields = getattr(value, "_fields", None)
        for index, item in enumerate(value):
            yield from _walk(item, f"{name}.{fields[index]}" if fields else f"{name}[{index}]", parents, objects)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from _walk(getattr(value, field.name), f"{name}.{field.name}", parents, objects)
    elif isinstance(value, float | complex):
        # A Python number nearly always came out of a single-precision tensor.
        yield name, torch.tensor(value, dtype=torch.complex64 if isinstance(value, complex) else torch.float32)
    elif value is None or isinstance(value, bool | int | str | bytes | Enum):
        yield name, repr(value)
    elif objects < _OBJECT_DEPTH and not isinstance(value, type | ModuleType | torch.nn.Module):
        for key, item in getattr(value, "__dict__", {}).items():
            inside = _walk(item, f"{name}.{key}", parents, objects + 1)
            yield from (leaf for leaf in inside if isinstance(leaf[1], torch.Tensor))


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """The same structure with each tensor changed. A tensor that is given twice stays one tensor."""
    done: dict[int, torch.Tensor] = {}

    def visit(item: Any) -> Any:
        if isinstance(item, torch.Tensor):
            if id(item) not in done:
                done[id(item)] = change(item)
            return done[id(item)]
        if isinstance(item, tuple) and hasattr(item, "_fields"):
            return type(item)(*map(visit, item))
        if type(item) in (list, tuple):
            return type(item)(map(visit, item))
        if isinstance(item, Mapping):
            return {key: visit(entry) for key, entry in item.items()} if type(item) is dict else _rebuilt(item, visit)
        if dataclasses.is_dataclass(item) and not isinstance(item, type):
            fields = [field.name for field in dataclasses.fields(item) if field.init]
            return dataclasses.replace(item, **{field: visit(getattr(item, field)) for field in fields})
        return item

    try:
        return visit(value)
    finally:
        done.clear()  # `visit` refers to itself, and would keep these alive until the collector next ran


def _rebuilt(mapping: Any, visit: Callable[[Any], Any]) -> Any:
    twin = copy.copy(mapping)
    for key, entry in mapping.items():
        twin[key] = visit(entry)
    return twin


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """An ordinary strided tensor with the same values."""
    tensor = tensor.detach()
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    if tensor.is_quantized:
        return tensor.dequantize()
    return (tensor if tensor.layout == torch.strided else tensor.to_dense()).resolve_conj().resolve_neg()


def flat(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)


def checksum(leaf: Any) -> str:
    """Cheap enough for gigabytes: a wrapping sum of all the bits, and a CRC of a sample, which sees order."""
    if not isinstance(leaf, torch.Tensor):
        return str(leaf)
    if leaf.is_meta or not leaf.numel() or type(leaf.data) is not torch.Tensor:
        return f"{leaf.dtype}{tuple(leaf.shape)}"
    leaf = dense(leaf)
    values = flat(leaf).contiguous()
    bits = values.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[values.element_size()])
    sample = bits[:: max(1, bits.numel() // _SAMPLE) | 1].cpu().contiguous().numpy()
    layout = f"{leaf.dtype}{tuple(leaf.shape)}{leaf.stride()}"
    return f"{layout}:{int(bits.sum(dtype=bits.dtype))}:{zlib.crc32(sample.tobytes())}"
