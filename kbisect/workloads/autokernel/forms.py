"""The forms in which models hold each type of kernel, and how to hand each one's work to that kernel.

A form takes the kernel, then the module's or the function's own arguments. It returns None for a call that the
kernel cannot do. Whether it really computes what a site does is found by trying it, not by names.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

KernelFunction = Callable[..., Tensor]
HAS_A_SITE = "_kbisect_has_a_site"  # marks a weight whose module is a site, so that the call inside is not one too
ROTARY = "rotary"
_GATED_NAMES = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("wi_0", "wi_1", "wo"),
    ("gate", "up", "down"),
)
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "relu2": lambda x: x.relu().square(),
}


@dataclass(frozen=True)
class Form:
    kernel_type: str
    convert: Callable[..., Any]
    fits: Callable[[Any], object] | None = None  # which modules to try it on
    calls: tuple[str, ...] = ()  # or which functions; ROTARY stands for the model's own rotary functions


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1]).contiguous()


def _like(rows: Tensor, x: Tensor) -> Tensor:
    return rows.reshape(*x.shape[:-1], rows.shape[-1]).to(x.dtype)


def _product(kernel: KernelFunction, x: Tensor, other: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if not (x.is_floating_point() and x.dim() >= 2 and other.dim() == 2 and x.dtype == other.dtype):
        return None
    product = _like(kernel(_rows(x), other.contiguous()), x)
    return product if bias is None else product + bias


def _linear_call(kernel: KernelFunction, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return None if hasattr(weight, HAS_A_SITE) or weight.dim() != 2 else _product(kernel, input, weight.T, bias)


def _softmax(kernel: KernelFunction, input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor | None:
    if not input.dim() or not input.numel():
        return None
    moved = input.to(dtype or input.dtype).movedim(dim, -1)
    return _like(kernel(_rows(moved)), moved).movedim(-1, dim)


def _layernorm(kernel: KernelFunction, module: Any, x: Tensor) -> Tensor:
    weight = x.new_ones(x.shape[-1]) if module.weight is None else module.weight
    bias = torch.zeros_like(weight) if getattr(module, "bias", None) is None else module.bias
    return _like(kernel(_rows(x), weight, bias, _eps(module, x)), x)


def _layernorm_call(
    kernel: KernelFunction,
    input: Tensor,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Tensor | None:
    if weight is None or weight.dim() != 1 or hasattr(weight, HAS_A_SITE):
        return None
    return _like(kernel(_rows(input), weight, torch.zeros_like(weight) if bias is None else bias, eps), input)


def _rmsnorm(offset: int, kernel: KernelFunction, module: Any, x: Tensor) -> Tensor:
    weight = x.new_ones(x.shape[-1]) if getattr(module, "weight", None) is None else module.weight
    return _like(kernel(_rows(x), weight + offset if offset else weight, _eps(module, x)), x)


def _rmsnorm_call(
    kernel: KernelFunction, input: Tensor, normalized_shape: Any, weight: Any = None, eps: float | None = None
) -> Tensor | None:
    if weight is None or weight.dim() != 1 or hasattr(weight, HAS_A_SITE):
        return None
    return _like(kernel(_rows(input), weight, eps or _default_eps(input)), input)


def _eps(module: Any, x: Tensor) -> float:
    given = (getattr(module, name, None) for name in ("eps", "variance_epsilon", "epsilon"))
    return next((eps for eps in given if eps is not None), _default_eps(x))


def _default_eps(x: Tensor) -> float:
    return float(torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps)


def _is_norm(module: Any) -> bool:
    return "norm" in type(module).__name__.lower() and not any(module.children())


def _attention(
    kernel: KernelFunction,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if attn_mask is not None or dropout_p or query.dim() != 4 or query.shape[-1] != value.shape[-1]:
        return None
    if (copies := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(copies, 1), value.repeat_interleave(copies, 1)
    unusual: dict[str, Any] = {} if is_causal else {"causal": False}
    unusual |= {} if scale in (None, query.shape[-1] ** -0.5) else {"sm_scale": scale}
    return kernel(query.contiguous(), key.contiguous(), value.contiguous(), **unusual).to(query.dtype)


def _gated_weights(module: Any) -> list[Tensor]:
    for names in _GATED_NAMES:
        layers = [getattr(module, name, None) for name in names]
        if all(isinstance(layer, nn.Linear) and layer.bias is None for layer in layers):
            return [layer.weight for layer in layers if layer is not None]
    return []


def _gated_mlp(activation: str, kernel: KernelFunction, module: Any, x: Tensor) -> Tensor:
    unusual = {} if activation == "silu" else {"activation": activation}
    return _like(kernel(_rows(x), *_gated_weights(module), **unusual), x)


def _cross_entropy(
    kernel: KernelFunction, input: Tensor, target: Tensor, weight: Any = None, ignore_index: int = -100, **others: Any
) -> Tensor | None:
    is_plain = weight is None and others.get("reduction", "mean") == "mean" and not others.get("label_smoothing")
    if not is_plain or input.dim() != 2 or target.is_floating_point():
        return None
    if not (kept := target != ignore_index).all():
        input, target = input[kept], target[kept]
    return kernel(input.contiguous(), target.contiguous()).to(input.dtype).reshape(())


def _rotate_pairs(kernel: KernelFunction, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates x by a kernel that takes [batch, heads, length, width], and tables of [length, width / 2]."""
    cos, sin = (each.to(x.dtype)[(None,) * (x.dim() - each.dim())] for each in (cos, sin))
    shared = [axis for axis in range(x.dim() - 1) if cos.shape[axis] == 1]
    order = [*shared, *(axis for axis in range(x.dim()) if axis not in shared)]
    moved, tables = x.permute(order), [each.reshape(-1, x.shape[-1] // 2).contiguous() for each in (cos, sin)]
    batch = moved.shape[0] if shared[1:] else 1
    turned = kernel(moved.reshape(batch, -1, len(tables[0]), x.shape[-1]).contiguous(), *tables)
    return turned.reshape(moved.shape).permute([order.index(axis) for axis in range(x.dim())]).to(x.dtype)


def _rotate_halves(kernel: KernelFunction, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates Hugging Face's pairs, which lie half a head apart, by a kernel that pairs neighbours."""
    half = x.shape[-1] // 2
    paired = _rotate_pairs(kernel, x.unflatten(-1, (2, half)).mT.flatten(-2), cos[..., :half], sin[..., :half])
    return torch.cat((paired[..., ::2], paired[..., 1::2]), -1)


def _rotate_both(
    rotate: KernelFunction,
    kernel: KernelFunction,
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    *_: Any,
    unsqueeze_dim: int = 1,
    **__: Any,
) -> tuple[Tensor, ...]:
    if cos.dim() == q.dim() - 1:
        cos, sin = cos.unsqueeze(unsqueeze_dim), sin.unsqueeze(unsqueeze_dim)
    return tuple(rotate(kernel, x, cos, sin) for x in (q, k))


def _rotate_by_complex(kernel: KernelFunction, xq: Tensor, xk: Tensor, freqs_cis: Tensor) -> tuple[Tensor, ...]:
    turns = freqs_cis[: xq.shape[1], None]
    return tuple(_rotate_pairs(kernel, x, turns.real, turns.imag) for x in (xq, xk))


def _sum(
    kernel: KernelFunction, input: Tensor, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor | None:
    dims = [dim] if isinstance(dim, int) else list(dim or [])
    if len(dims) != 1 or dtype or input.dim() < 2 or not input.is_floating_point():
        return None
    moved = input.movedim(dims[0], -1)
    total = kernel(_rows(moved)).reshape(moved.shape[:-1]).to(input.dtype)
    return total.unsqueeze(dims[0]) if keepdim else total


_F = "torch.nn.functional"
FORMS = {
    "linear": Form("matmul", lambda k, m, x: _product(k, x, m.weight.T, m.bias), lambda m: isinstance(m, nn.Linear)),
    "Conv1D": Form("matmul", lambda k, m, x: _product(k, x, m.weight, m.bias), lambda m: type(m).__name__ == "Conv1D"),
    "linear call": Form("matmul", _linear_call, calls=(f"{_F}.linear",)),
    "product": Form(
        "matmul",
        lambda kernel, input, other: _product(kernel, input, other),
        calls=("torch.matmul", "torch.mm", "torch.Tensor.matmul", "torch.Tensor.mm", "torch.Tensor.__matmul__"),
    ),
    "softmax": Form("softmax", _softmax, calls=("torch.softmax", "torch.Tensor.softmax")),  # F.softmax calls the last
    "layernorm": Form("layernorm", _layernorm, _is_norm),
    "layernorm call": Form("layernorm", _layernorm_call, calls=(f"{_F}.layer_norm",)),
    "rmsnorm": Form("rmsnorm", partial(_rmsnorm, 0), _is_norm),
    "rmsnorm from 1": Form("rmsnorm", partial(_rmsnorm, 1), _is_norm),
    "rmsnorm call": Form("rmsnorm", _rmsnorm_call, calls=(f"{_F}.rms_norm",)),
    "attention": Form("flash_attention", _attention, calls=(f"{_F}.scaled_dot_product_attention",)),
    **{f"{name} MLP": Form("fused_mlp", partial(_gated_mlp, name), _gated_weights) for name in ACTIVATIONS},
    "cross entropy": Form("cross_entropy", _cross_entropy, calls=(f"{_F}.cross_entropy",)),
    "rotary pairs": Form("rotary_embedding", _rotate_pairs, calls=(ROTARY,)),
    "rotary halves": Form("rotary_embedding", _rotate_halves, calls=(ROTARY,)),
    "rotary pairs of both": Form("rotary_embedding", partial(_rotate_both, _rotate_pairs), calls=(ROTARY,)),
    "rotary halves of both": Form("rotary_embedding", partial(_rotate_both, _rotate_halves), calls=(ROTARY,)),
    "rotary complex": Form("rotary_embedding", _rotate_by_complex, calls=(ROTARY,)),
    "sum": Form("reduce", _sum, calls=("torch.sum", "torch.Tensor.sum")),
}


# The references: each type of kernel in plain PyTorch, with the arguments that AutoKernel gives it.
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def layernorm(x: Tensor, weight: Tensor, bias: Tensor, eps: float = 1e-5) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def rmsnorm(x: Tensor, weight: Tensor, eps: float = 1e-6) -> Tensor:
    return F.rms_norm(x, weight.shape, eps=eps) * weight


def flash_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = True, sm_scale: float | None = None) -> Tensor:
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if sm_scale is None else sm_scale)
    future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return (scores.masked_fill(future, -torch.inf) if causal else scores).softmax(-1) @ v


def fused_mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor, activation: str = "silu") -> Tensor:
    return F.linear(ACTIVATIONS[activation](F.linear(x, gate)) * F.linear(x, up), down)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets)


def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack((even * cos - odd * sin, odd * cos + even * sin), -1).flatten(-2)


def reduce(x: Tensor, dim: int = -1) -> Tensor:
    return x.sum(dim)


_ALL = (matmul, softmax, layernorm, rmsnorm, flash_attention, fused_mlp, cross_entropy, rotary_embedding, reduce)
REFERENCES: dict[str, Callable[..., Tensor]] = {function.__name__: function for function in _ALL}
