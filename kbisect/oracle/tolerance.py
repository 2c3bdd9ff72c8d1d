"""How far a tensor may be from the reference: a few times as far as the reference is from float64.

An element's error is its difference over (its own size + the tensor's typical size). Two limits apply: one to the
root mean square, which sees a small error everywhere, and one to the worst element, which a norm would hide.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from kbisect.oracle import limits
from kbisect.oracle.leaves import CHUNK, flat

# Unit roundoffs. Tensor cores cut TF32 inputs short without rounding them.
PRECISIONS = {"tf32": 2.0**-10, "fp16": 2.0**-11, "bf16": 2.0**-8}
_CACHED_CHUNK = 1 << 17  # stays in a core's cache


class Noise(NamedTuple):
    """The reference's own error."""

    rms: float
    peak: float
    is_all_rounding: bool = False  # zero in exact arithmetic, like the gradient of a key's bias


class Tolerance(NamedTuple):
    scale: float  # the tensor's typical size
    rms: float
    peak: float


def roundoff(dtype: torch.dtype) -> float:
    return float(torch.finfo(dtype).eps) / 2


def _floor(dtype: torch.dtype) -> tuple[float, float]:
    """Returns the least limits on the root mean square and the peak, since even a right kernel rounds."""
    unit = roundoff(dtype)
    if unit > roundoff(torch.float32):
        return unit, limits.LEAST_HALF_PEAK * unit
    rms = limits.LEAST_SINGLE_ROUNDINGS * unit if unit == roundoff(torch.float32) else 1e-12
    return rms, limits.PEAK_OVER_RMS * rms


def chunk_pairs(actual: torch.Tensor, expected: torch.Tensor) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """Yields both tensors piece by piece, on the first one's device, wide enough for exact differences."""
    actual, expected = flat(actual), flat(expected)
    wide = torch.float64 if torch.float64 in (actual.dtype, expected.dtype) else torch.float32
    kind = wide if expected.is_floating_point() else torch.int64
    length = _CACHED_CHUNK if actual.is_cpu else CHUNK
    for start in range(0, actual.numel(), length):
        piece = slice(start, start + length)
        yield start, actual[piece].to(kind), expected[piece].to(actual.device).to(kind)


def relative_errors(actual: torch.Tensor, expected: torch.Tensor, scale: float) -> torch.Tensor:
    """Returns each element's error. It is zero where either side is not finite: those places are checked apart."""
    errors = (actual - expected).abs_().div_(expected.abs().add_(scale))
    if errors.sum().isfinite():
        return errors
    return errors.masked_fill_(~(actual.isfinite() & expected.isfinite()), 0).nan_to_num_(0.0, posinf=1e30)


def error_sizes(actual: torch.Tensor, expected: torch.Tensor, scale: float) -> tuple[float, float]:
    """Returns the root mean square and the peak of the errors."""
    squares = peak = 0.0
    for _, got, wanted in chunk_pairs(actual, expected):
        errors = relative_errors(got, wanted, scale)
        squares += float(torch.linalg.vector_norm(errors, dtype=torch.float64)) ** 2
        peak = max(peak, float(errors.max()))
    return math.sqrt(squares / max(1, flat(actual).numel())), peak


def typical_size(tensor: torch.Tensor) -> float:
    values = flat(tensor)
    sample = values[:: max(1, values.numel() // (1 << 20)) | 1]
    norm = float(torch.linalg.vector_norm(sample if sample.dtype == torch.float64 else sample.float()))
    if norm > 1e-15 and (norm < limits.MASK_SIZE or float(sample.abs().max()) < limits.MASK_SIZE):
        return norm / math.sqrt(sample.numel())  # it holds no mask, and nothing infinite
    sample = sample.double().abs()
    sample = sample[sample.isfinite()]
    if not (nonzero := sample[sample > 0]).numel():
        return 0.0
    low = float(nonzero[:: 1 + nonzero.numel() // 1000].quantile(0.1, interpolation="lower"))
    ordinary = sample[sample < max(limits.MASK_SIZE, 1e3 * low)]
    largest = float(ordinary.max())
    return largest * float((ordinary / largest).square().mean().sqrt())


def scale_of(reference: torch.Tensor) -> float:
    return _scale(reference, typical_size(reference))


def measure_noise(reference: torch.Tensor, truth: torch.Tensor, may_drown: bool = False) -> Noise | None:
    """Returns the reference's error, or None if float64 says nothing. A half gradient `may_drown` in its noise."""
    size = typical_size(reference)
    if reference.dtype == truth.dtype and torch.equal(reference.to(truth.device), truth):
        return Noise(0.0, 0.0)
    if typical_size(truth) < 1e-3 * size:
        return Noise(0.0, 0.0, is_all_rounding=True)
    rms, peak = error_sizes(truth, reference, _scale(reference, size))
    return Noise(rms, peak) if rms <= limits.MOST_NOISE or may_drown else None


def is_rounding(noise: Noise, narrowest: torch.dtype, is_gradient: bool) -> bool:
    """Tells whether the reference's measured error is small enough for rounding to be its cause."""
    if narrowest.itemsize >= 4:
        return noise.rms <= limits.MOST_REPEAT_NOISE
    return is_gradient or noise.rms <= limits.MOST_REPEAT_HALF_ROUNDINGS * roundoff(narrowest)


def as_if_in(dtype: torch.dtype, noise: Noise) -> Noise:
    """Returns the noise of a few steps in a half type, if this noise shows that the reference took none in it."""
    unit = roundoff(dtype)
    return Noise(*_floor(dtype)) if noise.rms < unit / 100 and not noise.is_all_rounding else noise


def allowance(
    reference: torch.Tensor, noise: Noise | None, narrowest: torch.dtype, precision: str | None, slack: float
) -> Tolerance:
    size = typical_size(reference)
    scale = _scale(reference, size)
    floor, widest_floor = _floor(reference.dtype), max(_floor(reference.dtype), _floor(narrowest))
    if noise is None:  # by type alone, with room for a deep model's rounding
        rms, peak = (limits.UNCALIBRATED_FACTOR * limit for limit in widest_floor)
    elif noise.is_all_rounding:
        scale, (rms, peak) = size / roundoff(narrowest), (4 * limit for limit in _floor(narrowest))
    else:
        if reference.numel() < limits.FEW:
            floor, noise = widest_floor, Noise(2 * noise.peak, 2 * noise.peak)
        rms_up_to, peak_up_to = limits.SINGLE_FACTOR_UP_TO, limits.PEAK_OVER_RMS * limits.SINGLE_FACTOR_UP_TO
        rms = max(floor[0], limits.HALF_FACTOR * noise.rms, min(limits.SINGLE_FACTOR * noise.rms, rms_up_to))
        peak = max(floor[1], (limits.HALF_FACTOR + 1) * noise.peak, min(limits.SINGLE_FACTOR * noise.peak, peak_up_to))
    if precision:
        # A computation that magnifies the reference's rounding magnifies the coarser rounding as well.
        magnified = max(1.0, noise.rms / (4 * roundoff(narrowest))) if noise else 1.0
        coarse = min(PRECISIONS[precision] * magnified, limits.MOST_NOISE)
        rms, peak = max(rms, coarse), max(peak, limits.PEAK_OVER_RMS * coarse)
    return Tolerance(scale, slack * rms, slack * peak)


def _scale(reference: torch.Tensor, size: float) -> float:
    """Returns the size with a floor: a type's steps stop shrinking at its bottom, and all zeros have no size."""
    return max(size, float(torch.finfo(reference.dtype).tiny), 1e-30) if size else 1e-3


@dataclass
class Calibrated:
    tolerance: Tolerance

    def margin(self, actual: torch.Tensor, expected: torch.Tensor) -> float:
        rms, peak = error_sizes(actual, expected, self.tolerance.scale)
        return max(rms / self.tolerance.rms, peak / self.tolerance.peak)

    def excess(self, actual: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
        """Returns, for each element of two chunks, its error over what one element is allowed."""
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


Rule = Calibrated | Fixed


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
            peaks = (float(chunk.nan_to_num(0, 0, 0).abs().max()) for _, chunk, _ in chunk_pairs(expected, expected))
            return Fixed(max(1.0, 0.05 * max(peaks)), 0.0)
        return Fixed(self.atol or 0.0, self.rtol or 0.0)


class Reach(NamedTuple):
    """How far flipped near-ties move a tensor. A row that no tie reaches is judged as strictly as ever."""

    unsure: torch.Tensor  # the elements or rows that a flip changes outright, which are left out
    rms: float  # how far the others moved, which widens the limits
    peak: float

    def joined(self, other: "Reach") -> "Reach":
        return Reach(self.unsure | other.unsure, max(self.rms, other.rms), max(self.peak, other.peak))

    def widened(self, allowed: Tolerance) -> Tolerance:
        room = limits.TIE_ROOM_IF_FEW if self.unsure.numel() < limits.FEW else limits.TIE_ROOM
        return allowed._replace(rms=allowed.rms + room * self.rms, peak=allowed.peak + room * self.peak)

    @property
    def leaves_nothing(self) -> bool:
        return self.rms > limits.MOST_UNSURE or int(self.unsure.sum()) > limits.MOST_UNSURE * self.unsure.numel()


def reach_in(flipped: object, expected: torch.Tensor, allowed: Tolerance | None) -> Reach | None:
    """Returns how far flipped near-ties have moved a tensor, or None if they leave it as it was."""
    if not isinstance(flipped, torch.Tensor) or flipped.shape != expected.shape:
        return Reach(torch.ones_like(expected, dtype=torch.bool), 0.0, 0.0)
    flipped = flipped.to(expected.device)
    if allowed is None or expected.is_complex():
        return Reach(unequal, 0.0, 0.0) if (unequal := flipped != expected).any() else None
    flipped, expected = (each if each.element_size() > 2 else each.float() for each in (flipped, expected))
    if torch.equal(flipped, expected):
        return None
    errors = relative_errors(flipped, expected, allowed.scale)
    unsure = errors > max(limits.OUTLIER_OVER_MEDIAN * float(errors.median()), allowed.peak / 2)
    unsure |= flipped.isfinite() != expected.isfinite()
    if expected.dim() > 1:
        unsure |= unsure.float().mean(-1, keepdim=True) > limits.SHARE_OF_A_ROW
    return Reach(unsure, *error_sizes(torch.where(unsure, expected, flipped), expected, allowed.scale))
