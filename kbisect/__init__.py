"""Find the custom kernel or torch.compile flag that broke a PyTorch model."""

import importlib
from typing import TYPE_CHECKING, Any

from kbisect.api import bundle, debug, diff, fuzz, locate, monitor, protect_files, recheck, run
from kbisect.errors import KbisectError, UsageError
from kbisect.model.changes import Env, Flag, Patch, Patcher, Replace, Toggle
from kbisect.model.declaration import Hunt
from kbisect.model.result import Finding, Outcome, Result
from kbisect.model.trial import Status

if TYPE_CHECKING:
    from kbisect.workloads.cuda.kernel import CudaKernel
    from kbisect.workloads.cuda.launch import Launch

__version__ = "0.1.0"

__all__ = [
    "CudaKernel",
    "Env",
    "Finding",
    "Flag",
    "Hunt",
    "KbisectError",
    "Launch",
    "Outcome",
    "Patch",
    "Patcher",
    "Replace",
    "Result",
    "Status",
    "Toggle",
    "UsageError",
    "bundle",
    "debug",
    "diff",
    "fuzz",
    "locate",
    "monitor",
    "protect_files",
    "recheck",
    "run",
]


def __getattr__(name: str) -> Any:
    """Imports `CudaKernel` and `Launch` on demand: they need torch, which the command line and the app never import."""
    if name in ("CudaKernel", "Launch"):
        return getattr(importlib.import_module("kbisect.workloads.cuda.kernel"), name)
    raise AttributeError(f"module 'kbisect' has no attribute {name!r}")
