"""Watching a kernel's memory: each new tensor is filled with a known byte, and is followed by a guard of such bytes."""

from typing import Any

import torch

from kbisect.instrument import internals
from kbisect.oracle import limits
from kbisect.oracle.layouts import is_strided, span_of
from kbisect.oracle.leaves import narrowest, pytree

NAN_BYTE, FINITE_BYTE = 0xFF, 0x3F  # in every floating-point type, these make a NaN, and a number near 1
STOCK_NAMESPACES = ("aten", "prims", "profiler")
_UNFILLED = ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "empty_permuted")
_FILLED = ("clone", "zeros", "zeros_like", "new_zeros", "ones", "ones_like", "full", "full_like", "new_full")


class CollectiveError(Exception):
    """The call needs other ranks, so one rank cannot run it again by itself."""

    def __init__(self, why: str = "it talks to other ranks") -> None:
        super().__init__(f"{why}, so one rank cannot run it again by itself")


def call_backend(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Calls a custom op's own code for the device, past its backward formula and any dispatch mode."""
    tensors = [each for each in pytree.tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    device = next((each.device.type for each in tensors if not each.is_cpu), "cpu")
    return op.redispatch(internals.DispatchKeySet(getattr(internals.DispatchKey, device.upper())), *args, **kwargs)


class GuardedMemory(internals.WithoutDynamo, internals.DispatchMode):  # type: ignore[misc]
    """A mode that fills and guards new tensors, also those that compiled code makes through torch."""

    def __init__(self, byte: int) -> None:
        super().__init__()
        self.narrowest = torch.float64  # of the types that it has seen
        self._byte, self._room = byte, limits.HELD_BYTES
        self._guarded: list[tuple[torch.Tensor, torch.Tensor, int]] = []  # a tensor, its memory and its guard's byte

    @property
    def overrun(self) -> torch.Tensor | None:
        """The first tensor past whose end something has been written."""
        for tensor, memory, byte in self._guarded:
            is_in_place = tensor.untyped_storage().data_ptr() == memory.data_ptr()
            end = max(span_of(tensor) * tensor.element_size(), len(memory) - limits.GUARD_BYTES)  # it may be resized
            if is_in_place and bool((memory[end:] != byte).any()):
                return tensor
        return None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise CollectiveError
        if func.namespace not in STOCK_NAMESPACES:
            with self:
                return call_backend(func, *args, **(kwargs or {}))
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        if not isinstance(result, torch.Tensor):
            return result
        if result.is_floating_point():
            self.narrowest = narrowest(self.narrowest, result.dtype)
        is_new = name in (*_UNFILLED, *_FILLED) and not internals.schema_of(func).is_mutable
        is_ordinary = is_strided(result) and result.numel() and not (result.is_meta or result.is_quantized)
        return self._guard(result, name in _FILLED) if is_new and is_ordinary else result

    def _guard(self, made: torch.Tensor, is_filled: bool) -> torch.Tensor:
        size = span_of(made) * made.element_size()
        # Guards differ where they can, or a copy that runs on from one to the next would leave no trace.
        byte = self._byte if self._byte == NAN_BYTE else self._byte - len(self._guarded) % 5
        memory = torch.full((size + limits.GUARD_BYTES,), byte, dtype=torch.uint8, device=made.device)
        tensor = made.new_empty(0).set_(memory.untyped_storage(), 0, made.shape, made.stride())
        if is_filled:
            tensor.copy_(made)
        if size <= self._room:
            self._room -= size
            self._guarded.append((tensor, memory, byte))
        return tensor
