"""One run of a model as the oracle sees it: its nested inputs and outputs as named leaves."""

import copy
import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from types import CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch

from kbisect.errors import UsageError
from kbisect.instrument import internals
from kbisect.instrument.internals import without_dispatch_modes
from kbisect.model import quirks

Leaves = dict[str, Any]  # a tensor, or the text of something that is compared as text

KeyPath = tuple[Any, ...]
pytree = internals.pytree

MAX_NESTING = 64
# An object such as a key-value cache is searched this deep for tensors.
_OBJECT_DEPTH = 6
CHUNK = 1 << 23
_ROW = 4093  # a prime, so that the rows of a checksum line up with those of few tensors
GRADIENT = "gradient of "  # and then the tensor's name
UPDATED = "updated "  # and then the weight's name
LOSS = "the loss"
ABOUT_THE_SHAPE = ("__get__", "size", "dim", "numel", "stride", "is_contiguous")  # these functions read no value


def flatten(value: Any, name: str, drains: bool = False) -> Leaves:
    """Returns a value's leaves by name. With `drains`, generators and other iterators are run to their ends."""
    return {leaf_name(name, path): leaf for path, leaf in leaves_with_paths(value, drains=drains)}


def named_tensors(value: Any, root: str, opens_objects: bool = False) -> Leaves:
    """Returns the tensors in a value. Objects stay closed: a cache grows, and the next call shows what is in it."""
    found = leaves_with_paths(value, tensors_only=True, opens_objects=opens_objects)
    return {leaf_name(root, path): leaf for path, leaf in found}


def tensors_among(leaves: Leaves) -> Leaves:
    return {name: leaf for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}


def leaf_name(root: str, path: KeyPath) -> str:
    return root + "".join(map(_step, path))


def _step(key: Any) -> str:
    is_word = isinstance(key, pytree.MappingKey) and isinstance(key.key, str) and key.key.isidentifier()
    return f".{key.key}" if is_word else str(key)


def leaves_with_paths(
    value: Any, tensors_only: bool = False, opens_objects: bool = True, drains: bool = False
) -> Iterator[tuple[KeyPath, Any]]:
    """Yields each leaf with its path. It opens one level at a time, since pytree would follow a cycle for ever."""

    def walk(value: Any, parents: tuple[int, ...], objects: int) -> Iterator[tuple[KeyPath, Any]]:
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
    """Copies an item of a stream, which may fill one buffer again and again."""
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
    """Returns the same structure with each tensor changed. A tensor that is given twice stays one tensor."""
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


def map_plain(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    """Does what `map_tensors` does in a tenth of the time, for a value that nests only in lists, tuples and dicts."""
    return _plainly_mapped(change, {}, value)


def _plainly_mapped(change: Callable[[torch.Tensor], Any], done: dict[int, Any], value: Any) -> Any:
    # As a nested function, this would be in a reference cycle, which holds each tensor until the collector runs.
    if isinstance(value, torch.Tensor):
        return done[id(value)] if id(value) in done else done.setdefault(id(value), change(value))
    if isinstance(value, list | tuple):
        items = [_plainly_mapped(change, done, each) for each in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: _plainly_mapped(change, done, each) for key, each in value.items()}
    return value


def local(tensor: torch.Tensor) -> torch.Tensor:
    """Returns this rank's shard of a tensor, in the same memory. One that is not sharded is returned as it is."""
    if type(tensor) is torch.Tensor or not type(tensor).__module__.startswith(quirks.DISTRIBUTED_PACKAGE):
        return tensor
    with torch.no_grad():
        own: Any = tensor.to_local() if quirks.is_sharded(tensor) else tensor  # type: ignore[attr-defined]
        own = own.trigger_wait() if hasattr(own, "trigger_wait") else own  # a collective's result
    return own.detach().requires_grad_(tensor.requires_grad)  # type: ignore[no-any-return]


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """Returns an ordinary strided tensor with the same values."""
    tensor = local(tensor).detach()
    if tensor.is_quantized:
        return tensor.dequantize()
    return (tensor if tensor.layout == torch.strided else tensor.to_dense()).resolve_conj().resolve_neg()


def flat(tensor: torch.Tensor) -> torch.Tensor:
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).reshape(-1)


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.element_size()])


def checksum(leaf: Any) -> str:
    """Returns a CRC of the wrapping sums of the bits, by row and by column: cheap for gigabytes, but no proof."""
    if not isinstance(leaf, torch.Tensor):
        return str(leaf)
    if (leaf := local(leaf)).is_meta or not leaf.numel() or type(leaf.data) is not torch.Tensor:
        return f"{leaf.dtype}{tuple(leaf.shape)}"
    leaf = dense(leaf)
    bits = as_bits(flat(leaf).contiguous())
    rows = bits[: bits.numel() // _ROW * _ROW].view(-1, _ROW)
    sums = torch.cat([rows.sum(0, dtype=bits.dtype), rows.sum(1, dtype=bits.dtype), bits[rows.numel() :]])
    return f"{leaf.dtype}{tuple(leaf.shape)}{leaf.stride()}:{zlib.crc32(sums.cpu().numpy().tobytes())}"


@dataclass
class Observed:
    results: Leaves  # outputs, then inputs and buffers after the call
    gradients: Leaves = field(default_factory=dict)
    before: dict[str, str] = field(default_factory=dict)  # checksums of the weights, inputs and buffers
    overwritten: list[str] = field(default_factory=list)  # those of them that the call changed
    subclassed: list[str] = field(default_factory=list)  # outputs that are no plain tensors
    narrowest: torch.dtype = torch.float64
    draws: str = ""  # the state of the generators after the call, if it drew random numbers
    prints: dict[str, Any] = field(default_factory=dict)  # to find each weight by, should a change move it
    batch: dict[str, str] = field(default_factory=dict)  # checksums of the inputs of a call in a script
    is_new_batch: bool = False  # those inputs are data, and owe nothing to an earlier call
    settings: dict[str, float | str] = field(default_factory=dict)  # of the precision or the optimizer
    weights: dict[str, tuple[int, float, float]] = field(default_factory=dict)  # sums of them, at a model's first call
    samples: dict[str, dict[Any, float]] = field(default_factory=dict)  # what a call in training adds to its step's
    shards: dict[str, Any] = field(default_factory=dict)  # before an update: which part of each weight this rank has
    placements: dict[str, str] = field(default_factory=dict)  # how each sharded tensor is dealt out, in words
    autocast: torch.dtype | None = None  # the type of the autocast region that the run has entered
    folds: int = 0  # where there is no room for the tensors whole, how many of their elements go into one sum
    may_be_skipped: bool = False  # a loss scaler could discard this backward pass or update
    missed_a_tie: bool = True  # it may have decided a near-tie otherwise than the reference did

    @property
    def leaves(self) -> Leaves:
        return self.results | self.gradients

    def leaf(self, name: str) -> Any:
        return self.gradients[name] if name in self.gradients else self.results[name]

    @property
    def outputs(self) -> dict[str, torch.Tensor]:
        return {name: leaf for name, leaf in tensors_among(self.results).items() if name.startswith("output")}

    @property
    def finite_share(self) -> float:
        """The share of the floating-point outputs' elements that are finite, or 1 if there are none."""
        floats = list(filter(is_inexact, self.outputs.values()))
        pieces = (piece for leaf in floats for piece in leaf.reshape(-1).split(1 << 26))
        total = sum(leaf.numel() for leaf in floats)
        return sum(int(computable(piece).isfinite().sum()) for piece in pieces) / total if total else 1.0


def is_inexact(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def narrowest(*dtypes: torch.dtype) -> torch.dtype:
    """Returns the least precise of these types. The 8-bit ones do not count, since values are only stored in them."""
    computed_in = (dtype for dtype in (*dtypes, torch.float64) if dtype.itemsize > 1)
    return max(computed_in, key=lambda dtype: torch.finfo(dtype).eps)


def at_least_float32(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)) if tensor.is_floating_point() else tensor


def computable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.element_size() == 1 else tensor


def are_finite(tensors: Iterable[torch.Tensor]) -> bool:
    """Tells whether no tensor holds a NaN or an Inf. Their sums mostly show that, after one wait for each device."""
    floats = [computable(flat(each) if each.is_complex() else each) for each in tensors if is_inexact(each)]
    sums: dict[object, list[torch.Tensor]] = {}
    for each in floats:
        sums.setdefault((each.device, each.dtype), []).append(each.sum())
    if all(torch.stack(each).isfinite().all() for each in sums.values()):
        return True
    return all(each.isfinite().all() for each in floats)  # finite values may add up to an Inf


def generator_states() -> list[torch.Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]


def generator_hash() -> str:
    with without_dispatch_modes():
        return "".join(str(zlib.crc32(state.numpy().tobytes())) for state in generator_states())
