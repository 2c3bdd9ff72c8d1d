"""Trains a tiny Llama on packed rows, with Liger's kernels."""

import os

os.environ.setdefault("TRITON_INTERPRET", "1")

import on_cpu  # noqa: F401
import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama
from transformers import LlamaConfig, LlamaForCausalLM

torch.manual_seed(0)
apply_liger_kernel_to_llama()
config = LlamaConfig(
    vocab_size=128,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    use_cache=False,
)
model = LlamaForCausalLM(config)
positions = torch.stack([torch.cat([torch.arange(n) for n in lengths]) for lengths in [(3, 7), (6, 4)]])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(3):
    tokens = torch.randint(128, (2, 10))
    loss = model(input_ids=tokens, position_ids=positions, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item())
