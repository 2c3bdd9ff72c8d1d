"""How far a tensor may be from the reference: a few times as far as the reference is from float64.

An element's error is its difference over (its own size + the tensor's typical size). Two limits apply: one to the
root mean square, which sees a small error everywhere, and one to the worst element, which a norm would hide.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from kbisect.oracle.leaves import CHUNK, flat

# Kernels for half types accumulate in float32, so honest ones differ by little more than their last rounding. In
# float32 the order of a long sum matters, and a sequential one is tens of times worse than torch's pairwise one.
_HALF_FACTOR, _SINGLE_FACTOR = 3.0, 32.0
_SINGLE_FACTOR_UP_TO = 5e-5
_PEAK_OVER_RMS = 8.0
_UNCALIBRATED_FACTOR = 8.0
# Unit roundoffs. Tensor cores cut TF32 inputs short without rounding them.
PRECISIONS = {"tf32": 2.0**-10, "fp16": 2.0**-11, "bf16": 2.0**-8}
# The reference's own error on a few elements can be tiny by luck.
FEW = 64
# Masks such as -10000 are not the tensor's typical size.
MASK_SIZE = 9e3
# Further than this from float64, the two runs did not compute the same thing.
_MOST_NOISE = 0.15
# Two runs of one model differ where atomics or the choice of an algorithm do, and a deep model magnifies that.
# Past this much, or this many roundings of a half type, something random has been left unseeded.
_MOST_ROUNDING, _MOST_HALF_ROUNDINGS = 2e-3, 16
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
    """Where the reference is exact, an honest kernel still rounds."""
    unit = roundoff(dtype)
    if unit > roundoff(torch.float32):
        return unit, 6 * unit
    rms = 128 * unit if unit == roundoff(torch.float32) else 1e-12
    return rms, _PEAK_OVER_RMS * rms


def chunk_pairs(actual: torch.Tensor, expected: torch.Tensor) -> Iterator[tuple[int, torch.Tensor, torch.Tensor]]:
    """Both tensors piece by piece, on the first one's device, wide enough for exact differences."""
    actual, expected = flat(actual), flat(expected)
    wide = torch.float64 if torch.float64 in (actual.dtype, expected.dtype) else torch.float32
    kind = wide if expected.is_floating_point() else torch.int64
    length = _CACHED_CHUNK if actual.is_cpu else CHUNK
    for start in range(0, actual.numel(), length):
        piece = slice(start, start + length)
        yield start, actual[piece].to(kind), expected[piece].to(actual.device).to(kind)


def relative_errors(actual: torch.Tensor, expected: torch.Tensor, scale: float) -> torch.Tensor:
    """Zero where either side is not finite: those places are checked apart."""
    errors = (actual - expected).abs_().div_(expected.abs().add_(scale))
    if errors.sum().isfinite():
        return errors
    return errors.masked_fill_(~(actual.isfinite() & expected.isfinite()), 0).nan_to_num_(0.0, posinf=1e30)


def error_sizes(actual: torch.Tensor, expected: torch.Tensor, scale: float) -> tuple[float, float]:
    """The root mean square and the peak of the errors."""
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
    if norm > 1e-15 and (norm < MASK_SIZE or float(sample.abs().max()) < MASK_SIZE):  # no mask, and nothing infinite
        return norm / math.sqrt(sample.numel())
    sample = sample.double().abs()
    sample = sample[sample.isfinite()]
    if not (nonzero := sample[sample > 0]).numel():
        return 0.0
    low = float(nonzero[:: 1 + nonzero.numel() // 1000].quantile(0.1, interpolation="lower"))
    ordinary = sample[sample < max(MASK_SIZE, 1e3 * low)]
    largest = float(ordinary.max())
    return largest * float((ordinary / largest).square().mean().sqrt())


def scale_of(reference: torch.Tensor) -> float:
    return max(size := typical_size(reference), _least_scale(reference, size))


def measure_noise(reference: torch.Tensor, truth: torch.Tensor, may_drown: bool = False) -> Noise | None:
    """None where the float64 run says nothing about this tensor. A gradient in a half type `may_drown` in its noise."""
    size = typical_size(reference)
    if reference.dtype == truth.dtype and torch.equal(reference.to(truth.device), truth):
        return Noise(0.0, 0.0)
    if typical_size(truth) < 1e-3 * size:
        return Noise(0.0, 0.0, is_all_rounding=True)
    rms, peak = error_sizes(truth, reference, max(size, _least_scale(reference, size)))
    return Noise(rms, peak) if rms <= _MOST_NOISE or may_drown else None


def is_rounding(noise: Noise, narrowest: torch.dtype, is_gradient: bool) -> bool:
    """Whether the reference's measured error is small enough for rounding to be its cause."""
    if narrowest.itemsize >= 4:
        return noise.rms <= _MOST_ROUNDING
    return is_gradient or noise.rms <= _MOST_HALF_ROUNDINGS * roundoff(narrowest)


def as_if_in(dtype: torch.dtype, noise: Noise) -> Noise:
    """Returns the noise of a few steps in a half type, if this noise shows that the reference took none in it."""
    unit = roundoff(dtype)
    return Noise(unit, 6 * unit) if noise.rms < unit / 100 and not noise.is_all_rounding else noise


def allowance(
    reference: torch.Tensor, noise: Noise | None, narrowest: torch.dtype, precision: str | None, slack: float
) -> Tolerance:
    size = typical_size(reference)
    scale = max(size, _least_scale(reference, size))
    floor, widest_floor = _floor(reference.dtype), max(_floor(reference.dtype), _floor(narrowest))
    if noise is None:  # by type alone, with room for a deep model's rounding
        rms, peak = (_UNCALIBRATED_FACTOR * limit for limit in widest_floor)
    elif noise.is_all_rounding:
        scale, (rms, peak) = size / roundoff(narrowest), (4 * limit for limit in _floor(narrowest))
    else:
        if reference.numel() < FEW:
            floor, noise = widest_floor, Noise(2 * noise.peak, 2 * noise.peak)
        rms = max(floor[0], _HALF_FACTOR * noise.rms, min(_SINGLE_FACTOR * noise.rms, _SINGLE_FACTOR_UP_TO))
        peak_up_to = _PEAK_OVER_RMS * _SINGLE_FACTOR_UP_TO
        peak = max(floor[1], (_HALF_FACTOR + 1) * noise.peak, min(_SINGLE_FACTOR * noise.peak, peak_up_to))
    if precision:
        # A computation that magnifies the reference's rounding magnifies the coarser rounding as well.
        magnified = max(1.0, noise.rms / (4 * roundoff(narrowest))) if noise else 1.0
        coarse = min(PRECISIONS[precision] * magnified, _MOST_NOISE)
        rms, peak = max(rms, coarse), max(peak, _PEAK_OVER_RMS * coarse)
    return Tolerance(scale, slack * rms, slack * peak)


def _least_scale(reference: torch.Tensor, size: float) -> float:
    """Near the bottom of a type's range its steps stop shrinking. An all-zero tensor has no size of its own."""
    return max(float(torch.finfo(reference.dtype).tiny), 1e-30) if size else 1e-3
