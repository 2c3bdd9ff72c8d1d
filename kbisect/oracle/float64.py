"""Running a model in float64 without a float64 copy of it.

Each operation widens its own operands and then lets them go, so only one layer's weights are ever wide. Casts that
the model makes for itself are widened too: otherwise a norm that computes in float32 would agree with itself exactly.
"""

import itertools
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from kbisect.instrument import internals
from kbisect.instrument.errors import chain_of
from kbisect.model import quirks
from kbisect.model.failures import lacks_memory
from kbisect.oracle.leaves import map_plain, map_tensors, named_tensors, narrowest, pytree
from kbisect.oracle.parts import modules_of
from kbisect.oracle.tolerance import PRECISIONS

aten = torch.ops.aten
_WIDE = {torch.complex32: torch.complex128, torch.complex64: torch.complex128}
_WIDE |= dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64)
# These read a few rows of a large table. It is cheaper to widen what they return.
_LOOKUPS = (aten.embedding.default, aten.index_select.default, aten.index.Tensor, aten.gather.default)

# Ops that may run in TF32, each with the name of torch's setting for its precision.
MAY_BE_COARSE = dict.fromkeys((aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.addbmm), "matmul")
MAY_BE_COARSE |= dict.fromkeys((aten.convolution, aten.convolution_backward), "conv")


def widen(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(_WIDE[tensor.dtype]) if tensor.dtype in _WIDE else tensor


def dithered(tensor: torch.Tensor) -> torch.Tensor:
    """Returns a wide copy, moved by one float32 rounding, so that calibration sees how the model magnifies one."""
    if tensor.dtype != torch.float32 or tensor.layout != torch.strided:
        return widen(tensor) if tensor.dtype in _WIDE else tensor.clone()
    generator = torch.Generator(tensor.device).manual_seed(0)
    nudges = torch.rand(tensor.shape, generator=generator, device=tensor.device).sub_(0.5).mul_(2.0**-23)
    is_round = (tensor.bfloat16() == tensor) | (tensor == tensor.round())  # as in masks and counts, which stay exact
    return widen(tensor).add_(nudges.mul_(tensor).masked_fill_(is_round, 0).nan_to_num_(0, 0, 0))


class Float64Mode(internals.WithoutDynamo, internals.DispatchMode):  # type: ignore[misc]
    def __init__(self, drawn_in: torch.dtype) -> None:
        super().__init__()
        self.drawn_in = drawn_in
        self.narrowest = drawn_in  # of the types that the model itself would have used

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        for given in (*args, *kwargs.values()):
            for operand in given if isinstance(given, list | tuple) else [given]:
                self._note_type(operand)
        if quirks.FSDP_PACKAGE in sys.modules and _is_asked_by_fsdp():
            return func(*args, **kwargs)
        if "c10d" in func.namespace:  # a collective writes to its arguments, and does not say so
            return func(*args, **kwargs)
        return self._run(func, args, kwargs)

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags and "attention" not in func.__name__:
            return self._draw(func, args, kwargs)
        # Autograd narrows each parameter's gradient to the parameter's type, and checks that it did.
        is_autograds = internals.backward_task() >= 0 and not torch.is_grad_enabled()
        if func.is_view or torch.Tag.inplace_view in func.tags or (is_autograds and func is aten._to_copy.default):
            return func(*args, **kwargs)
        if func in _LOOKUPS:
            return widen(func(*args, **kwargs))
        if kwargs.get("dtype") in _WIDE:
            kwargs["dtype"] = _WIDE[kwargs["dtype"]]
        wide_args, wide_kwargs = map_plain(widen, (args, kwargs))
        if func.overloadpacket in MAY_BE_COARSE and self.narrowest == torch.float32:
            wide_args = as_coarse_as_allowed(wide_args, MAY_BE_COARSE[func.overloadpacket])
        try:
            result = func(*wide_args, **wide_kwargs)
        except (RuntimeError, TypeError, ValueError, AssertionError, KeyError) as error:
            if lacks_memory(chain_of(error)):
                raise
            result, wide_args, wide_kwargs = self._narrowly(func, args, kwargs, error)
        if not internals.schema_of(func).is_mutable:
            return map_plain(widen, result)
        for index, parameter in enumerate(internals.schema_of(func).arguments):
            if parameter.alias_info and parameter.alias_info.is_write:
                given = args[index] if index < len(args) else kwargs.get(parameter.name)
                wide = wide_args[index] if index < len(args) else wide_kwargs.get(parameter.name)
                for target, written in zip(pytree.tree_leaves(given), pytree.tree_leaves(wide), strict=True):
                    if target is not written:
                        target.copy_(written)
                        result = target if result is written else result
        return result

    def _note_type(self, operand: Any) -> None:
        dtype = operand.dtype if isinstance(operand, torch.Tensor) else operand
        if isinstance(dtype, torch.dtype) and dtype.is_floating_point and dtype not in (self.narrowest, torch.float64):
            self.narrowest = narrowest(self.narrowest, dtype)

    def _narrowly(self, func: Any, args: Any, kwargs: dict[str, Any], error: Exception) -> tuple[Any, Any, Any]:
        """Runs an op that has no float64 form in the widest type that it takes. Only its own rounding goes unmeasured.

        Returns its result and the arguments that it was given.
        """
        types = dict.fromkeys((torch.float32, self.narrowest, torch.bfloat16, torch.float16))
        # Some operands of a half-precision op, such as a softmax's saved sums, may have to stay in float32.
        for dtype, kept in itertools.product(types, ((), (torch.float32,))):

            def narrow(value: Any, dtype: torch.dtype = dtype, kept: tuple[torch.dtype, ...] = kept) -> Any:
                if isinstance(value, torch.Tensor) and value.dtype in (*_WIDE, torch.float64):
                    return value if value.is_complex() or value.dtype in kept else value.to(dtype)
                return dtype if value is torch.float64 else value

            narrow_args, narrow_kwargs = pytree.tree_map(narrow, (args, kwargs))
            with suppress(RuntimeError, TypeError, ValueError, AssertionError, KeyError):
                return func(*narrow_args, **narrow_kwargs), narrow_args, narrow_kwargs
        raise error

    def _draw(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs a random op in the reference's type and widens its result, since float64 would draw other numbers."""

        def narrow(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(self.drawn_in) if tensor.dtype == torch.float64 else tensor

        if kwargs.get("dtype") == torch.float64 and any(isinstance(item, torch.Tensor) for item in args):
            kwargs["dtype"] = self.drawn_in
        result = func(*pytree.tree_map_only(torch.Tensor, narrow, args), **kwargs)
        if func is aten.native_dropout.default and args[2] and args[1] < 1:
            return widen(args[0]) * result[1] / (1 - args[1]), result[1]
        if internals.schema_of(func).is_mutable and not kwargs.get("out"):
            return args[0].copy_(result)
        return map_plain(widen, result)


def _is_asked_by_fsdp() -> bool:
    """Tells whether FSDP itself asks for the op in progress. Its buffers of weights must keep their types."""
    for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe()), 2, None):
        home = str(frame.f_globals.get("__name__"))
        if home.startswith(quirks.FSDP_PACKAGE):
            return True
        if not home.startswith("torch.") or home.startswith("torch.nn."):
            break
    return False


def as_coarse_as_allowed(args: tuple[Any, ...], kind: str) -> tuple[Any, ...]:
    """Nudges the operands by as much as TF32 would round them, if torch's settings allow it here."""
    # One kernel then uses TF32 and the next does not, so the reference's choice says nothing.
    backends, device = torch.backends, args[0].device
    owners = {"cpu": backends.mkldnn, "cuda": backends.cuda if kind == "matmul" else backends.cudnn}
    allowed = getattr(getattr(owners.get(device.type), kind, None), "fp32_precision", None)
    if allowed not in PRECISIONS:
        return args
    generator = torch.Generator(device).manual_seed(0)

    def coarse(tensor: torch.Tensor) -> torch.Tensor:
        nudges = torch.rand(tensor.shape, generator=generator, device=device, dtype=torch.float32)
        return tensor.addcmul(tensor, nudges.sub_(0.5), value=2 * PRECISIONS[allowed]) if tensor.dim() > 1 else tensor

    return pytree.tree_map_only(torch.Tensor, coarse, args)  # type: ignore[no-any-return]


@contextmanager
def widened_for_a_call(models: Iterable[torch.nn.Module], whole: bool, keeps_buffers: bool = True) -> Iterator[None]:
    """Puts wide stand-ins in for buffers and small weights. Gradients flow on to the optimizer's real ones."""
    tables: list[Any] = [(part._parameters, part._buffers) for model in models for part in modules_of(model)]
    places = [
        (table, name, tensor, table is buffers)
        for weights, buffers in tables
        for table in (weights, buffers)
        for name, tensor in table.items()
        if tensor is not None and tensor.dtype in _WIDE and (whole or table is buffers or tensor.dim() <= 1)
        if not (quirks.is_sharded(tensor) or internals.is_flattened(tensor))
    ]
    stand_ins = {id(tensor): widen(tensor) for _, _, tensor, _ in places}
    for table, name, tensor, _ in places:
        table[name] = stand_ins[id(tensor)]
    try:
        yield
    finally:
        for table, name, tensor, is_buffer in places:
            if name in table and table[name] is stand_ins[id(tensor)]:  # a scripted module's table has no `get`
                table[name] = tensor
                if is_buffer and keeps_buffers:
                    tensor.data.copy_(stand_ins[id(tensor)])


@dataclass
class InFloat64:
    """A function that computes in float64, and gives its outputs in the types that it would have given them in."""

    function: Callable[..., Any]
    types: dict[str, torch.dtype]  # by the output's name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = map_tensors(widen, (args, kwargs))
        kwargs |= {"dtype": _WIDE[kwargs["dtype"]]} if kwargs.get("dtype") in _WIDE else {}
        modules = [each for each in args if isinstance(each, torch.nn.Module)]
        with widened_for_a_call(modules, whole=True), sdpa_kernel(SDPBackend.MATH):
            output = self.function(*args, **kwargs)
        types = {id(leaf): self.types.get(name, leaf.dtype) for name, leaf in named_tensors(output, "output").items()}
        return map_tensors(lambda tensor: tensor.to(types.get(id(tensor), tensor.dtype)), output)
