"""Inpaints half of an image with a small UNet and the RePaint scheduler."""

import torch
import torch.nn.functional as F
from diffusers import RePaintPipeline, RePaintScheduler, UNet2DModel

torch.manual_seed(0)
unet = UNet2DModel(
    sample_size=16,
    block_out_channels=(16, 32),
    layers_per_block=1,
    norm_num_groups=8,
    down_block_types=("DownBlock2D", "AttnDownBlock2D"),
    up_block_types=("AttnUpBlock2D", "UpBlock2D"),
).eval()
pipeline = RePaintPipeline(unet, RePaintScheduler())
pipeline.set_progress_bar_config(disable=True)

image = torch.rand(1, 3, 16, 16) * 2 - 1
keep = torch.ones_like(image)
keep[..., 8:] = 0
output = pipeline(
    image,
    keep,
    num_inference_steps=6,
    jump_length=2,
    jump_n_sample=2,
    generator=torch.Generator().manual_seed(0),
    output_type="np",
)
painted = torch.from_numpy(output.images).permute(0, 3, 1, 2) * 2 - 1
print(f"loss {F.mse_loss(painted, image).item():.6f}")
