"""Nested outputs as named leaves, and walks over the tensors in nested inputs."""

import copy
import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from enum import Enum
from types import CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from kbisect.errors import UsageError

Leaves = dict[str, Any]  # a tensor, or the text of something that is compared as text

MAX_NESTING = 64
# An object such as a key-value cache is searched this deep for tensors.
_OBJECT_DEPTH = 6
CHUNK = 1 << 23
_ROW = 4093  # a prime, so that the rows of a checksum line up with those of few tensors


def flatten(value: Any, name: str, drains: bool = False) -> Leaves:
    """With `drains`, generators and other iterators are run to their ends."""
    return {leaf_name(name, path): leaf for path, leaf in leaves_with_paths(value, drains=drains)}


def leaf_name(root: str, path: pytree.KeyPath) -> str:
    return root + "".join(map(_step, path))


def _step(key: pytree.KeyEntry) -> str:
    is_word = isinstance(key, pytree.MappingKey) and isinstance(key.key, str) and key.key.isidentifier()
    return f".{key.key}" if is_word else str(key)  # type: ignore[attr-defined]


def leaves_with_paths(
    value: Any, tensors_only: bool = False, opens_objects: bool = True, drains: bool = False
) -> Iterator[tuple[pytree.KeyPath, Any]]:
    """It opens one level at a time, since pytree alone would follow a cycle for ever."""

    def walk(value: Any, parents: tuple[int, ...], objects: int) -> Iterator[tuple[pytree.KeyPath, Any]]:
        if len(parents) > MAX_NESTING:
            raise UsageError(f"An output is nested more than {MAX_NESTING} deep. Pick what to judge with outputs=.")
        if (leaf := _as_leaf(value)) is not None:
            if leaf is value or not (tensors_only or (objects and isinstance(leaf, str))):
                yield (), leaf
        elif id(value) not in parents:
            is_drained = drains and not objects and isinstance(value, Iterator)
            children = _children(list(map(_snapshot, value)) if is_drained else value)
            if children is None and opens_objects and objects < _OBJECT_DEPTH:
                children, objects = _attributes(value), objects + 1
            for key, child in children or []:
                yield from (((key, *path), leaf) for path, leaf in walk(child, (*parents, id(value)), objects))

    return walk(value, (), 0)


def _snapshot(item: Any) -> Any:
    """A stream may fill one buffer again and again."""
    return item.clone() if isinstance(item, torch.Tensor) else item


def _as_leaf(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return None if value.is_nested else value
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc":
        return torch.from_numpy(np.array(value))
    if isinstance(value, float | complex):
        # A Python number nearly always came out of a single-precision tensor.
        return torch.tensor(value, dtype=torch.complex64 if isinstance(value, complex) else torch.float32)
    return repr(value) if value is None or isinstance(value, bool | int | str | bytes | Enum) else None


def _children(value: Any) -> list[tuple[Any, Any]] | None:
    if isinstance(value, Mapping):
        value = dict(value)
    elif isinstance(value, torch.Tensor | list | tuple) and not hasattr(value, "_fields"):
        value = list(value.unbind() if isinstance(value, torch.Tensor) else value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(pytree.GetAttrKey(each.name), getattr(value, each.name)) for each in dataclasses.fields(value)]
    node = pytree.SUPPORTED_NODES.get(pytree._get_node_type(value))
    return node.flatten_with_keys_fn(value)[0] if node and node.flatten_with_keys_fn else None


def _attributes(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, type | ModuleType | torch.nn.Module):
        return []
    held = dict(getattr(value, "__dict__", {}))
    # Slots, and the like in built-in types: a partial's arguments, a method's object, a closure's cells.
    for kind in type(value).__mro__[-2::-1]:
        for name, member in vars(kind).items():
            if isinstance(member, MemberDescriptorType) and name not in ("__globals__", "__builtins__", "__dict__"):
                with suppress(AttributeError):
                    held[name] = member.__get__(value)
    if isinstance(value, CellType):
        with suppress(ValueError):
            held["cell_contents"] = value.cell_contents
    if isinstance(value, FunctionType):
        held["__defaults__"] = value.__defaults__
    return [(pytree.GetAttrKey(key), item) for key, item in held.items()]


def map_tensors(change: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """The same structure with each tensor changed. A tensor that is given twice stays one tensor."""
    return pytree.tree_map(functools.partial(_mapped, change, {}), value)


def _mapped(change: Callable[[torch.Tensor], torch.Tensor], done: dict[int, torch.Tensor], leaf: Any) -> Any:
    inner = functools.partial(pytree.tree_map, functools.partial(_mapped, change, done))
    if isinstance(leaf, torch.Tensor):
        if id(leaf) not in done:
            done[id(leaf)] = change(leaf)
        return done[id(leaf)]
    if isinstance(leaf, MutableMapping):
        (leaf := copy.copy(leaf)).update(inner(dict(leaf)))
    elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
        fields = {each.name: getattr(leaf, each.name) for each in dataclasses.fields(leaf) if each.init}
        return dataclasses.replace(leaf, **inner(fields))
    return leaf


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
    """Cheap enough for gigabytes: a CRC of the wrapping sums of the bits, by row and by column. It is no proof."""
    if not isinstance(leaf, torch.Tensor):
        return str(leaf)
    if leaf.is_meta or not leaf.numel() or type(leaf.data) is not torch.Tensor:
        return f"{leaf.dtype}{tuple(leaf.shape)}"
    leaf = dense(leaf)
    values = flat(leaf).contiguous()
    bits = values.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[values.element_size()])
    rows = bits[: bits.numel() // _ROW * _ROW].view(-1, _ROW)
    sums = torch.cat([rows.sum(0, dtype=bits.dtype), rows.sum(1, dtype=bits.dtype), bits[rows.numel() :]])
    return f"{leaf.dtype}{tuple(leaf.shape)}{leaf.stride()}:{zlib.crc32(sums.cpu().numpy().tobytes())}"
