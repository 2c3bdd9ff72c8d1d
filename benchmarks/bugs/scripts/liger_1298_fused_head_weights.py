"""Trains a small language model on weighted sequences, with Liger's fused linear cross entropy."""

import os

os.environ.setdefault("TRITON_INTERPRET", "1")

import on_cpu  # noqa: F401
import torch
from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss
from torch import nn

torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 32), nn.GELU())
        self.head = nn.Linear(32, 64, bias=False)
        self.criterion = LigerFusedLinearCrossEntropyLoss(reduction="none")

    def forward(self, tokens, labels):
        return self.criterion(self.head.weight, self.body(tokens).flatten(0, 1), labels.flatten()).view_as(labels)


model = Model()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(3):
    tokens, rewards = torch.randint(64, (4, 9)), torch.rand(4, 1)
    loss = (model(tokens[:, :-1], tokens[:, 1:]) * rewards).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item())
