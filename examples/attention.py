"""A causal softmax that leaves its diagonal tiles unmasked. In `kbisect tui`, press a, d and 3 to see them."""

import torch
from torch import nn

import kbisect

TILE = 16


class CausalSoftmax(nn.Module):
    def forward(self, scores):
        return (scores + torch.full_like(scores, -torch.inf).triu(1)).softmax(-1)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.softmax, self.out = nn.Linear(64, 192), CausalSoftmax(), nn.Linear(64, 64)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        return x + self.out((self.softmax(q @ k.mT / 4) @ v).transpose(1, 2).flatten(2))


def tiled_softmax(module, scores):
    tile = torch.arange(scores.shape[-1]) // TILE
    return scores.masked_fill(tile > tile[:, None], -torch.inf).softmax(-1)


hunt = kbisect.Hunt(
    model=lambda: nn.Sequential(*(Attention() for _ in range(4))),
    inputs=lambda: torch.randn(2, 96, 64),
    changes=[kbisect.Replace(CausalSoftmax, tiled_softmax)],
)
