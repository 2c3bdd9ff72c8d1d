"""Trains a tiny Qwen2-VL on images and text, with Liger's kernels."""

import os

os.environ.setdefault("TRITON_INTERPRET", "1")

import on_cpu  # noqa: F401
import torch
from liger_kernel.transformers import apply_liger_kernel_to_qwen2_vl
from transformers import Qwen2VLConfig, Qwen2VLForConditionalGeneration

torch.manual_seed(0)
VIDEO, IMAGE, START, END = 124, 125, 126, 127
apply_liger_kernel_to_qwen2_vl()
config = Qwen2VLConfig(
    vocab_size=128,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=1,
    rope_scaling={"type": "mrope", "mrope_section": [2, 3, 3]},
    vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": 2},
    image_token_id=IMAGE,
    video_token_id=VIDEO,
    vision_start_token_id=START,
    vision_end_token_id=END,
    use_cache=False,
)
model = Qwen2VLForConditionalGeneration(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
for step in range(3):
    tokens = torch.randint(120, (2, 12))
    tokens[0, 1:7] = tokens[1, 3:9] = torch.tensor([START, IMAGE, IMAGE, IMAGE, IMAGE, END])
    batch = {
        "input_ids": tokens,
        "attention_mask": torch.ones_like(tokens),
        "pixel_values": torch.randn(32, 24),
        "image_grid_thw": torch.tensor([[1, 4, 4], [1, 4, 4]]),
        "labels": tokens.masked_fill(tokens >= IMAGE, -100),
    }
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(step, loss.item())
