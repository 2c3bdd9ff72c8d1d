"""Trains a tiny Gemma 2 with Liger's kernels."""

import os

os.environ.setdefault("TRITON_INTERPRET", "1")

import on_cpu  # noqa: F401
import torch
from liger_kernel.transformers import apply_liger_kernel_to_gemma2
from transformers import Gemma2Config, Gemma2ForCausalLM

torch.manual_seed(0)
apply_liger_kernel_to_gemma2()
config = Gemma2Config(
    vocab_size=128,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    head_dim=16,
    attn_implementation="eager",
)
model = Gemma2ForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(3):
    tokens = torch.randint(1, 128, (2, 8))
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item())
