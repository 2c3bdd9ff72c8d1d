"""Making a failing case smaller and simpler, and saying which of its traits the failure depends on.

Like the search, this keeps no state: it reasons from the known outcomes until it lacks one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from kbisect.search.evidence import Need

FAILS, PASSES, OTHER = "fails", "passes", "other"  # OTHER is another failure, or a case that cannot be judged
# Whole numbers can hide a fault at one size and not the next. So sizes are tried on the real values.
MADE_UP = ("values", "parameters")
_LEAST_ROUND_SIZE = 64
T = TypeVar("T")


class Variation(NamedTuple):
    sizes: tuple[int, ...]
    starts: tuple[int, ...]  # where along each axis the kept part begins
    simpler: tuple[str, ...] = ()

    def simplified(self, name: str) -> "Variation":
        return self._replace(simpler=(*self.simpler, name))

    def resized(self, axis: int, size: int, start: int | None = None) -> "Variation":
        sizes, starts = list(self.sizes), list(self.starts)
        sizes[axis], starts[axis] = size, starts[axis] if start is None else start
        return self._replace(sizes=tuple(sizes), starts=tuple(starts))


@dataclass
class Shrinking:
    """The progress of a shrink: the best case so far, what is known of it, and the trial that it lacks."""

    best: Variation
    need: Need | None = None
    facts: list[str] = field(default_factory=list)
    needed: list[str] = field(default_factory=list)  # simplifications with which it passed


def shrink(
    axes: Sequence[tuple[str, int]],
    simplifications: Sequence[str],
    outcome_of: Callable[[Variation], str],
    has_windows: bool,
) -> Shrinking:
    """Shrinks a case that fails. With `has_windows` the axes cut tensors, so it can matter which part is kept."""
    shrinker = _Shrinker(axes, outcome_of, has_windows)
    try:
        for name in simplifications:
            shrinker.simplify(name, keep=name not in MADE_UP)
        shrinker.cut()
        for axis in range(len(axes)):
            shrinker.explain(axis)
        for name in [name for name in simplifications if name in MADE_UP and name not in shrinker.state.needed]:
            shrinker.take(shrinker.state.best.simplified(name))
    except Need as need:
        shrinker.state.need = need
    return shrinker.state


def smallest_sizes(sizes: Sequence[int], outcome_of: Callable[[Variation], str]) -> None:
    """Tries only the cuts of `shrink`, for a caller that keeps the best case itself."""
    _Shrinker([("", size) for size in sizes], outcome_of, has_windows=False).cut()


class _Shrinker:
    def __init__(
        self, axes: Sequence[tuple[str, int]], outcome_of: Callable[[Variation], str], has_windows: bool
    ) -> None:
        self.axes, self._outcome_of, self._has_windows = axes, outcome_of, has_windows
        self.state = Shrinking(Variation(tuple(size for _, size in axes), (0,) * len(axes)))

    def simplify(self, name: str, keep: bool) -> None:
        simpler = self.state.best.simplified(name)
        if self._outcome_of(simpler) == PASSES:
            self.state.needed.append(name)
        elif keep:
            self.take(simpler)

    def cut(self) -> None:
        # Most axes do not matter, and every later step is cheaper without them.
        largest_first = sorted(range(len(self.axes)), key=lambda axis: -self.axes[axis][1])
        for axis in largest_first:
            if self.axes[axis][1] > 1:
                self.take(self.state.best.resized(axis, 1))
        for axis in largest_first:
            self._cut_end(axis)
            if self._has_windows:
                self._cut_front(axis)

    def explain(self, axis: int) -> None:
        best, (name, given) = self.state.best, self.axes[axis]
        seen = {best.sizes[axis]: FAILS}

        def at(size: int) -> str:
            if size not in seen:
                seen[size] = self._outcome_of(best.resized(axis, size))
            return seen[size]

        size, start = best.sizes[axis], best.starts[axis]
        # Where it matters which part is kept, as with a mask, a size passes for what it has cut away.
        if start or (self._has_windows and size > 1 and self._outcome_of(best.resized(axis, size - 1, 1)) == FAILS):
            return
        if size > 1:
            at(size - 1)
        # A size that is round in every way. Only if that passes is there a block size to look for.
        block = max(1 << (given - 1).bit_length(), _LEAST_ROUND_SIZE if self._has_windows else 1)
        if at(block) == PASSES:
            while block > 2 and at(3 * block // 2) == PASSES:
                block //= 2
            for size in (block, 2 * block, 3 * block, block - 1, block + 1, best.sizes[axis] + 2 * block):
                at(size)
        period = self._period(at, best.sizes[axis], given)
        # At a size of 1 there is nothing to mask, to order or to sum, so a pass there shows nothing.
        trivial = 1 if self._has_windows else 0
        has_passed = any(outcome == PASSES and size > trivial for size, outcome in seen.items())
        # If it now passes at the size at which it was caught, the passes come from what else has been cut.
        if has_passed and at(given) != PASSES:
            self.state.facts += _rule(name, seen, block, period)

    def _period(self, at: Callable[[int], str], least: int, given: int) -> int:
        """Returns a power of two at whose steps a failure comes back, with passes between them. Or else 0."""
        if not self._has_windows or least < 2 or at(given + 1) != PASSES:
            return 0
        for period in (1 << power for power in range(1, given.bit_length() + 1)):
            if at(given + period) == at(given + 2 * period) == FAILS and at(given + period // 2) == PASSES:
                for size in (given + 3 * period, given + period + 1, given + 3 * period // 2, given % period or period):
                    at(size)
                return period
        return 0

    def _cut_end(self, axis: int) -> None:
        """Shortens an axis. It tries powers of two and their successors upwards, since larger sizes need not fail."""
        size, below = self.state.best.sizes[axis], 0
        for candidate in sorted({(1 << power) + more for power in range(size.bit_length()) for more in (0, 1)}):
            if candidate >= size or self.take(self.state.best.resized(axis, candidate)):
                break
            if self._outcome_of(self.state.best.resized(axis, candidate)) == PASSES:
                below = candidate
        while below and (size := self.state.best.sizes[axis]) > below + 1:
            middle = (below + size) // 2
            below = below if self.take(self.state.best.resized(axis, middle)) else middle

    def _cut_front(self, axis: int) -> None:
        """Keeps only the last few values of an axis. After `_cut_end`, a value that matters lies there."""
        size, start = self.state.best.sizes[axis], self.state.best.starts[axis]
        for kept in (1, 2, 4, 16):
            if kept >= size or self.take(self.state.best.resized(axis, kept, start + size - kept)):
                return

    def take(self, variation: Variation) -> bool:
        if fails := self._outcome_of(variation) == FAILS:
            self.state.best = variation
        return fails


def _rule(name: str, seen: dict[int, str], block: int, period: int) -> list[str]:
    """Returns a sentence with the sizes that were tried, and a rule for them if every outcome agrees with one."""
    failed, passed = (sorted(size for size in seen if seen[size] == outcome) for outcome in (FAILS, PASSES))
    larger = [size for size in passed if size > failed[0]]
    over = f"over {failed[0] - 1} and " if any(size % block for size in passed if size < failed[0]) else ""
    spares_multiples = all(size % block for size in failed) and not any(size % block for size in larger)
    if len(failed) < 2:
        rule = f"It depends on {name}"
    elif not larger:
        rule = f"Fails when {name} is {failed[0]} or more"
    elif (
        period and len({size % period for size in failed}) == 1 and all((size - failed[0]) % period for size in larger)
    ):
        remainder = f"{failed[0] % period} more than " if failed[0] % period else ""
        rule = f"Fails when {name} is {remainder}a multiple of {period}"
        rule += f", from {failed[0]} on" if any((size - failed[0]) % period == 0 for size in passed) else ""
    elif len(larger) > 1 and len(failed) > 2 and spares_multiples:
        rule = f"Fails when {name} is {over}no multiple of {block}"
    elif len(larger) > 1 and all(size.bit_count() == 1 for size in passed) and all(n.bit_count() > 1 for n in failed):
        rule = f"Fails when {name} is no power of two"
    else:
        rule = f"It depends on {name}"
    tried = (", ".join(map(str, sizes)) for sizes in (failed, passed))
    return ["{}: it failed at {} and passed at {}.".format(rule, *tried)]


def reduce(items: Sequence[T], fails: Callable[[list[T]], bool]) -> list[T]:
    """Returns what is needed of `items`, which must fail. It cuts from the end, as all that follows a fault can go."""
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
