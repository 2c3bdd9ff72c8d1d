"""A kbisect hunt. Put in your own model and changes, then run `kbisect tui` or `kbisect run` on this file."""

import torch
from torch import nn

import kbisect


def build_model() -> nn.Module:
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(width, width + 16), nn.LayerNorm(width + 16)) for width in (16, 32, 48))
    )


def fast_layernorm(module: nn.LayerNorm, x: torch.Tensor) -> torch.Tensor:
    """Stands in for LayerNorm.forward. It has a bug for you to find: it sums whole blocks of 32 only."""
    whole_blocks = x[..., : x.shape[-1] // 32 * 32]
    mean, variance = whole_blocks.mean(-1, keepdim=True), whole_blocks.var(-1, keepdim=True, correction=0)
    return (x - mean) * torch.rsqrt(variance + module.eps) * module.weight + module.bias


hunt = kbisect.Hunt(
    model=build_model,
    inputs=lambda: (torch.randn(8, 16),),  # a tuple is positional arguments; a dict is keywords
    changes=[
        kbisect.Replace(nn.LayerNorm, fast_layernorm, name="ln"),  # one change for each LayerNorm in the model
        kbisect.Flag("torch.backends.cudnn.benchmark", True),
        # kbisect.Patch("torch.nn.functional.gelu", fast_gelu),
        # kbisect.Flag("inductor.freezing", True),
        # kbisect.Env("TORCHINDUCTOR_MAX_AUTOTUNE", "1"),
    ],
    # setup=load_weights,  # slow loading, done once; model= and inputs= then take its result
    # compile=True,
    # backward=True,
    # device="cuda",
)
