"""Right and wrong kernels, written in torch. A case is a reference module, its inputs, and a stand-in for `forward`.

The right ones are honest reorderings. They compute in float32 and round once, as real kernels for half types do.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16
ALL = (F32, F16, BF16)


class Case(NamedTuple):
    name: str
    problem: tuple
    kernel: object
    dtype: torch.dtype


class Op(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class CastingRmsNorm(nn.Module):
    """As Hugging Face writes it, with a cast to float32 inside."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(512))

    def forward(self, x):
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def op(function):
    return lambda: Op(function)


SOFTMAX = (op(lambda x: x.softmax(-1)), lambda: (torch.rand(16, 16384),))
LAYERNORM = (lambda: nn.LayerNorm(768), lambda: (torch.randn(32, 768),))
NARROW_LAYERNORM = (lambda: nn.LayerNorm(24), lambda: (torch.randn(256, 24),))
RMSNORM = (CastingRmsNorm, lambda: (torch.randn(32, 512),))
MATMUL = (op(torch.matmul), lambda: (torch.randn(48, 1000), torch.randn(1000, 40)))
LINEAR = (lambda: nn.Linear(256, 96), lambda: (torch.rand(40, 256),))
GELU = (op(F.gelu), lambda: (torch.randn(64, 1000),))
RELU = (op(torch.relu), lambda: (torch.rand(64, 1000),))
SIGMOID = (op(torch.sigmoid), lambda: (torch.randn(64, 1000),))
SUM = (op(lambda x: x.sum(-1)), lambda: (torch.rand(64, 4100),))
MAX = (op(lambda x: x.amax(-1)), lambda: (torch.rand(256, 100),))
CUMSUM = (op(lambda x: x.cumsum(-1)), lambda: (torch.randn(16, 1024),))
ARGMAX = (op(lambda x: x.argmax(-1)), lambda: (torch.randn(256, 64).mul(2).round(),))
LOG = (op(torch.log), lambda: (torch.randn(64, 256),))
ATTENTION = (
    op(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True)),
    lambda: tuple(torch.randn(2, 2, 64, 32) for _ in range(3)),
)
LOSS = (op(F.cross_entropy), lambda: (torch.randn(128, 500), torch.randint(500, (128,))))
CONV = (lambda: nn.Conv2d(8, 8, 3, padding=1), lambda: (torch.randn(2, 8, 20, 20),))
UPPER = (op(lambda a, b: (a @ b).triu()), lambda: (torch.randn(128, 64), torch.randn(64, 128)))


def wide(function):
    """Computes in float32 and rounds once."""

    def kernel(module, *inputs):
        result = function(module, *(x.float() if x.is_floating_point() else x for x in inputs))
        return result.to(inputs[0].dtype) if result.is_floating_point() else result

    return kernel


def sequential_sum(x, lanes=1):
    """numpy adds in order, in the array's own type; torch would use doubles."""
    padded = F.pad(x, (0, -x.shape[-1] % lanes)).unflatten(-1, (-1, lanes))
    return torch.from_numpy(padded.cpu().numpy().cumsum(-2)[..., -1, :].sum(-1)).to(x.device)


def layernorm(module, x, correction=0, eps=1e-5, weight=True, bias=True, one_pass=False, eps_outside=False):
    mean = x.mean(-1, keepdim=True)
    variance = (
        x.square().mean(-1, keepdim=True) - mean**2 if one_pass else x.var(-1, keepdim=True, correction=correction)
    )
    scaled = (x - mean) / (variance.sqrt() + eps if eps_outside else (variance + eps).sqrt())
    return scaled * (module.weight.float() if weight else 1) + (module.bias.float() if bias else 0)


def softmax_base_2(_, x):
    powers = torch.exp2(x * math.log2(math.e) - x.amax(-1, keepdim=True) * math.log2(math.e))
    return powers * (1 / sequential_sum(powers, lanes=32))[..., None]


def attention(_, q, k, v, scale=None, diagonal=1):
    scores = q.float() @ k.float().mT * (scale or q.shape[-1] ** -0.5)
    scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(diagonal), -math.inf)
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    # As in flash attention, the probabilities go through the tensor cores in the inputs' type.
    return (powers.to(q.dtype).float() @ v.float() / powers.sum(-1, keepdim=True)).to(q.dtype)


def split_k(_, a, b, step=96):
    return sum(a[:, k : k + step] @ b[k : k + step] for k in range(0, a.shape[1], step))


def doubling_scan(_, x):
    for step in (2**power for power in range(x.shape[-1].bit_length())):
        x = x + F.pad(x, (step, 0))[..., : x.shape[-1]]
    return x


def atomic_sum(_, x):
    """In another order on every run."""
    generator = torch.Generator()
    generator.seed()
    return sequential_sum(x[..., torch.randperm(x.shape[-1], generator=generator)])


def as_tf32(x):
    return (x.contiguous().view(torch.int32) & ~0x1FFF).view(torch.float32)


def partly_written(function, keep):
    def kernel(module, *inputs):
        result = function(module, *inputs)
        output = torch.empty_like(result)
        output[keep(result)] = result[keep(result)]
        return output

    return kernel


def edited(edit):
    def kernel(module, *inputs):
        result = type(module).forward(module, *inputs).clone()
        edit(result)
        return result

    return kernel


def cached_by_address():
    seen = {}
    return lambda module, x: seen.setdefault((id(module), x.data_ptr(), x.shape), type(module).forward(module, x))


def clobbers_weight(module, x):
    result = F.linear(x, module.weight, module.bias)
    module.weight.data[0] = 0
    return result


class Lazy(torch.Tensor):
    pass


def _cases(*rows):
    return [
        Case(f"{name}, {str(dtype)[6:]}", problem, kernel, dtype)
        for name, problem, kernel, dtypes in rows
        for dtype in dtypes
    ]


RIGHT = _cases(
    ("softmax in base 2", SOFTMAX, wide(softmax_base_2), ALL),
    ("layernorm", LAYERNORM, wide(layernorm), ALL),
    ("layernorm in one pass", LAYERNORM, wide(lambda m, x: layernorm(m, x, one_pass=True)), ALL),
    ("rmsnorm rounded once", RMSNORM, wide(lambda m, x: x / (x.square().mean(-1, True) + 1e-6).sqrt() * m.weight), ALL),
    ("split-k matmul", MATMUL, wide(split_k), ALL),
    ("sequential matmul", MATMUL, wide(lambda _, a, b: sequential_sum(a[:, None] * b.T)), (F32,)),
    ("linear, bias added after rounding", LINEAR, lambda m, x: x @ m.weight.T + m.bias, ALL),
    ("gelu by erf", GELU, wide(lambda _, x: 0.5 * x * (1 + torch.erf(x * 0.5**0.5))), ALL),
    ("relu by abs", RELU, wide(lambda _, x: (x + x.abs()) / 2), (F32,)),
    ("sigmoid by tanh", SIGMOID, wide(lambda _, x: 0.5 + 0.5 * torch.tanh(x / 2)), ALL),
    ("sequential sum", SUM, wide(lambda _, x: sequential_sum(x)), ALL),
    ("sum by atomics", SUM, wide(atomic_sum), (F32,)),
    ("scan by doubling", CUMSUM, wide(doubling_scan), ALL),
    ("argmax, last of a tie", ARGMAX, lambda _, x: x.shape[-1] - 1 - x.flip(-1).argmax(-1), (F32, BF16)),
    ("log, with its NaNs", LOG, wide(lambda _, x: torch.log2(x) * math.log(2)), (F32, F16)),
    ("flash attention", ATTENTION, attention, ALL),
    ("cross entropy", LOSS, wide(lambda _, x, y: (x.logsumexp(-1) - x.gather(1, y[:, None])[:, 0]).mean()), ALL),
    (
        "convolution by unfolding",
        CONV,
        wide(lambda m, x: (m.weight.float().flatten(1) @ F.unfold(x, 3, padding=1) + m.bias[:, None]).view(x.shape)),
        ALL,
    ),
)

WRONG = _cases(
    ("softmax of zeros", SOFTMAX, lambda _, x: torch.zeros_like(x), (F32, BF16)),
    ("softmax, uniform", SOFTMAX, lambda _, x: torch.full_like(x, 1 / x.shape[-1]), (F32,)),
    ("softmax without the maximum", SOFTMAX, wide(lambda _, x: x.exp() / x.exp().sum(-1, True)), (F32,)),
    (
        "softmax missing its tail",
        SOFTMAX,
        wide(lambda _, x: x.softmax(-1) / x.softmax(-1)[..., :-8].sum(-1, True)),
        (F32,),
    ),
    ("layernorm over n - 1", LAYERNORM, wide(lambda m, x: layernorm(m, x, correction=1)), ALL),
    ("narrow layernorm over n - 1", NARROW_LAYERNORM, wide(lambda m, x: layernorm(m, x, correction=1)), (F16, BF16)),
    ("layernorm without its weight", LAYERNORM, wide(lambda m, x: layernorm(m, x, weight=False)), (F32, BF16)),
    ("layernorm without its bias", LAYERNORM, wide(lambda m, x: layernorm(m, x, bias=False)), (F16,)),
    ("layernorm with another epsilon", LAYERNORM, wide(lambda m, x: layernorm(m, x, eps=1e-6)), (F32, BF16)),
    ("layernorm, epsilon outside the root", LAYERNORM, wide(lambda m, x: layernorm(m, x, eps_outside=True)), (F32,)),
    ("rmsnorm that centres", RMSNORM, wide(lambda m, x: F.layer_norm(x, (512,), m.weight.float(), eps=1e-6)), (BF16,)),
    ("rmsnorm through fp16", RMSNORM, lambda m, x: type(m).forward(m, x.half().float()), (F32,)),
    ("matmul in TF32", MATMUL, lambda _, a, b: as_tf32(a) @ as_tf32(b), (F32,)),
    ("matmul missing the last k", MATMUL, lambda _, a, b: a[:, :-1] @ b[:-1], ALL),
    ("matmul summed in half", MATMUL, lambda m, a, b: split_k(m, a, b, step=2), (F16,)),
    ("matmul, one row stale", MATMUL, edited(lambda y: y[17].copy_(y[16])), (BF16,)),
    ("matmul, one element off by 1%", MATMUL, edited(lambda y: y[-1, -1].mul_(1.01)), (F32,)),
    ("triangle, zeros never written", UPPER, partly_written(Op.forward, lambda y: y != 0), (F32, F16)),
    ("linear without its bias", LINEAR, lambda m, x: x @ m.weight.T, (F32, BF16)),
    ("linear that overwrites a weight", LINEAR, clobbers_weight, (F32,)),
    ("linear cached by address", LINEAR, cached_by_address(), (F32,)),
    ("linear as a lazy subclass", LINEAR, lambda m, x: F.linear(x, m.weight, m.bias).as_subclass(Lazy), (F32,)),
    ("gelu by tanh", GELU, lambda _, x: F.gelu(x, approximate="tanh"), (F32,)),
    ("gelu by sigmoid", GELU, wide(lambda _, x: x * torch.sigmoid(1.702 * x)), (F32, F16)),
    ("gelu over its input", GELU, lambda _, x: x.copy_(F.gelu(x)), (F32,)),
    ("relu that copies", RELU, lambda _, x: x.clone(), (F32, BF16)),
    ("relu clipped at 6", RELU, lambda _, x: F.relu6(x), (F16,)),
    ("relu, tail never written", RELU, partly_written(Op.forward, lambda _: (..., slice(992))), (F32,)),
    ("sigmoid that overflows", SIGMOID, wide(lambda _, x: x.exp() / (1 + x.exp())), (F32,)),
    ("sum missing its tail", SUM, lambda _, x: x[..., :4096].sum(-1), (F32, F16)),
    ("maximum from zero", MAX, lambda _, x: x.amax(-1).clamp(min=0), (F32,)),
    ("maximum missing the last", MAX, lambda _, x: x[..., :-1].amax(-1), (F32,)),
    ("scan, exclusive", CUMSUM, lambda _, x: x.cumsum(-1) - x, (F32,)),
    ("argmax of the magnitude", ARGMAX, lambda _, x: x.abs().argmax(-1), (F32,)),
    ("log that swallows NaN", LOG, lambda _, x: x.log().nan_to_num(), (F32,)),
    ("attention that sees one ahead", ATTENTION, lambda m, *qkv: attention(m, *qkv, diagonal=2), (BF16,)),
    ("attention scaled by 1/sqrt(33)", ATTENTION, lambda m, *qkv: attention(m, *qkv, scale=33**-0.5), (F32, F16)),
    ("cross entropy over n - 1", LOSS, lambda _, x, y: F.cross_entropy(x, y, reduction="sum") / (len(y) - 1), (F32,)),
    (
        "convolution, edges repeated",
        CONV,
        lambda m, x: F.conv2d(F.pad(x, (1,) * 4, "replicate"), m.weight, m.bias),
        (F32,),
    ),
)
