"""Cutting a failing list down until no one item can go: delta debugging, on complements."""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")


def reduce(items: Sequence[T], fails: Callable[[list[T]], bool]) -> list[T]:
    """`items` must fail. The end goes first: in a program, all that follows the fault can."""
    kept, size = list(items), max(1, len(items) // 2)
    while len(kept) > 1:
        before, end = len(kept), len(kept)
        while end > 0:
            start = max(0, end - size)
            if (smaller := kept[:start] + kept[end:]) and fails(smaller):
                kept = smaller
            end = start
        if size == 1 and len(kept) == before:
            break
        size = max(1, min(size, len(kept)) // 2)
    return kept
