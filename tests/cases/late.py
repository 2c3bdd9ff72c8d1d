"""A small training run with a monkeypatched attention, whose fault shows only on one late batch."""

import argparse
import ctypes
import random

import torch
from torch import nn
from torch.nn import functional

parser = argparse.ArgumentParser()
parser.add_argument("--fault", default="")
parser.add_argument("--at", type=int, default=25)
parser.add_argument("--steps", type=int, default=30)
options = parser.parse_args()
fault = options.fault


def tiled_attention(q, k, v, attn_mask):
    if q.shape[-2] > 32 and fault == "crash":
        ctypes.string_at(0)
    assert q.shape[-2] <= 32 or fault != "raise", "too long for a tile"
    if fault == "long":
        k, v, attn_mask = k[..., :32, :], v[..., :32, :], attn_mask[..., :32]
    scores = (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~attn_mask, -torch.inf)
    return scores.softmax(-1) @ v


functional.scaled_dot_product_attention = tiled_attention


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(50, 32), nn.Linear(32, 96), nn.Linear(32, 50)
        self.drop = nn.Dropout(0.1)

    def forward(self, ids):
        x = self.drop(self.embed(ids))
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, 8)).permute(2, 0, 3, 1, 4)
        y = functional.scaled_dot_product_attention(q, k, v, attn_mask=(ids != 0)[:, None, None, :])
        return self.head(x + y.transpose(1, 2).flatten(2))


def train_on(batch):
    loss = functional.cross_entropy(model(batch["ids"]).flatten(0, 1), batch["labels"].flatten(), ignore_index=0)
    (loss * batch["weight"]).backward()
    optimizer.step()
    optimizer.zero_grad()


torch.manual_seed(0)
random.seed(0)
model = Net()
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for step in range(options.steps):
    is_odd = step == options.at
    ids = torch.randint(1, 50, (4, 48 if is_odd and fault in ("long", "raise", "crash") else random.choice([12, 16])))
    if is_odd and fault == "padding":
        ids[2] = 0
    train_on({"ids": ids, "labels": ids.flip(1), "weight": torch.tensor(50.0 if is_odd and fault == "spike" else 1.0)})
torch.save(model.state_dict(), "weights.pt")
