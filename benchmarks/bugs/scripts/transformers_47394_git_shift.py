"""Trains a small GIT model to caption images."""

import torch
from transformers import GitConfig, GitForCausalLM

size = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
config = GitConfig(
    vision_config={"image_size": 16, "patch_size": 8, **size},
    vocab_size=128,
    max_position_embeddings=32,
    hidden_dropout_prob=0.0,
    attention_probs_dropout_prob=0.0,
    **size,
)
model = GitForCausalLM(config).train()

torch.manual_seed(0)
for name, weight in sorted(model.named_parameters()):  # stands in for a checkpoint
    is_gain = weight.ndim == 1 and name.endswith("weight")
    torch.nn.init.normal_(weight, mean=float(is_gain), std=0.05)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for step in range(4):
    images, captions = torch.randn(4, 3, 16, 16), torch.randint(3, 128, (4, 12))
    loss = model(
        input_ids=captions, attention_mask=torch.ones_like(captions), pixel_values=images, labels=captions
    ).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.6f}")
