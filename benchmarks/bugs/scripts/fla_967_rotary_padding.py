"""Generates from left-padded prompts with flash-linear-attention's rotary embedding."""

import os

os.environ.setdefault("TRITON_INTERPRET", "1")

import on_cpu  # noqa: F401
import torch
from fla.modules import RotaryEmbedding
from torch import nn

torch.manual_seed(0)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.qkv, self.head = nn.Embedding(64, 32), nn.Linear(32, 96), nn.Linear(32, 64)
        self.rotary = RotaryEmbedding(16)

    def forward(self, tokens, mask):
        x, length = self.embedding(tokens), tokens.shape[1]
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, 16)).unbind(2)
        q, k = self.rotary(q, k, seqlen_offset=mask.sum(-1) - length, max_seqlen=64)
        allowed = torch.ones(length, length, dtype=torch.bool).tril() & mask[:, None, None, :]
        o = nn.functional.scaled_dot_product_attention(*(each.transpose(1, 2) for each in (q, k, v)), attn_mask=allowed)
        return self.head(x + o.transpose(1, 2).flatten(2))


model = Model().eval()
tokens = torch.randint(1, 64, (2, 12))
tokens[1, :5] = 0
mask = tokens != 0
with torch.no_grad():
    for _ in range(4):
        tokens = torch.cat([tokens, model(tokens, mask)[:, -1:].argmax(-1)], dim=1)
        mask = nn.functional.pad(mask, (0, 1), value=True)
print(tokens[:, 12:].tolist())
