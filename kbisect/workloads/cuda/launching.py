"""One launch of a compiled kernel, on torch's tensors and torch's current stream."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from kbisect.workloads.cuda.compiler import Binary, cuda_core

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


@dataclass(frozen=True)
class Launch:
    """`args` are tensors and numbers, in the order of the kernel's parameters. `shared` is in bytes."""

    grid: int | tuple[int, ...]
    block: int | tuple[int, ...]
    args: Sequence[Any]
    shared: int = 0
    entry: str | None = None  # where the kernel has several; by default the first


def typed_arguments(entry: str, parameters: list[str], args: Sequence[Any]) -> list[Any]:
    """Each number in its parameter's type, and each tensor as an address. The driver would take any bytes."""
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
