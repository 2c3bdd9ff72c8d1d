"""Trains a small classifier with Liger's LayerNorm."""

import os

os.environ.setdefault("TRITON_INTERPRET", "1")

import on_cpu  # noqa: F401
import torch
from liger_kernel.transformers import LigerLayerNorm
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 48), nn.GELU(), LigerLayerNorm(48), nn.Linear(48, 10))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(3):
    features, labels = torch.randn(16, 16), torch.randint(10, (16,))
    loss = nn.functional.cross_entropy(model(features), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item())
