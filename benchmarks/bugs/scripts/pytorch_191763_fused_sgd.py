"""Trains a small classifier with SGD."""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

parser = argparse.ArgumentParser()
parser.add_argument("--dtype", default="bfloat16")
parser.add_argument("--fused", action="store_true")
parser.add_argument("--checkpoint", action="store_true")
parser.add_argument("--log-every", type=int, default=1)
args = parser.parse_args()
dtype = getattr(torch, args.dtype)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU())
        self.head = nn.Linear(64, 10)

    def forward(self, x):
        return self.head(checkpoint(self.body, x, use_reentrant=False) if args.checkpoint else self.body(x))


torch.manual_seed(0)
model = Classifier().to(dtype)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5, fused=args.fused)

for step in range(5):
    x = torch.randn(32, 32).to(dtype)
    loss = F.cross_entropy(model(x).float(), x[:, :10].argmax(1))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % args.log_every == 0:
        print(f"step {step} loss {loss.item():.6f}")
