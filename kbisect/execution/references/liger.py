"""References for Liger's autograd functions. A parameter that is named and not used changes no result."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _normalised(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def rms_norm(
    X: Tensor, W: Tensor | None, eps: float, offset: float, casting_mode: str, in_place: bool, row_mode: Any = None
) -> Tensor:
    return _normalised(X, eps) * (1 if W is None else offset + W)


def fused_add_rms_norm(
    X: Tensor, R: Tensor, W: Tensor, eps: float, offset: float, casting_mode: str, in_place: bool
) -> tuple[Tensor, Tensor]:
    return _normalised(X + R, eps) * (offset + W), X + R


def layer_norm(X: Tensor, W: Tensor, B: Tensor | None, eps: float) -> Tensor:
    return functional.layer_norm(X, X.shape[-1:], W, B, eps)


def group_norm(
    X: Tensor,
    affine_scaling_weight: Tensor,
    affine_shifting_bias: Tensor,
    num_channels: int,
    num_groups: int,
    eps: float,
) -> Tensor:
    return functional.group_norm(X, num_groups, affine_scaling_weight, affine_shifting_bias, eps)


def poly_norm(X: Tensor, W: Tensor, B: Tensor, eps: float, in_place: bool = True) -> Tensor:
    return W[0] * _normalised(X**3, eps) + W[1] * _normalised(X**2, eps) + W[2] * _normalised(X, eps) + B


def dynamic_tanh(x: Tensor, alpha: Tensor, gamma: Tensor, beta: Tensor | None) -> Tensor:
    return (alpha * x).tanh() * gamma + (0 if beta is None else beta)


def swiglu(a: Tensor, b: Tensor, gate_multiplier: float = 1.0, down_multiplier: float = 1.0) -> Tensor:
    return functional.silu(a * gate_multiplier) * b * down_multiplier


def mlp(
    input: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    down_weight: Tensor,
    gate_multiplier: float = 1.0,
    down_multiplier: float = 1.0,
) -> Tensor:
    return swiglu(input @ gate_weight.T, input @ up_weight.T, gate_multiplier, down_multiplier) @ down_weight.T


def experts(x: Tensor, gate_up_proj: Tensor, down_proj: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    output = torch.zeros_like(x)
    for expert, (up, down) in enumerate(zip(gate_up_proj, down_proj, strict=True)):
        tokens, places = (top_k_index == expert).nonzero(as_tuple=True)
        gate, value = (x[tokens] @ up.T).chunk(2, -1)
        output = output.index_add(0, tokens, swiglu(gate, value) @ down.T * top_k_weights[tokens, places, None])
    return output


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    half = cos.shape[-1] // 2
    cos, sin = cos[:, None, :, :half].detach(), sin[:, None, :, :half].detach()

    def rotated(x: Tensor) -> Tensor:
        first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
        return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], -1)

    return rotated(q), rotated(k)


def cross_entropy(
    _input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    softcap: float | None = None,
    in_place: bool = False,
    loss_dtype: Any = None,
) -> tuple[Tensor]:
    logits = softcap * (_input / softcap).tanh() if softcap else _input
    options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
    loss = functional.cross_entropy(logits, target, weight, **options)  # type: ignore[arg-type]
    return (loss if (target != ignore_index).any() else loss.nan_to_num(),)


def fused_linear_cross_entropy(
    _input: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    ce_weight: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    reduction: str,
    softcap: float | None = None,
    accum_dtype: Any = None,
    chunk_mem_const: Any = None,
) -> tuple[Tensor]:
    logits = functional.linear(_input, weight, bias)
    return cross_entropy(logits, target, ce_weight, ignore_index, label_smoothing, reduction, softcap)


def kl_divergence(y_pred: Tensor, y_true: Tensor, reduction: str, log_target: bool, eps: float = 0.0) -> Tensor:
    terms = functional.kl_div(y_pred, y_true.detach(), reduction="none", log_target=log_target)
    return {"none": terms, "sum": terms.sum(), "mean": terms.mean(), "batchmean": terms.sum() / len(terms)}[reduction]


def distillation(
    student_input: Tensor,
    student_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor,
    true_labels: Tensor,
    weight_hard_loss: float,
    weight_soft_loss: float,
    beta: float,
    ignore_index: int,
    temperature: float,
    student_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    compiled: bool = False,
    chunk_size: int = 0,
) -> Tensor:
    """Cross entropy and the generalised Jensen-Shannon divergence, averaged over the tokens that have a label."""
    logits = functional.linear(student_input, student_weight, student_bias)
    taught = functional.linear(teacher_input, teacher_weight, teacher_bias).detach()
    student, teacher = ((each / temperature).log_softmax(-1) for each in (logits, taught))

    def divergence(of: Tensor, to: Tensor) -> Tensor:
        return (of.exp() * (of - to)).sum(-1)

    if beta in (0, 1):
        soft = divergence(student, teacher) if beta else divergence(teacher, student)
    else:
        mixed = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
        soft = beta * divergence(teacher, mixed) + (1 - beta) * divergence(student, mixed)
    hard = functional.cross_entropy(logits, true_labels, ignore_index=ignore_index, reduction="none")
    has_label = true_labels != ignore_index
    return (weight_hard_loss * hard + weight_soft_loss * soft)[has_label].sum() / has_label.sum().clamp(min=1)


def total_variation(p: Tensor, q: Tensor, reduction: str) -> Tensor:
    terms = (p - q.detach()).abs() / 2
    return {"none": terms, "sum": terms.sum(), "mean": terms.mean(), "batchmean": terms.sum() / len(terms)}[reduction]


_BY_NAME: dict[str, Callable[..., Any]] = {
    "RMSNorm": rms_norm,
    "FusedAddRMSNorm": fused_add_rms_norm,
    "LayerNorm": layer_norm,
    "GroupNorm": group_norm,
    "PolyNorm": poly_norm,
    "DyT": dynamic_tanh,
    "SiLUMul": swiglu,
    "FusedGateUpSiLUMul": lambda y, in_place=False: swiglu(*y.chunk(2, -1)),
    "GELUMul": lambda a, b: functional.gelu(a, approximate="tanh") * b,
    "ReLUSquared": lambda X: X.relu().square(),
    "MLP": mlp,
    "FusedMoE": experts,
    "Softmax": lambda input_: input_.softmax(-1),
    "Rope": rope,
    "CrossEntropy": cross_entropy,
    "FusedLinearCrossEntropy": fused_linear_cross_entropy,
    "FusedLinearJSD": distillation,
    "KLDivLoss": kl_divergence,
    "TVDLoss": total_variation,
}
REFERENCES = {f"liger_kernel.Liger{name}Function": plain for name, plain in _BY_NAME.items()}
