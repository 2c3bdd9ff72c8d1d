"""Making an unwritten element visible: fresh memory is filled with ones, which is NaN in every floating-point type.

Otherwise `torch.empty` tends to hold zeros or an earlier right answer. This fills the allocators, not the tensors,
so it reaches allocations in C++ and compiled code too, and changes no graph.
"""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from kbisect.oracle.leaves import as_bits

_LIBC = ctypes.CDLL(None)
_M_PERTURB = -6
# glibc fills with the complement of the low byte, and 0 would turn it off.
_FILL_WITH_ONES = 0x100
_SMALL_BLOCK, _SMALL_BLOCKS = 1 << 20, 8
_LEAST_LARGE_BYTES = 256 << 20


@contextmanager
def poisoned_allocations(expected_bytes: int) -> Iterator[None]:
    if torch.cuda.is_initialized():
        _poison_cuda_cache(expected_bytes)
    _perturb(_FILL_WITH_ONES)
    try:
        yield
    finally:
        _perturb(0)


def _perturb(value: int) -> None:
    with suppress(AttributeError):  # not glibc
        _LIBC.mallopt(_M_PERTURB, value)


def _poison_cuda_cache(expected_bytes: int) -> None:
    """Fills and frees blocks of both of torch's pools, large and small, which serve the next allocations."""
    torch.cuda.empty_cache()
    free, _ = torch.cuda.mem_get_info()
    sizes = [min(max(2 * expected_bytes, _LEAST_LARGE_BYTES), free // 4)] + [_SMALL_BLOCK] * _SMALL_BLOCKS
    # The gaps in segments that still hold live tensors would be used first.
    sizes += [
        block["size"]
        for segment in torch.cuda.memory_snapshot()
        for block in segment["blocks"]
        if block["state"] == "inactive" and segment["device"] == torch.cuda.current_device()
    ]
    with suppress(torch.OutOfMemoryError):
        held = [torch.full((size,), 0xFF, dtype=torch.uint8, device="cuda") for size in sorted(sizes)]
        del held


def is_poison(tensor: torch.Tensor) -> torch.Tensor:
    return as_bits(tensor) == -1
