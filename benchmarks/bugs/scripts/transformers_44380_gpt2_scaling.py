"""Trains a small GPT-2 whose attention scores are scaled down by the depth of the layer."""

import argparse

import torch
from transformers import AutoModelForCausalLM, GPT2Config

parser = argparse.ArgumentParser()
parser.add_argument("--attn", default="eager")
parser.add_argument("--foreach", action="store_true")
parser.add_argument("--log-every", type=int, default=1)
args = parser.parse_args()

torch.manual_seed(0)
config = GPT2Config(
    vocab_size=128,
    n_positions=32,
    n_embd=64,
    n_layer=3,
    n_head=4,
    resid_pdrop=0.0,
    embd_pdrop=0.0,
    attn_pdrop=0.0,
    scale_attn_by_inverse_layer_idx=True,
    bos_token_id=1,
    eos_token_id=2,
)
model = AutoModelForCausalLM.from_config(config, attn_implementation=args.attn).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=args.foreach)

for step, tokens in enumerate(torch.randint(3, 128, (4, 4, 32))):
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % args.log_every == 0:
        print(f"step {step} loss {loss.item():.6f}")
