"""Launching a compiled kernel on torch's stream, and the guards that show its stray reads and writes."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kbisect.workloads.cuda.compiler import Binary, compile_source, cuda_core

_SCALARS: dict[str, Any] = {
    "bool": np.bool_,
    "float": np.float32,
    "double": np.float64,
    "__half": np.float16,
    **dict.fromkeys(("char", "signed char"), np.int8),
    "short": np.int16,
    "int": np.int32,
    "long": np.int64,
    "long long": np.int64,
    "unsigned char": np.uint8,
    "unsigned short": np.uint16,
    "unsigned int": np.uint32,
    "unsigned long": np.uint64,
    "unsigned long long": np.uint64,
}
_POINTEES = {
    "float": torch.float32,
    "double": torch.float64,
    "__half": torch.float16,
    "__nv_bfloat16": torch.bfloat16,
    "int": torch.int32,
    "long": torch.int64,
    "long long": torch.int64,
}
_USUAL_SHARED_BYTES = 48 << 10
# Bytes. A multiple of every alignment that a kernel may count on.
_BAND = 1 << 16
_PATTERN = 0x5A
_ARCH_WITHOUT_A_GPU = "sm_90"
_POISON = """
__global__ void poison(int words) {
    extern __shared__ volatile int shared[];
    for (int i = threadIdx.x; i < words; i += blockDim.x) shared[i] = -1;  // NaN in every floating-point type
}
"""


@dataclass(frozen=True)
class Launch:
    """`args` are tensors and numbers, in the order of the kernel's parameters. `shared` is in bytes."""

    grid: int | tuple[int, ...]
    block: int | tuple[int, ...]
    args: Sequence[Any]
    shared: int = 0
    entry: str | None = None  # where the kernel has several; by default the first


def typed_arguments(entry: str, parameters: list[str], args: Sequence[Any]) -> list[Any]:
    """Returns each number in its parameter's type and each tensor as an address. The driver itself checks no types."""
    if len(args) != len(parameters):
        raise TypeError(f"{entry} takes {len(parameters)} arguments ({', '.join(parameters)}), not {len(args)}")
    typed = []
    for place, (kind, value) in enumerate(zip(parameters, args, strict=True), 1):
        if kind.endswith("*"):
            fits = value is None or (torch.is_tensor(value) and _POINTEES.get(kind[:-1], value.dtype) == value.dtype)
        else:
            whole = isinstance(value, int | np.integer) or kind in ("float", "double", "__half")
            fits = kind not in _SCALARS or (whole and not torch.is_tensor(value))
        if not fits:
            given = f"a tensor of {value.dtype}" if torch.is_tensor(value) else repr(value)
            raise TypeError(f"argument {place} of {entry} is a {kind}, and was given {given}")
        if kind.endswith("*"):
            typed.append(0 if value is None else value.data_ptr())
        else:
            typed.append(_SCALARS[kind](value) if kind in _SCALARS else value)
    return typed


def current_arch() -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability()) if torch.cuda.is_available() else _ARCH_WITHOUT_A_GPU


class _CurrentStream:
    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, torch.cuda.current_stream().cuda_stream


def start(binary: Binary, entry: str, launch: Launch) -> None:
    core = cuda_core()
    for place, value in enumerate(launch.args, 1):
        if torch.is_tensor(value) and not value.is_cuda:
            raise TypeError(f"argument {place} of {entry} is on the {value.device}, where a kernel cannot reach it")
    device = core.Device(torch.cuda.current_device())
    device.set_current()
    _, kernel = _loaded(binary.cubin, binary.symbols[entry], device.device_id, launch.shared)
    shape = core.LaunchConfig(grid=launch.grid, block=launch.block, shmem_size=launch.shared)
    arguments = typed_arguments(entry, binary.parameters[entry], launch.args)
    core.launch(device.create_stream(_CurrentStream()), shape, kernel, *arguments)


@functools.lru_cache(maxsize=256)
def _loaded(cubin: bytes, symbol: str, device: int, shared: int) -> tuple[Any, Any]:
    library = cuda_core().ObjectCode.from_cubin(cubin)
    kernel = library.get_kernel(symbol)
    if shared > _USUAL_SHARED_BYTES:
        from cuda.bindings import driver

        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        driver.cuKernelSetAttribute(limit, shared, kernel.handle, device)  # if it is refused, so is the launch
    return library, kernel


def poison_shared_memory() -> None:
    """Fills shared memory with NaN, which the next kernel then meets wherever it reads before it has written."""
    start(*_poison_for(torch.cuda.current_device()))


@functools.cache
def _poison_for(device: int) -> tuple[Binary, str, Launch]:
    card = cuda_core().Device(device).properties
    size = card.max_shared_memory_per_block_optin  # two such blocks do not fit a multiprocessor, so each gets one
    binary = compile_source(_POISON, Path("poison.cu"), ("poison",), current_arch(), {})
    return binary, "poison", Launch(card.multiprocessor_count, 1024, (size // 4,), shared=size)


class StrayWriteError(RuntimeError):
    outputs: object = None  # as the kernel left them


class Guarded:
    """A tensor with a band of known bytes on each side, which shows whether a kernel wrote outside it."""

    def __init__(self, like: torch.Tensor, name: str, is_output: bool, device: torch.device) -> None:
        self.name = name
        size = like.element_size()
        span = like.numel() and 1 + sum((n - 1) * stride for n, stride in zip(like.shape, like.stride(), strict=True))
        self._bytes = torch.full((2 * _BAND + span * size,), _PATTERN, dtype=torch.uint8, device=device)
        values = self._bytes.view(like.dtype)
        self.tensor = values.as_strided(like.shape, like.stride(), _BAND // size)
        if is_output:
            self._bytes[_BAND:-_BAND] = 0xFF  # NaN in every floating-point type, and -1
        else:
            if like.is_floating_point() and size > 1:
                values.fill_(math.inf)  # a stray read shows: neither a maximum nor a product with 0 swallows it
            values[_BAND // size : -_BAND // size] = like.detach().as_strided((span,), (1,))
        self._band = self._bytes[:_BAND].clone()

    @property
    def is_breached(self) -> torch.Tensor:
        """Whether a band has changed, as a tensor on the device, so that all buffers together cost one wait."""
        return ((self._bytes[:_BAND] != self._band) | (self._bytes[-_BAND:] != self._band)).any()

    def complaint(self) -> str:
        size = self.tensor.element_size()
        if (after := (self._bytes[-_BAND:] != self._band).nonzero()).numel():
            return f"it wrote past the end of {self.name}, first at {int(after[0]) // size + 1} beyond its last element"
        before = (self._bytes[:_BAND] != self._band).nonzero()
        return f"it wrote before the start of {self.name}, at index -{(_BAND - 1 - int(before[-1])) // size + 1}"


def check_bands(buffers: list[Guarded], outputs: object) -> None:
    for buffer, is_breached in zip(buffers, torch.stack([each.is_breached for each in buffers]).tolist(), strict=True):
        if is_breached:
            error = StrayWriteError(buffer.complaint())
            error.outputs = outputs
            raise error
