"""Fine-tunes a small Qwen3, with tensor parallelism if there are several processes."""

import os
import tempfile

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, Qwen3Config

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
is_parallel = int(os.environ.get("WORLD_SIZE", 1)) > 1

torch.manual_seed(0)
batches = torch.randint(3, 128, (4, 4, 24))
config = Qwen3Config(
    vocab_size=128,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
)
with tempfile.TemporaryDirectory() as folder:
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    if is_parallel:
        dist.init_process_group("gloo")
    model = AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto" if is_parallel else None).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for step, tokens in enumerate(batches):
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.6f}")

if is_parallel:
    dist.destroy_process_group()
