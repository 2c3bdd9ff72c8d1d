"""Sets of changes as integers, a bit for each change, so that set algebra over thousands is one operation."""

from collections.abc import Iterable


def members(mask: int) -> list[int]:
    return [index for index, digit in enumerate(bin(mask)[:1:-1]) if digit == "1"]


def mask_of(indices: Iterable[int]) -> int:
    mask = 0
    for index in indices:
        mask |= 1 << index
    return mask


def singles(mask: int) -> list[int]:
    """Returns each member as a set of its own, lowest first."""
    return [1 << index for index in members(mask)]


def lowest(mask: int) -> int:
    return mask & -mask


def highest(mask: int) -> int:
    return 1 << mask.bit_length() >> 1


def within(inner: int, outer: int) -> bool:
    return inner & outer == inner
