"""One run of a model, as the oracle sees it."""

import zlib
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from kbisect.oracle.leaves import Leaves, dense

GRADIENT = "gradient of "  # and then the tensor's name
LOSS = "the loss"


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
    autocast: torch.dtype | None = None  # the type of the autocast region that the run has entered
    may_be_skipped: bool = False  # a loss scaler could discard this backward pass or update
    missed_a_tie: bool = True  # it may have decided a near-tie otherwise than the reference did

    @property
    def leaves(self) -> Leaves:
        return self.results | self.gradients

    @property
    def outputs(self) -> dict[str, torch.Tensor]:
        return {
            name: leaf
            for name, leaf in self.results.items()
            if name.startswith("output") and isinstance(leaf, torch.Tensor)
        }

    @property
    def finite_share(self) -> float:
        """Of the floating-point outputs; 1 if there are none."""
        counts = [
            (sum(int(_computable(piece).isfinite().sum()) for piece in leaf.reshape(-1).split(1 << 26)), leaf.numel())
            for leaf in self.outputs.values()
            if is_inexact(leaf)
        ]
        total = sum(size for _, size in counts)
        return sum(finite for finite, _ in counts) / total if total else 1.0


def gradient_of(tensor: torch.Tensor) -> torch.Tensor:
    """Zeros where none has reached it."""
    return dense(torch.zeros_like(tensor) if tensor.grad is None else tensor.grad)


def is_inexact(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def narrowest(*dtypes: torch.dtype) -> torch.dtype:
    """Of those that are computed in. Values are only stored in the 8-bit ones."""
    return max(
        (dtype for dtype in (*dtypes, torch.float64) if dtype.itemsize > 1), key=lambda dtype: torch.finfo(dtype).eps
    )


def _computable(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.element_size() == 1 else tensor


def generator_states() -> list[torch.Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]


def generator_hash() -> str:
    with _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext():
        return "".join(str(zlib.crc32(state.numpy().tobytes())) for state in generator_states())
