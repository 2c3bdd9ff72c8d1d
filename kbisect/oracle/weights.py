"""Finding the reference's weights in a model that a change has fused, split, transposed or renamed.

A weight is found by its values, row by row. A vector's values say little, so it goes where its layer's matrix went.
"""

import math
from collections.abc import Callable, Set
from os.path import commonprefix
from typing import NamedTuple

import torch

from kbisect.model import quirks
from kbisect.oracle.leaves import dense

Weights = dict[str, torch.Tensor]
Print = tuple[tuple[int, ...], torch.Tensor, torch.Tensor]  # a weight's shape, and a hash of each row and each column
_PRIMES = (1_000_003, 15_485_863, 32_452_843, 49_979_687, 67_867_967, 86_028_121, 104_395_301, 122_949_823)


class _Piece(NamedTuple):
    """Some rows of a reference's weight, and where they lie now."""

    rows: torch.Tensor
    holder: str
    is_turned: bool  # they are the holder's columns
    held_at: torch.Tensor


def weights_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def loss_scale_of(optimizer: torch.optim.Optimizer) -> torch.Tensor | None:
    """Returns the scale that is still in the gradients of a fused optimizer, which takes it out itself."""
    return getattr(optimizer, quirks.SCALE_MARK, None)


def print_of(weight: torch.Tensor) -> Print:
    return tuple(weight.shape), _hashes(weight, False), _hashes(weight, True)


class Matching:
    def __init__(self) -> None:
        self.unmatched: list[str] = []
        self._same: set[str] = set()
        self._moved: dict[str, tuple[tuple[int, ...], bool, list[_Piece]]] = {}  # shape, by columns, pieces

    def add(self, expected: dict[str, Print], own: Weights, unused: Set[str] = frozenset()) -> None:
        """Matches more weights, before any update has changed their values. The `unused` ones got no gradient."""
        prints = {name: print_of(weight) for name, weight in own.items() if name not in self._same}
        equal = {name for name in expected if name in prints and _are_equal(prints[name], expected[name])}
        free = {name: each for name, each in prints.items() if name not in equal and name not in unused}
        # A fused weight is often made beside the old ones, which then get no gradient.
        has_new = bool(free.keys() - expected.keys())
        sought = [name for name in expected if name not in equal or (has_new and name in unused)]
        for name in sorted(sought, key=lambda name: len(expected[name][0]) < 2):
            shape = expected[name][0]
            if len(shape) < 2:
                if pieces := self._find_vector(name, expected[name], free):
                    self._moved[name] = (shape, False, pieces)
            elif pieces := _find_rows(expected[name], free, by_columns=False):
                self._moved[name] = (shape, False, pieces)
            elif pieces := _find_rows(expected[name], free, by_columns=True):
                self._moved[name] = (shape, True, pieces)
        holders = {piece.holder for _, _, pieces in self._moved.values() for piece in pieces}
        has_strangers = bool(free.keys() - expected.keys() - holders)
        for name in expected.keys() - self._moved.keys():
            is_there = name in own and own[name].shape == expected[name][0]
            if is_there and not (has_strangers and name in unused):
                self._same.add(name)
            else:
                self.unmatched = sorted([*self.unmatched, name])

    @property
    def has_moved(self) -> bool:
        return bool(self._moved)

    def gathered(self, own: Weights) -> Weights:
        """Returns tensors that are laid out as this model's weights are, in the reference's layout."""
        found = {name: tensor for name, tensor in own.items() if name in self._same}
        for name, (shape, by_columns, pieces) in self._moved.items():
            if all(piece.holder in own for piece in pieces):
                whole = own[pieces[0].holder].new_empty(shape)
                for piece in pieces:
                    _put(whole, by_columns, piece.rows, _rows(own[piece.holder], piece.is_turned)[piece.held_at])
                found[name] = whole
        return found

    def gradients(self, expected: dict[str, Print], weights: Weights, gradients: Weights) -> Weights:
        """Matches the weights that the reference trained, and returns their gradients as it would have them."""
        self.add(expected, weights, unused=weights.keys() - gradients.keys())
        lacking = {name: torch.zeros_like(each) for name, each in weights.items() if name not in gradients}
        return self.gathered({name: dense(each) for name, each in (lacking | gradients).items()})

    def scatter(self, values: Weights, own: Weights) -> None:
        """Writes tensors in the reference's layout into `own`, which is the inverse of `gathered`."""
        for name, value in values.items():
            if name in self._same and name in own:
                own[name].copy_(value)
            _, by_columns, pieces = self._moved.get(name, ((), False, []))
            for piece in (piece for piece in pieces if piece.holder in own):
                _put(own[piece.holder], piece.is_turned, piece.held_at, _rows(value, by_columns)[piece.rows])

    def _find_vector(self, name: str, sought: Print, free: dict[str, Print]) -> list[_Piece]:
        hashes, layer = sought[1], name.rpartition(".")[0]

        def nearest(to: str, fits: Callable[[torch.Tensor], bool]) -> str | None:
            shared = {each: len(commonprefix([each, to])) for each in free if len(free[each][0]) < 2}  # noqa: RUF071
            shared = {each: length for each, length in shared.items() if fits(free[each][1])}
            best = [each for each in shared if shared[each] == max(shared.values())]
            return best[0] if len(best) == 1 else None

        def beside(piece: _Piece) -> _Piece | None:
            length, wanted = len(free[piece.holder][1 + piece.is_turned]), hashes[piece.rows]
            holder = nearest(piece.holder, lambda held: len(held) == length and held[piece.held_at].equal(wanted))
            return piece._replace(holder=holder, is_turned=False) if holder else None

        for other, (shape, by_columns, pieces) in self._moved.items():
            has_its_rows = len(shape) > 1 and shape[:1] == sought[0] and not by_columns
            is_sibling = has_its_rows and other.rpartition(".")[0] == layer
            if is_sibling and len(found := list(filter(None, map(beside, pieces)))) == len(pieces):
                return found
        everything = torch.arange(len(hashes))
        return [_Piece(everything, whole, False, everything)] if (whole := nearest(name, hashes.equal)) else []


def _find_rows(sought: Print, free: dict[str, Print], by_columns: bool) -> list[_Piece]:
    """Returns where a matrix's rows or columns now lie, or nothing unless each is there exactly once."""
    hashes, pieces = sought[2] if by_columns else sought[1], []
    width = math.prod(sought[0]) // max(1, len(hashes))
    for holder, (shape, *both) in free.items():
        for is_turned, held in enumerate(both):
            if len(shape) > 1 and math.prod(shape) == width * len(held) > 0:
                ordered, order = held.sort()
                first, last = (torch.searchsorted(ordered, hashes, right=right) for right in (False, True))
                if (last - first > 1).any():
                    return []
                if len(rows := (last > first).nonzero().squeeze(1)):
                    pieces.append(_Piece(rows, holder, bool(is_turned), order[first[rows]]))
    found = [row for piece in pieces for row in piece.rows.tolist()]
    return pieces if len(found) == len(set(found)) == len(hashes) else []


def _as_matrices(tensor: torch.Tensor, is_turned: bool) -> torch.Tensor:
    matrices = tensor.flatten(1) if tensor.dim() > 3 else tensor if tensor.dim() > 1 else tensor.reshape(-1, 1)
    return matrices.mT if is_turned else matrices


def _rows(tensor: torch.Tensor, is_turned: bool) -> torch.Tensor:
    return _as_matrices(tensor, is_turned).flatten(0, -2)


def _put(tensor: torch.Tensor, is_turned: bool, places: torch.Tensor, values: torch.Tensor) -> None:
    rows = _rows(tensor, is_turned).clone()
    rows[places] = values.to(rows)
    matrices = rows.reshape(_as_matrices(tensor, is_turned).shape)
    tensor.copy_((matrices.mT if is_turned else matrices).reshape(tensor.shape))


def _hashes(weight: torch.Tensor, is_turned: bool) -> torch.Tensor:
    """Returns a hash of each row's first few values, whatever their type."""
    if type(weight.data) is not torch.Tensor or weight.layout != torch.strided:
        return torch.zeros(0, dtype=torch.int64, device="cpu")
    starts = _as_matrices(weight.detach().real, is_turned)[..., : len(_PRIMES)].flatten(0, -2)
    bits = starts.to("cpu", torch.float32).contiguous().view(torch.int32)
    return (bits * torch.tensor(_PRIMES[: bits.shape[1]], dtype=torch.int64, device="cpu")).sum(1)


def _are_equal(first: Print, second: Print) -> bool:
    return first[0] == second[0] and first[1].equal(second[1])
