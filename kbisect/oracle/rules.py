"""Rules for the finite values of a floating-point tensor. A margin above 1 fails."""

from dataclasses import dataclass
from typing import Protocol

import torch

from kbisect.oracle.tolerance import Tolerance, chunk_pairs, error_sizes, relative_errors


class Rule(Protocol):
    def margin(self, actual: torch.Tensor, expected: torch.Tensor) -> float: ...

    def excess(self, actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        """For each element of two chunks, its error over what one element is allowed."""
        ...


@dataclass
class Calibrated:
    tolerance: Tolerance

    def margin(self, actual: torch.Tensor, expected: torch.Tensor) -> float:
        rms, peak = error_sizes(actual, expected, self.tolerance.scale)
        return max(rms / self.tolerance.rms, peak / self.tolerance.peak)

    def excess(self, actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        return relative_errors(actual, expected, self.tolerance.scale) / self.tolerance.peak


@dataclass
class Fixed:
    """The rule of `torch.allclose`."""

    atol: float
    rtol: float

    def margin(self, actual: torch.Tensor, expected: torch.Tensor) -> float:
        return max(float(self.excess(got, wanted).max()) for _, got, wanted in chunk_pairs(actual, expected))

    def excess(self, actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        return ((actual - expected).abs() / (self.atol + self.rtol * expected.abs())).nan_to_num(0.0, posinf=1e30)


@dataclass(frozen=True)
class Criteria:
    """Which rule a hunt asks for."""

    oracle: str = "calibrated"  # or another tool's: kernelbench, autokernel, loose
    atol: float | None = None
    rtol: float | None = None
    precision: str | None = None  # allow this much error: tf32, bf16 or fp16
    is_repeat: bool = False  # of the reference itself, so that only rounding may be put down to the calibration
    allows_autocast: bool = False  # a kernel may compute in the autocast type where the original stayed in float32
    at_its_least: bool = False  # as if the reference were exact. No calibration gives narrower limits
    slack: float = 1.0
    explains: bool = True  # saying where a tensor is wrong takes longer than seeing that it is
    inputs_may_stay: bool = False  # a rewrite need not repeat the reference's writes to its inputs and buffers

    @property
    def is_calibrated(self) -> bool:
        return self.oracle == "calibrated" and self.atol is None and self.rtol is None

    def fixed_rule(self, expected: torch.Tensor) -> Fixed:
        is_half = expected.dtype in (torch.float16, torch.bfloat16)
        if self.oracle == "kernelbench":
            return Fixed(*[1e-2 if is_half or self.precision else 1e-4] * 2)
        if self.oracle == "autokernel":
            return Fixed(*[{torch.float16: 1e-3, torch.bfloat16: 2e-3}.get(expected.dtype, 1e-5)] * 2)
        if self.oracle == "loose":
            peak = max(
                float(wanted.nan_to_num(0, 0, 0).abs().max()) for _, wanted, _ in chunk_pairs(expected, expected)
            )
            return Fixed(max(1.0, 0.05 * peak), 0.0)
        return Fixed(self.atol or 0.0, self.rtol or 0.0)
