"""The kernels that the arguments of `validate` and `mutate` name."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from kbisect.errors import UsageError
from kbisect.execution.importing import import_file
from kbisect.workloads.cuda.kernel import CudaKernel
from kbisect.workloads.cuda.shipped import SHIPPED


def kernels_of(targets: list[str]) -> dict[str, CudaKernel]:
    """A target is a shipped problem, a Python file, or another source for the problem that it is named after."""
    kernels: dict[str, CudaKernel] = {}
    for target in dict.fromkeys(targets) or SHIPPED:
        for name, kernel in _named_by(target):
            if kernels.setdefault(name, kernel) is not kernel:
                raise UsageError(f"Two kernels are called {name}. Give one of them another name=.")
            if not kernel.suites:
                raise UsageError(f"{name} has no inputs. Give it suites={{'odd': lambda: torch.randn(7, 1000)}}.")
    return kernels


def _named_by(target: str) -> list[tuple[str, CudaKernel]]:
    path = Path(target)
    if not path.is_absolute():
        return [(target, CudaKernel.shipped(target))]
    if path.suffix in (".cu", ".cuh"):
        if path.stem not in SHIPPED:
            raise UsageError(
                f"{path.name} needs a launch, a reference and suites. Declare a CudaKernel in a Python file, or "
                f"name it after a shipped problem: {', '.join(SHIPPED)}."
            )
        return [(path.stem, dataclasses.replace(CudaKernel.shipped(path.stem), source=path))]
    found: dict[CudaKernel, str] = {}
    for variable, value in vars(import_file(path)).items():
        held = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else [value]
        for kernel in (each for each in held if isinstance(each, CudaKernel)):
            found.setdefault(kernel, kernel.name or (variable if kernel is value else kernel.__name__))
    if not found:
        raise UsageError(f"{path} defines no kbisect.CudaKernel at module level.")
    return [(name, kernel) for kernel, name in found.items()]
