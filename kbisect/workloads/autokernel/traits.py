"""What `kbisect verify` is told of a model, and what it learns of a workspace."""

from dataclasses import dataclass, field
from typing import Required, TypedDict

from kbisect.model.traits import Traits


class ModelSpec(TypedDict, total=False):
    """By the names of the command's options."""

    model: str
    module: str
    class_name: Required[str]
    pretrained: str
    input_shape: Required[str]
    atol: float
    rtol: float


class WorkspaceKernel(TypedDict):
    kernel_type: str
    rank: int
    path: str
    speedup: float | None  # as AutoKernel measured it, by itself
    name: str
    sites: int


@dataclass(kw_only=True)
class WorkspaceTraits(Traits):
    plans: dict[str, dict[str, str]] = field(default_factory=dict)  # by kernel: each place, and its form there
    kernels: list[WorkspaceKernel] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # listed, but with no file yet
