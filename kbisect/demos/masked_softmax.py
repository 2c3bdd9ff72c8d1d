"""Two Triton kernels at 16 sites. The softmax pads a row with zeros, which shows at the one site with an odd width."""

# mypy: ignore-errors
from itertools import pairwise

import torch
from torch import nn

import kbisect

try:
    import triton
    import triton.language as tl
except ImportError:
    raise kbisect.UsageError("This demo needs a GPU and Triton. `kbisect demo kernels` runs anywhere.") from None

WIDTHS = [512, 512, 1024, 512, 256, 512, 1000, 512, 512]


@triton.jit
def softmax_kernel(source, target, width, BLOCK: tl.constexpr):
    start, lanes = tl.program_id(0) * width, tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for first in range(0, width, BLOCK):
        # The fault: a lane past the end should read -inf, whose exponential is 0.
        total += tl.exp(tl.load(source + start + first + lanes, mask=first + lanes < width, other=0.0))
    for first in range(0, width, BLOCK):
        inside = first + lanes < width
        values = tl.exp(tl.load(source + start + first + lanes, mask=inside))
        tl.store(target + start + first + lanes, values / tl.sum(total), mask=inside)


@triton.jit
def silu_kernel(source, target, count, BLOCK: tl.constexpr):
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + places, mask=places < count)
    tl.store(target + places, values * tl.sigmoid(values), mask=places < count)


def softmax(module: nn.Softmax, x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    y = torch.empty_like(x)
    softmax_kernel[(x.numel() // x.shape[-1],)](x, y, x.shape[-1], BLOCK=32)
    return y


def silu(module: nn.SiLU, x: torch.Tensor) -> torch.Tensor:
    x = x.contiguous()
    y = torch.empty_like(x)
    silu_kernel[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), BLOCK=1024)
    return y


class Gated(nn.Sequential):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        hidden = self[2](self[1](self[0](x)))
        return hidden + self[3](hidden) * hidden.shape[-1] / 4


def model() -> nn.Module:
    layers = pairwise(WIDTHS)
    return nn.Sequential(*(Gated(nn.Linear(a, b), nn.SiLU(), nn.LayerNorm(b), nn.Softmax(-1)) for a, b in layers))


hunt = kbisect.Hunt(
    model=model,
    inputs=lambda: torch.randn(4096, WIDTHS[0]),
    changes=[kbisect.Replace(nn.SiLU, silu), kbisect.Replace(nn.Softmax, softmax)],
    device="cuda",
)
