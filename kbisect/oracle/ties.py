"""What near-ties can do to a tensor, measured by deciding them the other way.

A flip changes a few elements or rows outright, and may move all others a little. The first are left out, and only the
second widens the limits. So a row that no tie reaches is judged as strictly as ever.
"""

from typing import NamedTuple

import torch

from kbisect.oracle.tolerance import FEW, Tolerance, error_sizes, relative_errors

_OUTLIER_OVER_MEDIAN, _SHARE_OF_A_ROW = 8.0, 0.25
_ROOM, _ROOM_IF_FEW = 1.5, 4.0
_MOST_UNSURE = 0.5


class Reach(NamedTuple):
    unsure: torch.Tensor  # the elements that say nothing
    rms: float  # how far the others moved
    peak: float

    def joined(self, other: "Reach") -> "Reach":
        return Reach(self.unsure | other.unsure, max(self.rms, other.rms), max(self.peak, other.peak))

    def widened(self, limits: Tolerance) -> Tolerance:
        room = _ROOM_IF_FEW if self.unsure.numel() < FEW else _ROOM
        return limits._replace(rms=limits.rms + room * self.rms, peak=limits.peak + room * self.peak)

    @property
    def leaves_nothing(self) -> bool:
        return self.rms > _MOST_UNSURE or int(self.unsure.sum()) > _MOST_UNSURE * self.unsure.numel()


def reach_in(flipped: object, expected: torch.Tensor, limits: Tolerance | None) -> Reach | None:
    """None if the flips leave this tensor as it was."""
    if not isinstance(flipped, torch.Tensor) or flipped.shape != expected.shape:
        return Reach(torch.ones_like(expected, dtype=torch.bool), 0.0, 0.0)
    flipped = flipped.to(expected.device)
    if limits is None or expected.is_complex():
        return Reach(unequal, 0.0, 0.0) if (unequal := flipped != expected).any() else None
    flipped, expected = (each if each.element_size() > 2 else each.float() for each in (flipped, expected))
    if torch.equal(flipped, expected):
        return None
    errors = relative_errors(flipped, expected, limits.scale)
    unsure = errors > max(_OUTLIER_OVER_MEDIAN * float(errors.median()), limits.peak / 2)
    unsure |= flipped.isfinite() != expected.isfinite()
    if expected.dim() > 1:
        unsure |= unsure.float().mean(-1, keepdim=True) > _SHARE_OF_A_ROW
    return Reach(unsure, *error_sizes(torch.where(unsure, expected, flipped), expected, limits.scale))
