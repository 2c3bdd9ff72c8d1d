"""The half of the cases that the oracle's rules were worked out on."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.verdicts.hunting import Architecture, Kernel, pretrained, text, untrained

ALL = ("call", "training", "generation")
SDPA = "torch.nn.functional.scaled_dot_product_attention"
GPT2, SMOL, MINI = (
    "distilbert/distilgpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "sentence-transformers/all-MiniLM-L6-v2",
)


def language(tokens):
    return {"input_ids": tokens, "labels": tokens}


def prompt(batch):
    return {"input_ids": batch["input_ids"][:, :8], "attention_mask": torch.ones(2, 8, dtype=torch.long)}


def picture(size):
    coarse = F.interpolate(torch.randn(2, 3, 8, 8), size=size, mode="bicubic")
    return {"pixel_values": coarse + 0.2 * torch.randn_like(coarse), "labels": torch.randint(2, (2,))}


def whisper():
    model = pretrained("WhisperForConditionalGeneration", "openai/whisper-tiny")
    encoder = model.model.encoder  # two seconds of sound, and not thirty
    encoder.embed_positions = nn.Embedding.from_pretrained(encoder.embed_positions.weight[:100].clone())
    model.config.max_source_positions = 100
    return model


ARCHITECTURES = {
    "gpt2": Architecture(
        lambda: pretrained("GPT2LMHeadModel", GPT2, n_layer=2), lambda step: language(text(GPT2, step)), ALL, prompt
    ),
    "llama": Architecture(
        lambda: pretrained("LlamaForCausalLM", SMOL, num_hidden_layers=3),
        lambda step: language(text(SMOL, step)),
        ALL,
        prompt,
        {"do_sample": True, "top_p": 0.9},
    ),
    "bert": Architecture(
        lambda: pretrained("BertForSequenceClassification", MINI, num_labels=4),
        lambda step: {"input_ids": text(MINI, step), "labels": torch.randint(4, (2,))},
    ),
    "mixtral": Architecture(
        lambda: untrained(
            "MixtralForCausalLM",
            vocab_size=1024,
            hidden_size=64,
            intermediate_size=96,
            num_hidden_layers=2,
            num_attention_heads=4,
            num_key_value_heads=2,
            num_local_experts=8,
            experts_implementation="eager",
        ),
        lambda _: language(torch.randint(3, 1024, (2, 48))),
        ALL,
        prompt,
    ),
    "resnet": Architecture(
        lambda: pretrained("ResNetForImageClassification", "microsoft/resnet-50", depths=[1, 1, 1, 1]),
        lambda _: picture(64),
    ),
    "whisper": Architecture(
        whisper,
        lambda step: {"input_features": torch.randn(2, 80, 200).cumsum(-1) / 20, "labels": text(GPT2, step, 8)},
        ALL,
        lambda batch: {"input_features": batch["input_features"]},
        {"language": "en"},
    ),
}


def is_norm(module):
    return isinstance(module, nn.LayerNorm) or type(module).__name__.endswith("RMSNorm")


def is_linear(module):
    return isinstance(module, nn.Linear)


def is_batch_norm(module):
    return isinstance(module, nn.BatchNorm2d)


def is_conv(module):
    return isinstance(module, nn.Conv2d)


def norm(module, x, settle=lambda scale: scale):
    """In float32 throughout, with one rounding at the end."""
    wide, is_layer = x.float(), isinstance(module, nn.LayerNorm)
    wide = wide - wide.mean(-1, keepdim=True) if is_layer else wide
    scale = settle(
        1 / (wide.square().mean(-1, keepdim=True) + (module.eps if is_layer else module.variance_epsilon)).sqrt()
    )
    return (wide * (scale * module.weight.float()) + (module.bias.float() if is_layer else 0)).to(x.dtype)


def linear(module, x, end=None):
    """Split along K."""
    parts = zip(x[..., :end].float().chunk(4, -1), module.weight[:, :end].float().chunk(4, -1), strict=True)
    return (sum(a @ b.T for a, b in parts) + (0 if module.bias is None else module.bias.float())).to(x.dtype)


def scores_of(query, key, attn_mask, is_causal, scale):
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = query.float() @ key.float().mT * (scale or query.shape[-1] ** -0.5)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=query.device).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        return scores.masked_fill(~attn_mask, -math.inf)
    return scores if attn_mask is None else scores + attn_mask


def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """As flash attention rounds: the weights go into the second product in the inputs' type. Its dropout is its own."""
    scores = scores_of(query, key, attn_mask, is_causal, scale)
    weights = (scores - scores.amax(-1, keepdim=True)).exp()
    kept = weights * (torch.rand_like(weights) >= dropout_p) / (1 - dropout_p) if dropout_p else weights
    value = value.repeat_interleave(query.shape[1] // value.shape[1], 1)
    rounded = kept + (kept.to(value.dtype).float() - kept).detach()
    return (rounded @ value.float() / weights.sum(-1, keepdim=True)).to(query.dtype)


def convolution(module, x, rows=slice(None)):
    """As a matrix product."""
    columns = F.unfold(x.float(), module.kernel_size, module.dilation, module.padding, module.stride)
    y = module.weight.float().flatten(1)[:, rows] @ columns[:, rows]
    y = y if module.bias is None else y + module.bias.float()[:, None]
    return y.unflatten(-1, (math.isqrt(y.shape[-1]), -1)).to(x.dtype)


def batch_norm(module, x, settle=lambda mean: mean):
    wide, mean, variance = x.float(), module.running_mean.float(), module.running_var.float()
    if module.training:
        variance, mean = torch.var_mean(wide, (0, 2, 3), correction=0)
        count = x.numel() // x.shape[1]
        with torch.no_grad():
            module.running_mean.copy_(module.running_mean.float().lerp(mean, module.momentum))
            module.running_var.copy_(module.running_var.float().lerp(variance * count / (count - 1), module.momentum))
            module.num_batches_tracked += 1
    scale = module.weight.float() * (variance + module.eps).rsqrt()
    return ((wide - settle(mean)[:, None, None]) * scale[:, None, None] + module.bias.float()[:, None, None]).to(
        x.dtype
    )


def dropout(module, x, scales=True):
    if not (module.training and module.p):
        return x
    return x * (torch.rand(x.shape, device=x.device) >= module.p) / (1 - module.p * scales)


def has_dropout(module):
    return isinstance(module, nn.Dropout)


def from_the_sixth_call(module, x):
    module.calls = getattr(module, "calls", 0) + 1
    return norm(module, x) * (1.1 if module.calls > 6 else 1)


def loses_the_last_column(module, x):
    return F.pad(norm(module, x)[..., :-1], (0, 1))


def forgets_the_newest_key(query, key, value, attn_mask=None, **keywords):
    end = -1 if query.shape[2] == 1 < key.shape[2] else None
    mask = None if attn_mask is None else attn_mask[..., :end]
    return attention(query, key[:, :, :end], value[:, :, :end], mask, **keywords)


RIGHT = {
    "norm": Kernel(is_norm, norm),
    "split-k linear": Kernel(is_linear, linear),
    "flash attention": Kernel(SDPA, attention),
    "unfolded convolution": Kernel(is_conv, convolution),
    "batch norm": Kernel(is_batch_norm, batch_norm),
    "gelu by erf": Kernel(
        "torch.nn.functional.gelu", lambda x: (x.float() * 0.5 * (1 + (x.float() * math.sqrt(0.5)).erf())).to(x.dtype)
    ),
    "silu by exp": Kernel("torch.nn.functional.silu", lambda x: (x.float() / (1 + (-x.float()).exp())).to(x.dtype)),
    "own dropout": Kernel(has_dropout, dropout, ("training",)),
}
WRONG = {
    "norm without its tail": Kernel(is_norm, loses_the_last_column),
    "norm with a detached scale": Kernel(is_norm, lambda m, x: norm(m, x, torch.detach), ("training",)),
    "norm that goes wrong late": Kernel(is_norm, from_the_sixth_call, ("training", "generation")),
    "linear without its last 8 of K": Kernel(is_linear, lambda m, x: linear(m, x, -8)),
    "attention scaled by 1.25": Kernel(SDPA, lambda q, *rest, **keywords: attention(q * 1.25, *rest, **keywords)),
    "attention without the newest key": Kernel(SDPA, forgets_the_newest_key, ("generation",)),
    "convolution without its last tap": Kernel(is_conv, lambda m, x: convolution(m, x, slice(-1))),
    "batch norm with a detached mean": Kernel(
        is_batch_norm, lambda m, x: batch_norm(m, x, torch.detach), ("training",)
    ),
    "dropout that does not scale": Kernel(
        lambda m: has_dropout(m) and m.p, lambda m, x: dropout(m, x, False), ("training",)
    ),
}
