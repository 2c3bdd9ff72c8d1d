"""Distils a small language model on padded rows, with Liger's chunked JSD loss."""

import os

os.environ.setdefault("TRITON_INTERPRET", "1")

import on_cpu  # noqa: F401
import torch
from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss
from torch import nn

torch.manual_seed(0)
student = nn.Sequential(nn.Embedding(64, 16), nn.Linear(16, 16), nn.Linear(16, 64, bias=False))
teacher = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 32), nn.Linear(32, 64, bias=False)).requires_grad_(False)
criterion = LigerFusedLinearJSDLoss(weight_hard_loss=0.5, weight_soft_loss=0.5, compiled=False)
optimizer = torch.optim.AdamW(student.parameters(), lr=1e-3)
for step in range(3):
    tokens = torch.randint(1, 64, (2, 13))
    tokens[1, 6:] = 0
    inputs, labels = tokens[:, :-1].flatten(), tokens[:, 1:].flatten()
    labels = labels.masked_fill(labels == 0, -100)
    loss = criterion(student[:-1](inputs), student[-1].weight, teacher[:-1](inputs), teacher[-1].weight, labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item())
