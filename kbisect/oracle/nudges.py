"""Measuring how much a computation may round without float64: by running it again with other roundings."""

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kbisect.instrument import internals
from kbisect.instrument.errors import chain_of
from kbisect.model.failures import lacks_memory
from kbisect.oracle.choices import listening, may_choose
from kbisect.oracle.float64 import MAY_BE_COARSE, Float64Mode, as_coarse_as_allowed
from kbisect.oracle.layouts import changed_in_memory, is_strided
from kbisect.oracle.leaves import CHUNK, at_least_float32, pytree
from kbisect.oracle.tolerance import roundoff

aten = torch.ops.aten
_SUMS = (aten.sum, aten.mean, aten._softmax, aten._log_softmax, aten.native_layer_norm, aten.native_batch_norm)


class NudgingMode(Float64Mode):
    """Takes float64's place where a kernel has no such form, or memory is short. Each op rounds otherwise.

    An op is computed in a wider type and rounded at random, which has no bias. Rounding to the nearest has one where
    many values are alike, and that adds up over a batch, while the errors of blind nudges would cancel.
    """

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        kind = MAY_BE_COARSE.get(func.overloadpacket)
        args = as_coarse_as_allowed(args, kind) if kind and self.narrowest == torch.float32 else args
        adds_up = kind or func.overloadpacket in _SUMS or "attention" in func.__name__
        is_cast = func is aten._to_copy.default and kwargs.get("dtype") == self.narrowest
        if not (adds_up or is_cast or torch.Tag.pointwise in func.tags) or may_choose(func):
            return func(*args, **kwargs)
        with listening(None):  # the ops that do this are none of the model's choices
            exact, wide_args = self._widely(func, args, kwargs)
            # A batch norm updates its statistics, although its schema does not say so.
            updated = [
                (own, wide)
                for own, wide in zip(args, wide_args, strict=False)
                if adds_up and _is_array(own) and own.dim() == 1 and not torch.equal(own.to(wide), wide)
            ]
        result = func(*args, **kwargs)
        with listening(None):
            for own, wide in [*itertools.zip_longest(pytree.tree_leaves(result), exact), *updated]:
                if _is_array(own) and own.dtype == self.narrowest and wide is not None:
                    own.copy_(_in_pieces(wide, partial(_rounded_at_random, dtype=own.dtype)))
                elif _is_array(own) and adds_up:
                    own.copy_(nudged(own, 0.0, roundings=1))
        return result

    def _widely(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[list[Any], tuple[Any, ...]]:
        """Runs an op on copies, with a wider type in the narrowest one's place. Returns its results and those copies.

        Both are empty for an op that has nothing to widen, or no such form.
        """
        wider = torch.float32 if self.narrowest.itemsize < 4 else torch.float64

        def widened(value: Any) -> Any:
            if isinstance(value, torch.Tensor):
                may_be_written = value.dim() == 1 or internals.schema_of(func).is_mutable
                return value.to(wider if value.dtype == self.narrowest else value.dtype, copy=may_be_written)
            return wider if value is self.narrowest else value

        given = pytree.tree_leaves((args, kwargs))
        is_narrow = any(getattr(each, "dtype", each) is self.narrowest for each in given)
        is_plain = all(is_strided(each) for each in given if isinstance(each, torch.Tensor))
        # A transfer may not have ended when its op returns.
        if not (is_narrow and is_plain) or kwargs.get("non_blocking") or torch.Tag.nondeterministic_seeded in func.tags:
            return [], ()
        wide_args, wide_kwargs = pytree.tree_map(widened, (args, kwargs))
        try:
            return pytree.tree_leaves(func(*wide_args, **wide_kwargs)), wide_args
        except (RuntimeError, TypeError) as error:
            if lacks_memory(chain_of(error)):
                raise
            return [], ()


def _is_array(value: Any) -> bool:
    return type(value) is torch.Tensor and is_strided(value) and value.dim() > 0


def _rounded_at_random(values: torch.Tensor, shares: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rounds each value to one of its two neighbours in a narrower type, so that it is right on average."""
    kind, nearest = torch.finfo(dtype), values.to(dtype)
    gaps = values.abs().clamp_(min=kind.tiny).log2_().floor_().exp2_().mul_(kind.eps)
    moved = values.addcmul(gaps, shares).to(dtype)
    return torch.where((nearest == values) | ~moved.isfinite(), nearest, moved)


def nudged(tensor: torch.Tensor, unit: float, roundings: int = 2) -> torch.Tensor:
    """Returns a copy that has been moved by up to so many roundings, of its own type or of a coarser `unit`.

    How far that moves a result shows how much rounding the computation may rightly make. It takes the place of float64
    for code that cannot run in that.
    """

    def nudge(values: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        wide = at_least_float32(values)
        moved = wide.addcmul(wide, shares, value=2 * roundings * max(unit, roundoff(values.dtype))).to(values.dtype)
        return torch.where((wide == wide.round()) | ~moved.isfinite(), values, moved)  # masks and counts stay exact

    if not tensor.is_floating_point() or tensor.element_size() == 1:
        return tensor
    return _in_pieces(tensor, nudge).requires_grad_(tensor.requires_grad)


def _in_pieces(tensor: torch.Tensor, change: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Returns a copy under a change that takes values, and a random number from -0.5 to 0.5 for each of them."""

    def changed(memory: torch.Tensor) -> torch.Tensor:
        generator, moved = torch.Generator(memory.device).manual_seed(memory.numel()), memory.clone()
        dtype = torch.promote_types(memory.dtype, torch.float32)
        for piece in moved.split(CHUNK) if is_strided(moved) else [moved]:  # a change takes several times their room
            shares = torch.rand(piece.shape, generator=generator, device=piece.device, dtype=dtype).sub_(0.5)
            piece.copy_(change(piece, shares))
        return moved

    return changed_in_memory(tensor, changed)
