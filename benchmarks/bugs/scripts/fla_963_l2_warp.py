"""Trains a small language model with a penalty on its logits, and gradient accumulation."""

import os

os.environ.setdefault("TRITON_INTERPRET", "1")

import on_cpu  # noqa: F401
import torch
from fla.modules.l2warp import l2_warp
from torch import nn

torch.manual_seed(0)
ACCUMULATION = 4
model = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 64))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(3):
    for _ in range(ACCUMULATION):
        tokens = torch.randint(64, (2, 17))
        logits = model(tokens[:, :-1])
        loss = l2_warp(nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()), logits)
        (loss / ACCUMULATION).backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item())
