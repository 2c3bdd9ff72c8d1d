"""Ops that turn a rounding error into a jump: rankings, thresholds, coarse casts, and kinks in a gradient.

These ops are met in the dispatcher, below autograd, so how a model spells them does not matter and no graph changes.
"""

import functools
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal

import torch

from kbisect.instrument import internals
from kbisect.instrument.internals import untraced
from kbisect.oracle import limits
from kbisect.oracle.layouts import is_strided

Kind = Literal["ranking", "threshold", "kink", "pooling"]
_COMPARISONS = [f"{name}.{other}" for name in ("lt", "le", "gt", "ge") for other in ("Scalar", "Tensor")]
_ROUNDINGS = [f"{name}{in_place}" for name in ("round", "floor", "ceil", "trunc", "sign") for in_place in ("", "_")]
# The inputs at which each op's slope changes, apart from the bounds that it is given.
_KINKS = {"relu": [0], "leaky_relu": [0], "abs": [0], "hardtanh": [-1, 1], "hardswish": [-3, 3], "hardsigmoid": [-3, 3]}
_KINKS |= {name: [] for name in ("clamp", "clamp_min", "clamp_max", "threshold")}
_OPS: dict[Kind, list[str]] = {
    # torch.multinomial ends in argmax.out.
    "ranking": ["argmax", "argmax.out", "argmin", "max.dim", "min.dim", "topk", "sort.stable"],
    "threshold": [*_COMPARISONS, *_ROUNDINGS, "round.decimals", "bucketize.Tensor", "copy_"],
    "kink": [f"{name}{in_place}" for name in _KINKS for in_place in ("", "_")],
    "pooling": ["max_pool2d_with_indices", "max_pool3d_with_indices", "adaptive_max_pool2d"],
}
_NAMES = {name.partition(".")[0] for names in _OPS.values() for name in names}
_BELOW = internals.dispatch_keys_after(internals.DispatchKey.BackendSelect)


@dataclass
class Choice:
    """One call of an op that a rounding error could flip."""

    op: Any
    kind: Kind
    keys: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    places: list[int]  # of the arguments that decide it

    @property
    def name(self) -> str:
        return "a cast" if self.op is torch.ops.aten.copy_.default else _base_name(self.op).rstrip("_")

    @property
    def operands(self) -> list[torch.Tensor]:
        return [self.args[place] for place in self.places]

    @property
    def only_moves_gradients(self) -> bool:
        return self.kind in ("kink", "pooling")

    def decide(self, deciding: list[torch.Tensor] | None = None) -> Any:
        """Runs the op, with its choice made on `deciding` if given. Values that it only passes on stay its own."""
        args, own = list(self.args), self.operands[0]
        for place, values in zip(self.places, deciding or [], strict=False):
            if self.kind == "kink":
                values = torch.where(self.outcome(values) != self.outcome(own), values, own)
            is_overwritten = place == 0 and _base_name(self.op).endswith("_")
            args[place] = own.copy_(values) if is_overwritten else values
        result = self.op.redispatch(self.keys, *args, **self.kwargs)
        if deciding is None or not isinstance(result, tuple):
            return result
        indices = result[1]
        if self.kind == "pooling":  # its indices count along the flattened plane
            first = -3 if "3d" in self.name else -2
            picked = own.flatten(first).gather(-1, indices.flatten(first)).view(indices.shape)
            return torch.empty_like(result[0], dtype=own.dtype).copy_(picked), indices
        dim = self._given["dim"]
        kept = indices if indices.dim() == own.dim() else indices.unsqueeze(dim)
        return own.gather(dim, kept).view(indices.shape), indices

    def outcome(self, values: torch.Tensor, *others: torch.Tensor) -> torch.Tensor:
        """Returns what the op would choose for these operands."""
        if self.kind == "kink":
            bounds = [*_KINKS[self.name], *(each for each in self.args[1:] if isinstance(each, int | float))]
            sides = ((values > bound).char() + (values >= bound) for bound in bounds)
            return sum(sides, torch.zeros_like(values, dtype=torch.int8))
        args, kwargs = list(self.args), dict(self.kwargs)
        for place, operand in zip(self.places, (values, *others), strict=True):
            args[place] = operand
        if _base_name(self.op).endswith("_"):
            args[0] = args[0].clone()
        if "out" in kwargs:
            kwargs["out"] = kwargs["out"].clone()
        result = self.op.redispatch(self.keys, *args, **kwargs)
        return result[1] if isinstance(result, tuple) else result.float()  # type: ignore[no-any-return]

    def pushed(self, values: torch.Tensor, noise: float, scale: float, sign: int) -> torch.Tensor:
        """Returns the values moved as far as rounding could move them. One sign or the other flips each near-tie."""
        reach = limits.PUSH[self.kind] * noise
        reach = max(reach, min(limits.SINGLE_FACTOR * reach, limits.PUSH_UP_TO))
        if self.kind != "ranking":
            generator = torch.Generator(values.device).manual_seed(0)
            ways = torch.randint(2, values.shape, generator=generator, device=values.device, dtype=torch.int8) * 2 - 1
            # A zero is a mask or padding, and exact.
            return values + ((values.abs() + scale) * (sign * reach) * ways * (values != 0)).nan_to_num(0, 0, 0)
        given = self._given
        line, dim = (values.flatten(), 0) if given["dim"] is None else (values, given["dim"])
        count = line.shape[dim] if self.name == "sort" else min(given.get("k", 1) + 2, line.shape[dim])
        ranked, places = line.topk(count, dim, given.get("largest", given.get("descending", "max" in self.name)))
        ways = (torch.ones_like(places).cumsum(dim) % 2 * 2 - 1) * sign
        step = torch.finfo(values.dtype)
        push = (ranked.abs() + scale) * reach + ranked.abs() * step.eps + step.tiny  # exact ties, too
        return line.scatter(dim, places, ranked + (push * ways).nan_to_num(0, 0, 0)).view(values.shape)

    @property
    def _given(self) -> dict[str, Any]:
        defaults = {each.name: each.default_value for each in internals.schema_of(self.op).arguments}
        return defaults | dict(zip(defaults, self.args, strict=False)) | self.kwargs


def may_choose(op: Any) -> bool:
    return _base_name(op) in _NAMES


Listener = Callable[[Choice], Any]


class _State:
    listener: Listener | None = None
    owner = (0, 0)  # the process and the thread that listen
    is_registered = False


@contextmanager
def intercepting() -> Iterator[None]:
    """Registers the ops for `listening`. Held round many short spells of that, it saves registering them anew."""
    if _State.is_registered:
        yield
        return
    library = torch.library.Library("aten", "IMPL")
    for kind, names in _OPS.items():
        for name in names:
            packet, _, overload = name.partition(".")
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            library.m.impl(name, "BackendSelect", functools.partial(_kernel, op, kind), True)  # type: ignore[union-attr]
    _State.is_registered = True
    try:
        yield
    finally:
        _State.is_registered = False
        internals.remover_of(library)()


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    """Lets the listener make each choice, or nobody if it is None. It works only within `intercepting`."""
    outer = _State.listener, _State.owner
    _State.listener, _State.owner = listener, (os.getpid(), threading.get_ident())
    try:
        yield
    finally:
        _State.listener, _State.owner = outer


@untraced
def _kernel(op: Any, kind: Kind, keys: Any, *args: Any, **kwargs: Any) -> Any:
    keys, listener = keys & _BELOW, _State.listener
    takes_two = op.__name__.endswith(".Tensor") or op is torch.ops.aten.copy_.default
    count = 2 if takes_two else 1
    if not all(isinstance(each, torch.Tensor) for each in args[:count]):
        # A number that torch had wrapped in a tensor is unwrapped on its way here.
        return op.redispatch(keys, *map(_as_tensor, args[:count]), *args[count:], **kwargs)
    # A data loader's threads and processes keep no order. Autograd's own threads do.
    if listener and (_State.owner == (os.getpid(), threading.get_ident()) or internals.backward_task() >= 0):
        places = [0, 1] if takes_two else [0]
        if op is torch.ops.aten.copy_.default:
            target = args[0].dtype
            is_inexact = target.is_floating_point or target.is_complex
            is_coarse = target != torch.bool and (target.itemsize == 1 or not is_inexact)
            places = [1] if is_coarse and args[1].shape == args[0].shape else []
        if places := [place for place in places if _decides(args[place], kind)]:
            with listening(None):
                return listener(Choice(op, kind, keys, args, kwargs, places))
    return op.redispatch(keys, *args, **kwargs)


def _base_name(op: Any) -> str:
    return str(op.overloadpacket.__name__)


def _as_tensor(value: Any) -> torch.Tensor:
    kind: Any = type(value)
    return value if isinstance(value, torch.Tensor) else torch.scalar_tensor(value, dtype=kind, device="cpu")


def _decides(operand: Any, kind: Kind) -> bool:
    return (
        is_strided(operand)
        and operand.is_floating_point()
        and operand.element_size() > 1
        and not operand.is_meta
        and operand.numel() >= (2 if kind == "ranking" else 1)
    )
