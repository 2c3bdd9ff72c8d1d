"""Running a model in float64 without a float64 copy of it.

Each operation widens its own operands and then lets them go, so only one layer's weights are ever wide. Casts that
the model makes for itself are widened too: otherwise a norm that computes in float32 would agree with itself exactly.
"""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
_WIDE = {torch.complex32: torch.complex128, torch.complex64: torch.complex128}
_WIDE |= dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64)
# These read a few rows of a large table. It is cheaper to widen what they return.
_LOOKUPS = (aten.embedding.default, aten.index_select.default, aten.index.Tensor, aten.gather.default)

_RANKINGS = (aten.argmax.default, aten.argmin.default, aten.max.dim, aten.min.dim, aten.topk.default, aten.sort.default)
_TIE_ROUNDINGS = 2


def widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(_WIDE[tensor.dtype]) if tensor.dtype in _WIDE else tensor


def dithered(tensor: torch.Tensor) -> torch.Tensor:
    """A wide copy, moved by one float32 rounding, so that calibration sees how much the model magnifies one.

    Round values, as in masks and counts, stay exact.
    """
    if tensor.dtype != torch.float32 or tensor.layout != torch.strided:
        return widen(tensor) if tensor.dtype in _WIDE else tensor.clone()
    generator = torch.Generator(tensor.device).manual_seed(0)
    nudges = torch.rand(tensor.shape, generator=generator, device=tensor.device).sub_(0.5).mul_(2.0**-23)
    wide = widen(tensor)
    return wide.add_(
        nudges.mul_(tensor)
        .masked_fill_((tensor.bfloat16() == tensor) | (tensor == tensor.round()), 0)
        .nan_to_num_(0, 0, 0)
    )


class Float64Mode(TorchDispatchMode):
    def __init__(self, drawn_in: torch.dtype) -> None:
        super().__init__()
        self.drawn_in = drawn_in
        self.narrowest = drawn_in  # of the types that the model itself would have used
        self.in_backward = False
        self._ties: list[tuple[torch.Tensor, torch.Tensor]] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled here, and the guard would import Dynamo, which takes seconds

    def ties_in(self, indices: torch.Tensor) -> torch.Tensor | None:
        """If these indices came straight from a ranking: the places where another answer is as good."""
        for ranked, tied in self._ties:
            if (
                ranked.data_ptr() == indices.data_ptr()
                and ranked.numel() == indices.numel()
                and indices.is_contiguous()
            ):
                return tied.reshape(indices.shape)
        return None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        self._note_types(tree_leaves((args, kwargs)))
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.__name__:
            return self._draw(func, args, kwargs)
        # Autograd narrows each parameter's gradient to the parameter's type, and checks that it did.
        if func.is_view or torch.Tag.inplace_view in func.tags or (self.in_backward and func is aten._to_copy.default):
            return func(*args, **kwargs)
        if func in _LOOKUPS:
            return widen(func(*args, **kwargs))
        if kwargs.get("dtype") in _WIDE:
            kwargs["dtype"] = _WIDE[kwargs["dtype"]]
        wide_args, wide_kwargs = tree_map_only(torch.Tensor, widen, (args, kwargs))
        result = func(*wide_args, **wide_kwargs)
        if func in _RANKINGS and args[0].is_floating_point() and args[0].dim():
            indices = tree_leaves(result)[-1]
            self._ties.append((indices, _near_ties(func, wide_args, wide_kwargs, torch.finfo(self.narrowest).eps)))
        if not func._schema.is_mutable:
            return tree_map_only(torch.Tensor, widen, result)
        for index, parameter in enumerate(func._schema.arguments):
            if parameter.alias_info and parameter.alias_info.is_write:
                given, wide = (
                    (args[index], wide_args[index])
                    if index < len(args)
                    else (kwargs.get(parameter.name), wide_kwargs.get(parameter.name))
                )
                for target, written in zip(tree_leaves(given), tree_leaves(wide), strict=True):
                    if target is not written:
                        target.copy_(written)
                        result = target if result is written else result
        return result

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A generator gives other numbers in float64. Draw as the reference did, and widen those."""

        def narrow(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self.drawn_in) if tensor.dtype == torch.float64 else tensor

        if kwargs.get("dtype") == torch.float64 and any(isinstance(item, torch.Tensor) for item in args):
            kwargs["dtype"] = self.drawn_in
        result = func(*tree_map_only(torch.Tensor, narrow, args), **kwargs)
        if func is aten.native_dropout.default and args[2] and args[1] < 1:
            return widen(args[0]) * result[1] / (1 - args[1]), result[1]
        if func._schema.is_mutable and not kwargs.get("out"):
            return args[0].copy_(result)
        return tree_map_only(torch.Tensor, widen, result)

    def _note_types(self, operands: list[Any]) -> None:
        for operand in operands:
            dtype = operand.dtype if isinstance(operand, torch.Tensor) else operand
            if isinstance(dtype, torch.dtype) and dtype.is_floating_point:
                self.narrowest = max(self.narrowest, dtype, key=lambda kind: torch.finfo(kind).eps)


def _near_ties(func: Any, args: Any, kwargs: dict[str, Any], eps: float) -> torch.Tensor:
    """For each index that a ranking returns, whether its value is within rounding of a neighbour in the ranking."""
    given = {each.name: each.default_value for each in func._schema.arguments}
    given |= dict(zip(given, args, strict=False)) | kwargs
    values, dim = (args[0].flatten(), 0) if given["dim"] is None else (args[0], given["dim"])
    count = values.shape[dim] if func is aten.sort.default else given.get("k", 1)
    largest = given.get("largest", given.get("descending", "max" in func.__name__))
    ranked = values.topk(min(count + 1, values.shape[dim]), dim, largest).values.movedim(dim, -1)
    close = ranked.diff().abs() <= _TIE_ROUNDINGS * eps * ranked[..., 1:].abs()
    edge = torch.zeros_like(ranked[..., :1], dtype=torch.bool)
    return (torch.cat((close, edge), -1) | torch.cat((edge, close), -1))[..., :count].movedim(-1, dim)
