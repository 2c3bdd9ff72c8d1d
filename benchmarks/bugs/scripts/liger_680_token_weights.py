"""Trains a small language model on weighted tokens, with Liger's cross entropy."""

import os

os.environ.setdefault("TRITON_INTERPRET", "1")

import on_cpu  # noqa: F401
import torch
from liger_kernel.transformers import LigerCrossEntropyLoss
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 64))
criterion = LigerCrossEntropyLoss(reduction="none")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(3):
    tokens, weights = torch.randint(64, (2, 13)), torch.rand(24)
    losses = criterion(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    loss = (losses * weights).sum() / weights.sum()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item())
