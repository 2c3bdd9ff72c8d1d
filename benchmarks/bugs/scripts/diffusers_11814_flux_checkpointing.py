"""Trains a small Flux transformer on padded prompts, with a mask that hides the padding."""

import argparse

import torch
import torch.nn.functional as F
from diffusers import FluxTransformer2DModel

parser = argparse.ArgumentParser()
parser.add_argument("--gradient-checkpointing", action="store_true")
parser.add_argument("--foreach", action="store_true")
parser.add_argument("--log-every", type=int, default=1)
args = parser.parse_args()

torch.manual_seed(0)
model = FluxTransformer2DModel(
    in_channels=8,
    num_layers=1,
    num_single_layers=1,
    attention_head_dim=16,
    num_attention_heads=2,
    joint_attention_dim=32,
    pooled_projection_dim=16,
    axes_dims_rope=(4, 6, 6),
).train()
if args.gradient_checkpointing:
    model.enable_gradient_checkpointing()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=args.foreach)
image_ids = F.pad(torch.cartesian_prod(torch.arange(4.0), torch.arange(4.0)), (1, 0))

for step in range(4):
    latents, noise, time = torch.randn(2, 16, 8), torch.randn(2, 16, 8), torch.rand(2)
    prompt_mask = torch.arange(12) < torch.randint(3, 10, (2, 1))
    mask = F.pad(prompt_mask, (0, 16), value=True)[:, None, None]
    velocity = model(
        hidden_states=latents.lerp(noise, time[:, None, None]),
        encoder_hidden_states=torch.randn(2, 12, 32),
        pooled_projections=torch.randn(2, 16),
        timestep=time,
        img_ids=image_ids,
        txt_ids=torch.zeros(12, 3),
        joint_attention_kwargs={"attention_mask": mask},
    ).sample
    loss = F.mse_loss(velocity, noise - latents)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % args.log_every == 0:
        print(f"step {step} loss {loss.item():.6f}")
