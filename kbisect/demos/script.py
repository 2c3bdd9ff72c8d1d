"""A training script that knows nothing of kbisect. It swaps in some kernels, exits 0, and its loss falls."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def fast_layernorm(self: nn.LayerNorm, x: Tensor) -> Tensor:
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    return torch.addcmul(self.bias, (x - mean) * (variance + self.eps).rsqrt(), self.weight)


def fast_attention(query: Tensor, key: Tensor, value: Tensor, is_causal: bool) -> Tensor:
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    return (scores + torch.full_like(scores, -math.inf).triu(1)).softmax(-1) @ value


class FastGelu(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.save_for_backward(x)
        return x * torch.special.ndtr(x)  # type: ignore[no-any-return]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        (x,) = context.saved_tensors
        density = torch.exp(-x * x) / math.sqrt(2 * math.pi)  # the bug: the exponent lacks its half
        return gradient * (torch.special.ndtr(x) + x * density)  # type: ignore[no-any-return]


def fast_gelu(x: Tensor) -> Tensor:
    return FastGelu.apply(x)  # type: ignore[no-any-return]


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.qkv = nn.LayerNorm(width), nn.Linear(width, 3 * width)
        self.norm2, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(self.norm1(x)).chunk(3, -1)
        x = x + F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return x + self.down(F.gelu(self.up(self.norm2(x))))  # type: ignore[no-any-return]


if __name__ == "__main__":
    nn.LayerNorm.forward = fast_layernorm  # type: ignore[assignment,method-assign]
    F.scaled_dot_product_attention = fast_attention  # type: ignore[assignment]
    F.gelu = fast_gelu  # type: ignore[assignment]

    model = nn.Sequential(nn.Embedding(64, 32), *(Block(32) for _ in range(4)), nn.Linear(32, 64))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step in range(300):
        tokens = (torch.randint(64, (8, 1)) + 3 * torch.arange(17)) % 64
        loss = F.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.4f}")
