"""References for flash-linear-attention's ops and modules. A parameter that is named and not used changes no result.

Each of its linear attention ops is one recurrence over the tokens: the state decays, takes in a key and a value,
and is read by a query. In the delta rules, it takes in only what the key does not yet recall.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

_STRETCH = 256  # tokens whose states are kept at once for the backward pass
_ACTIVATIONS: dict[str | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "silu": functional.silu,
    "swish": functional.silu,
    "sigmoid": torch.sigmoid,
}


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor | None = None,
    gk: Tensor | None = None,
    g_gamma: Tensor | None = None,
    beta: Tensor | None = None,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    lower_bound: float | None = None,
    cu_seqlens_cpu: Any = None,
    chunk_indices: Any = None,
    chunk_size: Any = None,
    disable_recompute: bool = False,
    safe_gate: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Runs the recurrence. `g`, `gk` and `g_gamma` are logarithms of the decay, and `beta` makes it a delta rule."""
    if use_qk_l2norm_in_kernel:
        q, k = l2_norm(q), l2_norm(k)
    q, k = (each.repeat_interleave(v.shape[2] // each.shape[2], 2) for each in (q * (scale or q.shape[-1] ** -0.5), k))
    decay = q.new_zeros(*q.shape[:3], 1)
    if g is not None:
        g = g if g.dim() == 4 else g[..., None]
        decay = decay + (_gate(g, A_log, dt_bias, lower_bound) if use_gate_in_kernel else g)
    decay = decay + (0 if gk is None else gk) + (0 if g_gamma is None else g_gamma.detach()[:, None])
    if beta is not None:
        beta = beta.sigmoid() * (2 if allow_neg_eigval else 1) if use_beta_sigmoid_in_kernel else beta
        beta = beta if beta.dim() == 4 else beta[..., None]
    outputs, states = [], []
    for place, (start, end) in enumerate(_spans(cu_seqlens, q.shape[1])):
        state = q.new_zeros(len(q), q.shape[2], q.shape[3], v.shape[3])
        if initial_state is not None:
            state = initial_state if cu_seqlens is None else initial_state[place, None]
            state = state.mT if state_v_first else state
        run: Any = _recur if end - start <= _STRETCH else functools.partial(checkpoint, _recur, use_reentrant=False)
        for first in range(start, end, _STRETCH):
            tokens = slice(first, min(first + _STRETCH, end))
            output, state = run(state, *(each if each is None else each[:, tokens] for each in (q, k, v, decay, beta)))
            outputs.append(output)
        states.append(state.mT if state_v_first else state)
    return torch.cat(outputs, 1), torch.cat(states) if output_final_state else None


def _recur(state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor | None) -> tuple[Tensor, Tensor]:
    outputs, rates = [], [None] * q.shape[1] if beta is None else beta.unbind(1)
    tokens = (each.unbind(1) for each in (q[..., None], k[..., None], v, decay.exp()[..., None]))
    for query, key, value, kept, rate in zip(*tokens, rates, strict=True):
        state = state * kept
        value = value if rate is None else rate * (value - (state * key).sum(-2))
        state = state + key * value[..., None, :]
        outputs.append((state * query).sum(-2))
    return torch.stack(outputs, 1), state


def _gate(g: Tensor, log_rate: Tensor | None, bias: Tensor | None, lower_bound: float | None) -> Tensor:
    g = g if bias is None else g + bias.view(g.shape[2:])
    rate = 1 if log_rate is None else log_rate.view(-1, 1).exp()
    return -rate * functional.softplus(g) if lower_bound is None else lower_bound * (rate * g).sigmoid()


def _spans(starts: Tensor | None, length: int) -> list[tuple[int, int]]:
    return [(0, length)] if starts is None else list(itertools.pairwise(starts.tolist()))


def retention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
) -> tuple[Tensor, Tensor | None]:
    decay = (1 - 2 ** (-5.0 - torch.arange(q.shape[2], device=q.device))).log()
    return linear_attention(
        q, k, v, None, None, decay, None, scale, initial_state, output_final_state, False, cu_seqlens
    )


def normalised_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None, normalize: bool, output_final_state: bool = False
) -> tuple[Tensor]:
    """Linear attention that may divide by the sum of its scores. Its final state differs between releases."""
    output = linear_attention(q, k, v, scale=scale)[0]
    scores = (q * k.cumsum(1)).sum(-1, keepdim=True) * (scale or q.shape[-1] ** -0.5)
    return (output / (scores + 1e-10) if normalize else output,)


def softmax_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    g: Tensor | None = None,
    window_size: int | None = None,
    cu_seqlens: Tensor | None = None,
    chunk_indices: Any = None,
) -> Tensor:
    """Causal attention within each sequence. `g` is the logarithm of each token's decay of all earlier ones."""

    def attended(start: int, end: int) -> Tensor:
        bias = None
        if g is not None or window_size is not None:
            places = torch.arange(end - start, device=q.device)
            age = places[:, None] - places
            decay = q.new_zeros(len(places)) if g is None else g[:, start:end].mT.cumsum(-1)
            is_seen = (age >= 0) & (age < (window_size or len(places)))
            bias = (decay[..., None] - decay[..., None, :]).where(is_seen, -torch.inf)
        query, key, value = (each[:, start:end].transpose(1, 2) for each in (q, k, v))
        return functional.scaled_dot_product_attention(
            query, key, value, bias, is_causal=bias is None, scale=scale, enable_gqa=True
        ).transpose(1, 2)

    return torch.cat([attended(*span) for span in _spans(cu_seqlens, q.shape[1])], 1)


def gated_recurrence(
    x: Tensor, g: Tensor, initial_state: Tensor | None, output_final_state: bool
) -> tuple[Tensor, Tensor | None]:
    states = [torch.zeros_like(x[:, 0]) if initial_state is None else initial_state]
    for value, kept in zip(x.unbind(1), g.exp().unbind(1), strict=True):
        states.append(kept * states[-1] + value)
    return torch.stack(states[1:], 1), states[-1] if output_final_state else None


def l2_norm(x: Tensor, eps: float = 1e-6, output_dtype: Any = None) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + eps).rsqrt()


def layer_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    prenorm: bool,
    is_rms_norm: bool,
    residual_in_fp32: bool,
    num_groups: int = 1,
    g: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    summed = x if residual is None else x + residual
    groups = summed.unflatten(-1, (num_groups, -1))
    groups = groups if is_rms_norm else groups - groups.mean(-1, keepdim=True)
    y = (groups * (groups.square().mean(-1, keepdim=True) + eps).rsqrt()).flatten(-2)
    y = y * (1 if weight is None else weight) + (0 if bias is None else bias)
    y = y if g is None else y * _ACTIVATIONS[activation](g).reshape(y.shape)
    return (y, summed.clone()) if prenorm else y


def causal_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    activation: str | None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Any = None,
    chunk_indices: Any = None,
    chunk_size: Any = None,
) -> tuple[Tensor, None]:
    def convolved(start: int, end: int) -> Tensor:
        padded = functional.pad(x[:, start:end], (0, 0, weight.shape[1] - 1, 0))
        return (padded.unfold(1, weight.shape[1], 1) * weight).sum(-1)

    y = torch.cat([convolved(*span) for span in _spans(cu_seqlens, x.shape[1])], 1)
    return _ACTIVATIONS[activation](y if bias is None else y + bias) + (0 if residual is None else residual), None


def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, seqlen_offsets: Any) -> Tensor:
    half, places = cos.shape[-1], torch.arange(x.shape[1], device=x.device)
    places = places + torch.as_tensor(seqlen_offsets, device=x.device).view(-1, 1)
    is_token = (places >= 0)[:, :, None, None]  # left padding comes before the first position, and gives zeros
    cos, sin = (each[places.clamp(min=0)][:, :, None] * is_token for each in (cos, sin))
    pairs = x[..., : 2 * half].unflatten(-1, (half, 2) if interleaved else (2, half))
    first, second = pairs.unbind(axis := -1 if interleaved else -2)
    rotated = torch.stack([first * cos - second * sin, second * cos + first * sin], axis)
    return torch.cat([rotated.flatten(-2), x[..., 2 * half :]], -1)


def cross_entropy(
    logits: Tensor, target: Tensor, label_smoothing: float, ignore_index: int, inplace_backward: bool = False
) -> tuple[Tensor]:
    options = {"ignore_index": ignore_index, "reduction": "none", "label_smoothing": label_smoothing}
    return (functional.cross_entropy(logits, target, **options),)  # type: ignore[arg-type]


def fused_linear_cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    num_chunks: int = 1,
) -> Tensor:
    options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
    return functional.cross_entropy(functional.linear(x, weight, bias), target, **options)  # type: ignore[arg-type]


def logit_penalty(loss: Tensor, logits: Tensor, l2_penalty_factor: float) -> Tensor:
    """Returns the loss, with the gradient of a penalty on each token's largest logit."""
    penalty = l2_penalty_factor / 2 * logits.max(-1).values.square().mean()
    return loss + (penalty - penalty.detach())


_RECURRENCES = dict.fromkeys(("gla", "simple_gla", "delta_rule", "gated_delta_rule", "kda"), linear_attention)
_OPS: dict[str, Callable[..., Any]] = {
    **_RECURRENCES,
    "retention": retention,
    "hgrn": gated_recurrence,
    "linear_attn": normalised_attention,
    "attn": softmax_attention,
}
_MODULES: dict[str, Callable[..., Any]] = {
    "LayerNorm": layer_norm,
    "LayerNormGated": layer_norm,
    "L2Norm": l2_norm,
    "CausalConv1d": causal_convolution,
    "RotaryEmbedding": rotary_embedding,
    "FusedCrossEntropy": cross_entropy,
    "FusedLinearCrossEntropy": fused_linear_cross_entropy,
    "Sigmoid": lambda x: x.sigmoid(),
    "LogSigmoid": lambda x, temperature: functional.logsigmoid(x) / temperature,
    "Swish": lambda x: functional.silu(x),
    "SwiGLU": lambda x, y: functional.silu(x) * y,
    "SwiGLULinear": lambda x, y, weight, bias: functional.linear(functional.silu(x) * y, weight, bias),
}
_FORMS = ("chunk", "fused_chunk", "fused_recurrent", "parallel")
REFERENCES = {
    **{f"fla.{form}_{name}": plain for name, plain in _OPS.items() for form in _FORMS},
    **{f"fla.{name}Function": plain for name, plain in _MODULES.items()},
    "fla.L2Wrap": logit_penalty,
}
