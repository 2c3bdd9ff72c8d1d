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
