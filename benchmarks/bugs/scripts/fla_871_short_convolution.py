"""Trains a small language model that joins a short convolution with a second branch."""

import os

os.environ.setdefault("TRITON_INTERPRET", "1")

import on_cpu  # noqa: F401
import torch
from fla.modules import ShortConvolution
from torch import nn

torch.manual_seed(0)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = ShortConvolution(32, kernel_size=4, activation="silu")
        self.side, self.out = nn.Linear(32, 32), nn.Linear(64, 32)

    def forward(self, x):
        y, _ = self.conv(x)
        return x + self.out(torch.cat([y, self.side(x)], dim=-1))


model = nn.Sequential(nn.Embedding(64, 32), Mixer(), nn.Linear(32, 64))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(3):
    tokens = torch.randint(64, (2, 25))
    loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item())
