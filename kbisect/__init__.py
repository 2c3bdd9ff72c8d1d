"""Find the custom kernel or torch.compile flag that broke a PyTorch model."""

from kbisect.api import fuzz, run
from kbisect.errors import KbisectError, UsageError
from kbisect.hunt.changes import Env, Flag, Patch, Patcher, Replace, Toggle
from kbisect.hunt.declaration import Hunt
from kbisect.hunt.result import Finding, Outcome, Result
from kbisect.hunt.trial import Status

__version__ = "0.1.0"

__all__ = [
    "Env",
    "Finding",
    "Flag",
    "Hunt",
    "KbisectError",
    "Outcome",
    "Patch",
    "Patcher",
    "Replace",
    "Result",
    "Status",
    "Toggle",
    "UsageError",
    "fuzz",
    "run",
]
