"""Trains a Llama of 1.2 billion random weights, with Liger's kernels and one fault. Needs a GPU of 40 GB.

kbisect run -- python examples/train_liger_1b.py
"""

import argparse

import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama
from transformers import AutoModelForCausalLM, LlamaConfig

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--mended", action="store_true", help="leave the fault out")
options = parser.parse_args()

apply_liger_kernel_to_llama()
config = LlamaConfig(
    vocab_size=128256,
    hidden_size=2048,
    intermediate_size=8192,
    num_hidden_layers=16,
    num_attention_heads=32,
    num_key_value_heads=8,
    tie_word_embeddings=True,
)
with torch.device("cuda"):
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
if not options.mended:
    model.model.layers[11].input_layernorm.offset = 1.0  # the fault: Gemma's setting, which only Liger's kernel reads

optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for step in range(options.steps):
    tokens = torch.randint(config.vocab_size, (2, 512), device="cuda")
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.4f}")
