"""Distils a small language model with Liger's KL divergence."""

import os

os.environ.setdefault("TRITON_INTERPRET", "1")

import on_cpu  # noqa: F401
import torch
from liger_kernel.transformers.kl_div import LigerKLDIVLoss
from torch import nn

torch.manual_seed(0)
VOCABULARY = 32000
teacher = nn.Sequential(nn.Embedding(VOCABULARY, 16), nn.Linear(16, VOCABULARY))
student = nn.Sequential(nn.Embedding(VOCABULARY, 8), nn.Linear(8, VOCABULARY))
criterion = LigerKLDIVLoss(reduction="batchmean")
optimizer = torch.optim.AdamW(student.parameters(), lr=1e-3)
for step in range(3):
    tokens = torch.randint(VOCABULARY, (8,))
    with torch.no_grad():
        target = teacher(tokens).softmax(-1)
    loss = criterion(student(tokens).log_softmax(-1), target)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item())
