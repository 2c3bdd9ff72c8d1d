"""Trains a small convolutional classifier with the SGDW optimizer and momentum."""

import argparse

import torch
import torch.nn.functional as F
from pytorch_optimizer import SGDW
from torch import nn

parser = argparse.ArgumentParser()
parser.add_argument("--foreach", action="store_true")
parser.add_argument("--channels-last", action="store_true")
parser.add_argument("--log-every", type=int, default=1)
args = parser.parse_args()

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(3, 8, 3, padding=1),
    nn.SiLU(),
    nn.Conv2d(8, 8, 3, stride=2, padding=1),
    nn.SiLU(),
    nn.Flatten(),
    nn.Linear(128, 10),
)
if args.channels_last:
    model.to(memory_format=torch.channels_last)
optimizer = SGDW(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01, foreach=args.foreach)

for step in range(5):
    images, labels = torch.randn(16, 3, 8, 8), torch.randint(10, (16,))
    loss = F.cross_entropy(model(images), labels)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % args.log_every == 0:
        print(f"step {step} loss {loss.item():.6f}")
