"""One run of a model, as the oracle sees it."""

from dataclasses import dataclass, field

import torch

from kbisect.oracle.leaves import Leaves


@dataclass
class Observed:
    results: Leaves  # outputs, then inputs and buffers after the call
    gradients: Leaves = field(default_factory=dict)
    before: dict[str, str] = field(default_factory=dict)  # checksums of the weights, inputs and buffers
    overwritten: list[str] = field(default_factory=list)  # those of them that the call changed
    subclassed: list[str] = field(default_factory=list)  # outputs that are no plain tensors
    unsure: Leaves = field(default_factory=dict)  # for an index tensor, the places where it breaks a tie
    narrowest: torch.dtype = torch.float64
    draws: str = ""  # the state of the generators after the call, if it drew random numbers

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
            (sum(int(piece.isfinite().sum()) for piece in leaf.reshape(-1).split(1 << 26)), leaf.numel())
            for leaf in self.outputs.values()
            if is_inexact(leaf)
        ]
        total = sum(size for _, size in counts)
        return sum(finite for finite, _ in counts) / total if total else 1.0


def is_inexact(leaf: object) -> bool:
    return isinstance(leaf, torch.Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def narrowest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
