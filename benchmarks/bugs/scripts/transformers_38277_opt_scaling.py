"""Measures the perplexity of a small OPT."""

import torch
from transformers import OPTConfig, OPTForCausalLM

torch.manual_seed(0)
config = OPTConfig(
    vocab_size=128,
    hidden_size=64,
    ffn_dim=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=32,
    init_std=0.1,
)
model = OPTForCausalLM(config).eval()

with torch.no_grad():
    for step, tokens in enumerate(torch.randint(3, 128, (4, 2, 32))):
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        print(f"batch {step} loss {loss.item():.6f} perplexity {loss.exp().item():.2f}")
