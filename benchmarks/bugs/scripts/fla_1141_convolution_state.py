"""Trains a small convolutional language model piece by piece, carrying its state."""

import os

os.environ.setdefault("TRITON_INTERPRET", "1")

import on_cpu  # noqa: F401
import torch
from fla.modules.convolution import causal_conv1d
from torch import nn

torch.manual_seed(0)


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(32, 4) / 2)

    def forward(self, x):
        state, outputs = None, []
        for piece in x.split([8, 2, 6], dim=1):
            y, state = causal_conv1d(piece.contiguous(), self.weight, initial_state=state, output_final_state=True)
            outputs.append(y)
        return x + torch.cat(outputs, dim=1)


model = nn.Sequential(nn.Embedding(64, 32), Mixer(), nn.Linear(32, 64))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(3):
    tokens = torch.randint(64, (2, 17))
    loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item())
