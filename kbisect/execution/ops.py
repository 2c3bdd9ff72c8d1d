"""torch's own ops as suspects: which of them are held against float64, and the backends that each can run on."""

import functools
import inspect
import math
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend

from kbisect.execution.calls import Call
from kbisect.execution.kernels import Kernel
from kbisect.instrument import internals
from kbisect.model.trial import Check
from kbisect.oracle import limits
from kbisect.oracle.layouts import is_strided
from kbisect.oracle.leaves import map_tensors
from kbisect.oracle.tolerance import PRECISIONS, roundoff

ATTENTION = "scaled_dot_product_attention"
_PRODUCTS = "linear bilinear matmul mm bmm addmm baddbmm addbmm mv einsum"
_CONVOLUTIONS = "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
_NORMS = "layer_norm rms_norm group_norm batch_norm instance_norm softmax log_softmax cross_entropy"
_REDUCTIONS = "sum mean var std logsumexp cumsum linalg_vector_norm"
_NAMES = f"{ATTENTION} {_PRODUCTS} {_CONVOLUTIONS} {_NORMS} {_REDUCTIONS}".split()
_ATEN_NAMES = {"cross_entropy": "cross_entropy_loss"}
_LARGEST_FACTOR = torch.finfo(torch.float32).max ** 0.5
_HOMES = {"torch.nn.functional": functional, "torch": torch, "torch.Tensor": torch.Tensor, "torch.linalg": torch.linalg}
_ATTENTION_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")

# Each is Python for a context, so that a finding's cure and its repro can show it.
_ATTENTION_BACKENDS = {
    each.name.lower(): f"torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.{each.name})"
    for each in (
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.CUDNN_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
        SDPBackend.MATH,
    )
}
_WITHOUT = {
    "cudnn": "torch.backends.cudnn.flags(enabled=False)",
    "mkldnn": "torch.backends.mkldnn.flags(enabled=False)",
}


@dataclass
class TorchOp(Kernel):
    """An op of torch's own. Its `function` is its public name, such as `torch.nn.functional.linear`."""

    backend: str = ""
    context: str = ""  # Python for a context that picks the backend

    checks, is_stock = (Check.FLOAT64,), True

    def made_fit(self, call: Call, output: Any) -> Call | None:
        if "out" in call.kwargs or not (isinstance(output, torch.Tensor) and output.is_floating_point()):
            return None
        sizes = [each.numel() for each in (output, *call.tensors.values())]
        if output.dtype == torch.float64 or output.is_meta or not min(sizes) or max(sizes) > limits.OP_ELEMENTS:
            return None
        # Products of such numbers overflow by rights, where float64's do not. Masks are negative, and so do not count.
        floats = (each for each in call.tensors.values() if is_strided(each) and each.is_floating_point())
        if any(each.detach().float().amax() > _LARGEST_FACTOR for each in floats):
            return None
        call = replace(call, rounding=_rounding(self.function, output))
        return _attention_call(self, call, output) if self.function.endswith(ATTENTION) else call

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        scope: AbstractContextManager[Any] = eval(self.context, {"torch": torch}) if self.context else nullcontext()
        with scope:
            return self.code(*args, **kwargs)

    @property
    def name(self) -> str:
        """Its ATen name."""
        name = self.function.rpartition(".")[2]
        return f"aten::{_ATEN_NAMES.get(name, 'linalg_vector_norm' if name == 'vector_norm' else name)}"

    @property
    def code(self) -> Any:
        home, _, name = self.function.rpartition(".")
        return getattr(_HOMES[home], name)

    @property
    def expression(self) -> str:
        return str(self.function)

    @property
    def __signature__(self) -> Any:
        names = _ATTENTION_PARAMETERS if self.function.endswith(ATTENTION) else ()
        return inspect.Signature([inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names])

    def place(self, is_backward: bool) -> None:
        return None

    def on_other_backends(self, device_type: str) -> list["TorchOp"]:
        if self.function.endswith(ATTENTION):
            others = _ATTENTION_BACKENDS.items()
            return [replace(self, backend=name, context=each) for name, each in others if name != self.backend]
        library = "cudnn" if device_type == "cuda" else "mkldnn"
        return [replace(self, backend=library, context=_WITHOUT[library])]


@functools.cache
def checked_ops() -> dict[Any, str]:
    """Returns the public name of each function of torch's that is checked."""
    names = [name.removeprefix("linalg_") for name in _NAMES]
    places = [(label, home, name) for label, home in _HOMES.items() for name in names if hasattr(home, name)]
    found = {getattr(home, name): f"{label}.{name}" for label, home, name in reversed(places)}
    return found | {torch.Tensor.__matmul__: "torch.matmul"}


def _rounding(name: str, output: torch.Tensor) -> float:
    """Returns the unit of the coarsest type in which torch's settings let this op compute."""
    backends: Any = torch.backends
    kind = "conv" if "conv" in name else "matmul"
    owner = backends.mkldnn if output.is_cpu else backends.cudnn if kind == "conv" else backends.cuda
    allowed = PRECISIONS.get(getattr(owner, kind).fp32_precision, 0.0)
    return max(roundoff(output.dtype), 0.0 if name.rpartition(".")[2] in f"{_NORMS} {_REDUCTIONS}".split() else allowed)


def _attention_call(op: TorchOp, call: Call, output: torch.Tensor) -> Call | None:
    """Returns a call of attention on the backend that it has just run on, without dropout."""
    kwargs = dict(zip(_ATTENTION_PARAMETERS, call.args, strict=False)) | call.kwargs
    query, key, value = (kwargs.pop(name) for name in _ATTENTION_PARAMETERS[:3])
    if math.prod(query.shape[:-1]) * key.shape[-2] > limits.OP_ELEMENTS:
        return None
    with suppress(RuntimeError):
        given = map_tensors(
            lambda each: each.to(output.dtype) if each.is_floating_point() else each, (query, key, value, kwargs)
        )
        op.backend = SDPBackend(internals.attention_choice(*given[:3], **given[3])).name.lower()
        op.context = _ATTENTION_BACKENDS.get(op.backend, "")
    kwargs.pop("dropout_p", None)
    if kwargs.get("attn_mask") is not None and output.isfinite().all():
        kwargs["attn_mask"] = without_blind_rows(kwargs["attn_mask"])
    return replace(call, args=(query, key, value), kwargs=kwargs)


def without_blind_rows(mask: torch.Tensor) -> torch.Tensor:
    """Returns a mask in which a query that saw no key sees all. It had no defined result, and backends differ."""
    is_hidden = ~mask if mask.dtype == torch.bool else mask <= -limits.MASK_SIZE
    if not (is_blind := is_hidden.all(-1, keepdim=True)).any():
        return mask
    return mask.masked_fill(is_blind, mask.dtype == torch.bool).detach().requires_grad_(mask.requires_grad)
