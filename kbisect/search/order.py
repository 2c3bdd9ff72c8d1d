"""The line along which the search cuts: likeliest suspects first, the sites of a kernel side by side.

Inside the search, bit i of a set is the i-th change on this line, so a prefix of the line is a mask of low bits.
"""

import math
from collections import Counter
from operator import itemgetter

from kbisect.bits import members
from kbisect.search.model import Problem


class Ranking:
    def __init__(self, problem: Problem) -> None:
        size = self._size = problem.size
        kernels = list(problem.kernels) or [""] * size
        sites = Counter(kernels)
        first_site: dict[str, int] = {}
        for index, kernel in enumerate(kernels):
            first_site.setdefault(kernel, index)

        def rank(index: int) -> tuple[float, int]:
            return -problem.prior.get(index, 1.0), first_site[kernels[index]] if kernels[index] else index

        line = sorted(range(size), key=rank)
        self.kernels = [kernels[index] for index in line]
        # A kernel with many sites is likelier at fault than one flag, but less so than that many flags.
        self.weights = [
            problem.prior.get(index, 1.0) / (math.sqrt(sites[kernels[index]]) if kernels[index] else 1.0)
            for index in line
        ]
        self.total_weight = sum(self.weights)
        self._sites: dict[str, int] = {}
        for position, kernel in enumerate(self.kernels):
            if kernel:
                self._sites[kernel] = self._sites.get(kernel, 0) | 1 << position
        self._unchanged = line == list(range(size))
        if not self._unchanged:
            self._to_line = itemgetter(*line)
            self._from_line = itemgetter(*sorted(range(size), key=line.__getitem__))

    def inward(self, mask: int) -> int:
        return mask if self._unchanged or not mask else int("".join(self._to_line(self._digits(mask)))[::-1], 2)

    def outward(self, mask: int) -> int:
        return mask if self._unchanged or not mask else int("".join(self._from_line(self._digits(mask)))[::-1], 2)

    def siblings(self, change: int) -> int:
        """Returns every site of this change's kernel, itself included."""
        return self._sites.get(self.kernels[change.bit_length() - 1], change)

    def share(self, changes: int) -> float:
        return sum(self.weights[position] for position in members(changes)) / self.total_weight

    def _digits(self, mask: int) -> str:
        return format(mask, f"0{self._size}b")[::-1]
