"""Three "fast" kernels at 49 sites of a small transformer. Two sites are wrong, but only together.

The MLP kernel has a fast path for one odd width, which returns the right values in a column-major layout. The layer
norm kernel reads its input's memory as if it were row-major. Either alone is harmless.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import kbisect

WIDTH, HEADS, LAYERS, VOCABULARY = 64, 4, 12, 256


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def split_heads(self, x: Tensor) -> list[Tensor]:
        return [part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in self.qkv(x).chunk(3, dim=-1)]

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.split_heads(x)
        scores = q @ k.transpose(-2, -1) / math.sqrt(q.shape[-1])
        future = torch.ones_like(scores, dtype=torch.bool).triu(1)
        mixed = scores.masked_fill(future, -math.inf).softmax(-1) @ v
        return F.linear(mixed.transpose(1, 2).flatten(2), self.out.weight, self.out.bias)


class Mlp(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, hidden), nn.Linear(hidden, WIDTH)

    def forward(self, x: Tensor, residual: Tensor) -> Tensor:
        return torch.add(residual, self.down(F.gelu(self.up(x))))


class Block(nn.Module):
    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.norm1, self.attention = nn.LayerNorm(WIDTH), Attention()
        self.norm2, self.mlp = nn.LayerNorm(WIDTH), Mlp(hidden)

    def forward(self, x: Tensor) -> Tensor:
        x = (x + self.attention(self.norm1(x))).contiguous()
        result: Tensor = self.mlp(self.norm2(x), x)
        return result


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        # One layer has been pruned.
        self.blocks = nn.Sequential(*(Block(200 if layer == 7 else 256) for layer in range(LAYERS)))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, tokens: Tensor) -> Tensor:
        return F.linear(self.norm(self.blocks(self.embedding(tokens))), self.embedding.weight)


def layernorm(module: nn.LayerNorm, x: Tensor) -> Tensor:
    width = x.shape[-1]
    rows = x.as_strided((x.numel() // width, width), (width, 1))  # the fault: the strides are assumed, not read
    centred = rows - rows.mean(-1, keepdim=True)
    scaled = centred * torch.rsqrt(centred.square().mean(-1, keepdim=True) + module.eps)
    return torch.addcmul(module.bias, scaled, module.weight).view(x.shape)


def fused_mlp(module: Mlp, x: Tensor, residual: Tensor) -> Tensor:
    hidden = F.gelu(module.up(x)).flatten(0, 1)
    start = (residual + module.down.bias).flatten(0, 1)
    if hidden.shape[-1] % 32:
        return torch.addmm(start.T.contiguous(), module.down.weight, hidden.T).T.view(x.shape)
    return torch.addmm(start, hidden, module.down.weight.T).view(x.shape)


def flash_attention(module: Attention, x: Tensor) -> Tensor:
    q, k, v = module.split_heads(x)
    mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return F.linear(mixed.transpose(1, 2).flatten(2), module.out.weight, module.out.bias)


hunt = kbisect.Hunt(
    model=Transformer,
    inputs=lambda: torch.randint(VOCABULARY, (2, 24)),
    changes=[
        kbisect.Replace(nn.LayerNorm, layernorm),
        kbisect.Replace(Attention, flash_attention),
        kbisect.Replace(Mlp, fused_mlp),
    ],
)
