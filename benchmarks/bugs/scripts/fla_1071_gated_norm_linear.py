"""Trains a small language model with a fused gated norm and projection."""

import os

os.environ.setdefault("TRITON_INTERPRET", "1")

import on_cpu  # noqa: F401
import torch
from fla.modules.fused_norm_gate import FusedRMSNormGatedLinear
from torch import nn

torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(32, 64), nn.Linear(32, 64), nn.Linear(64, 32)
        self.norm = FusedRMSNormGatedLinear(64)

    def forward(self, x):
        return x + self.norm(self.up(x), self.gate(x), self.down.weight, self.down.bias)


model = nn.Sequential(nn.Embedding(64, 32), Block(), nn.Linear(32, 64))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(3):
    tokens = torch.randint(64, (2, 25))
    loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item())
