"""Holding a gradient against the slopes of its forward, which are measured by central differences.

Each slope is taken along a random direction, so a few forward passes test all elements at once. Two step sizes give the
noise of the measure, whether that comes from rounding, from curvature or from kinks.
"""

import itertools
import math
from collections.abc import Callable
from enum import Enum, auto
from typing import NamedTuple

import torch

from kbisect.oracle import limits
from kbisect.oracle.layouts import exact_copy
from kbisect.oracle.leaves import at_least_float32
from kbisect.oracle.tolerance import typical_size

# As shares of the input's size. A half type needs the large steps, and a sharp function the small ones.
_STEP_PAIRS = ((2.0**-3, 2.0**-4), (2.0**-5, 2.0**-6), (2.0**-7, 2.0**-8), (2.0**-11, 2.0**-12))
_USUAL_STEP = 2.0**-7
_FIRST_DIRECTIONS, _DIRECTIONS = 3, 8


class Fit(Enum):
    AGREES = auto()
    DIFFERS = auto()
    STAIRCASE = auto()  # the forward jumps, or is flat, so its derivative is not what a backward pass is meant to give
    TOO_NOISY = auto()


class Measured(NamedTuple):
    """How a gradient fits the slopes. The error and the noise are shares of their size."""

    fit: Fit
    error: float = 0.0
    noise: float = 0.0
    step: float = 0.0  # the size at which the noise was least


class Slopes:
    def __init__(
        self,
        loss_of: Callable[[torch.Tensor], float],
        point: torch.Tensor,
        rounding: float,
        leaning: torch.Tensor | None = None,
    ) -> None:
        """`rounding` is that of the loss. With `leaning`, a gradient, all directions go uphill by its signs."""
        self._loss_of, self._point, self._rounding, self._leaning = loss_of, point.detach(), rounding, leaning
        self._rises: dict[tuple[float, int], float] = {}

    def measure(self, gradient: torch.Tensor, allowed: float) -> Measured:
        """Returns how a gradient fits, if it may be off by the share `allowed`."""
        if (error := self._error(gradient, _USUAL_STEP, _FIRST_DIRECTIONS)) <= allowed / 2:
            return Measured(Fit.AGREES, error)
        if (error := self.least_error(gradient)) <= allowed:
            return Measured(Fit.AGREES, error)
        noise, step = min((self._noise(gradient, *pair), pair[1]) for pair in _STEP_PAIRS)
        largest, best = (self._residuals(gradient, each, _DIRECTIONS) for each in (_STEP_PAIRS[0][0], step))
        slope = _rms([self._rise(step, direction) / step for direction in range(_DIRECTIONS)])
        if not slope or _rms([one - other for one, other in zip(largest, best, strict=True)]) > limits.JUMP * slope:
            return Measured(Fit.STAIRCASE if noise <= limits.MOST_SLOPE_NOISE else Fit.TOO_NOISY, error, noise)
        if error > allowed + limits.SLOPE_OVER_NOISE * noise:
            return Measured(Fit.DIFFERS, error, noise, step)
        if noise <= limits.MOST_SLOPE_NOISE:
            return Measured(Fit.AGREES, error, noise)
        return Measured(Fit.TOO_NOISY, error, noise)

    def points(self, step: float) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Returns the two points of each direction between which a slope is taken."""
        return [self._ends(step, direction) for direction in range(_DIRECTIONS)]

    def nearby(self) -> torch.Tensor:
        """Returns a point that is further off than the small steps reach, in a direction of its own."""
        return self._ends(_STEP_PAIRS[1][0], _DIRECTIONS)[0]

    def least_error(self, gradient: torch.Tensor) -> float:
        """Returns the gradient's error at the step size that suits it best."""
        return min(self._error(gradient, step, _DIRECTIONS) for step in itertools.chain(*_STEP_PAIRS))

    def _error(self, gradient: torch.Tensor, step: float, count: int) -> float:
        return self._share(_rms(self._residuals(gradient, step, count)), gradient, step, count)

    def _noise(self, gradient: torch.Tensor, large: float, small: float) -> float:
        pairs = zip(*(self._residuals(gradient, step, _DIRECTIONS) for step in (large, small)), strict=True)
        noise = max(_rms([one - other for one, other in pairs]), self._rounding / small)
        return self._share(noise, gradient, small, _DIRECTIONS)

    def _share(self, amount: float, gradient: torch.Tensor, step: float, count: int) -> float:
        """Returns an amount over the size of the slopes, or of what the gradient says they are if that is larger."""
        rises = [self._rise(step, direction) / step for direction in range(count)]
        said = [rise - residual for rise, residual in zip(rises, self._residuals(gradient, step, count), strict=True)]
        size = max(_rms(rises), _rms(said))
        if not size:  # a step that is lost in rounding shows nothing, unless the gradient is zero too
            return math.inf if gradient.any() else 0.0
        return amount / size if math.isfinite(amount + size) else math.inf

    def _residuals(self, gradient: torch.Tensor, step: float, count: int) -> list[float]:
        """Returns, for each direction, how far the slope is from what the gradient says."""
        residuals = []
        for direction in range(count):
            above, below = self._ends(step, direction)
            moved = at_least_float32(above) - at_least_float32(below)
            said = moved.nan_to_num_(0.0).mul_(gradient).sum(dtype=torch.float64)
            residuals.append((self._rise(step, direction) - float(said)) / step)
        return residuals

    def _rise(self, step: float, direction: int) -> float:
        if (step, direction) not in self._rises:
            above, below = self._ends(step, direction)
            self._rises[step, direction] = self._loss_of(above) - self._loss_of(below)
        return self._rises[step, direction]

    def _ends(self, step: float, direction: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the point, moved a step along a direction and a step against it."""
        point = at_least_float32(self._point)
        generator = torch.Generator(point.device).manual_seed(direction)
        way = torch.randn(point.shape, generator=generator, device=point.device, dtype=point.dtype).clamp_(-3, 3)
        if self._leaning is not None:
            way = way.abs_().mul_(self._leaning.sign())
        # Values of one sign, such as probabilities or decays, must keep it.
        keeps_sign = bool(point.any()) and (bool((point >= 0).all()) or bool((point <= 0).all()))
        way.mul_(point.abs() if keeps_sign else typical_size(point) or 0.1)
        way.masked_fill_(~(point.abs() < limits.MASK_SIZE), 0)
        above, below = (exact_copy(self._point).copy_(point + way * by) for by in (step, -step))
        return above, below


def _rms(values: list[float]) -> float:
    return math.sqrt(sum(value * value for value in values) / len(values))
