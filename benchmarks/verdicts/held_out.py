"""The half of the cases that was written after the oracle's rules were fixed: other models, kernels and faults."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.verdicts.first import ALL, SDPA, is_linear, is_norm, language, picture, prompt, scores_of
from benchmarks.verdicts.hunting import Architecture, Kernel, pretrained, text, untrained

T5, DISTILBERT = "google-t5/t5-small", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SMALL = {"vocab_size": 1024, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}

ARCHITECTURES = {
    "t5": Architecture(
        lambda: pretrained("T5ForConditionalGeneration", T5, num_layers=1, num_decoder_layers=1),
        lambda step: {"input_ids": text(T5, step), "labels": text(T5, step + 3, 8)},
        ALL,
        prompt,
        {"num_beams": 2},
    ),
    "qwen3-moe": Architecture(
        lambda: untrained(
            "Qwen3MoeForCausalLM",
            **SMALL,
            num_hidden_layers=2,
            num_key_value_heads=2,
            head_dim=16,
            num_experts=8,
            num_experts_per_tok=3,
            moe_intermediate_size=32,
            experts_implementation="eager",
        ),
        lambda _: language(torch.randint(3, 1024, (2, 40))),
        ALL,
        prompt,
        {"do_sample": True, "top_k": 20},
    ),
    "gpt-neox": Architecture(
        lambda: untrained("GPTNeoXForCausalLM", **SMALL, num_hidden_layers=4),
        lambda _: language(torch.randint(3, 1024, (2, 40))),
        ALL,
        prompt,
    ),
    "distilbert": Architecture(
        lambda: pretrained("DistilBertForSequenceClassification", DISTILBERT, n_layers=2),
        lambda step: {"input_ids": text(DISTILBERT, step), "labels": torch.randint(2, (2,))},
    ),
    "dinov2": Architecture(
        lambda: pretrained(
            "Dinov2ForImageClassification",
            "facebook/dinov2-small",
            num_hidden_layers=4,
            out_indices=[4],
            out_features=["stage4"],
        ),
        lambda _: picture(56),
    ),
    "convnext": Architecture(
        lambda: untrained(
            "ConvNextForImageClassification",
            hidden_sizes=[16, 32, 48, 64],
            depths=[1, 1, 2, 1],
            layer_scale_init_value=0.5,
        ),
        lambda _: picture(64),
    ),
    "wav2vec2": Architecture(
        lambda: pretrained(
            "Wav2Vec2ForSequenceClassification",
            "facebook/wav2vec2-base-960h",
            num_hidden_layers=1,
            layerdrop=0.0,
            mask_time_prob=0.0,
        ),
        lambda _: {"input_values": torch.randn(2, 4000).cumsum(-1).sin(), "labels": torch.randint(2, (2,))},
    ),
}


def is_any_norm(module):
    return (is_norm(module) or type(module).__name__ == "T5LayerNorm") and not hasattr(module, "data_format")


def norm(module, x, block=0, uses_weight=True):
    """By the mean of squares, summed in blocks, and rounded before the weight as Llama's is."""
    wide, is_layer, width = x.float(), isinstance(module, nn.LayerNorm), x.shape[-1]
    wide = wide - sum(part.sum(-1, keepdim=True) for part in wide.split(16, -1)) / width if is_layer else wide
    squares = sum(part.square().sum(-1, keepdim=True) for part in wide[..., block:].split(16, -1))
    normal = (wide * (squares / width + (module.eps if is_layer else module.variance_epsilon)).rsqrt()).to(x.dtype)
    weight = module.weight if uses_weight else module.weight.roll(1)
    return torch.addcmul(module.bias, normal, weight) if is_layer else normal * weight


class Linear(torch.autograd.Function):
    """With a backward pass of its own, and K in reverse."""

    @staticmethod
    def forward(context, x, weight, rows):
        context.save_for_backward(x, weight)
        context.rows = rows
        return (x.float().flip(-1) @ weight.float().flip(-1).T).to(x.dtype)

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        wide = gradient.float()
        of_weight = wide.flatten(0, -2)[context.rows].T @ x.float().flatten(0, -2)[context.rows]
        return (wide @ weight.float()).to(x.dtype), of_weight.to(x.dtype), None


def linear(module, x, rows=slice(None)):
    y = Linear.apply(x, module.weight, rows)
    return y if module.bias is None else y + module.bias


def attention(
    query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False, rescales=True
):
    """An online softmax over blocks of keys."""
    scores = scores_of(query, key, attn_mask, is_causal, scale).clamp(min=-1e30)
    value = value.repeat_interleave(query.shape[1] // value.shape[1], 1).float()
    top, total, out = scores[..., :1].detach(), 0, 0
    for block, values in zip(scores.split(4, -1), value.split(4, -2), strict=True):
        new_top = torch.maximum(top, block.detach().amax(-1, keepdim=True))
        weights, shrink, top = (block - new_top).exp(), (top - new_top).exp(), new_top
        total = total * shrink + weights.sum(-1, keepdim=True)
        out = out * (shrink if rescales else 1) + F.dropout(weights, dropout_p) @ values
    return (out / total).to(query.dtype)


def is_convolution(module):
    return isinstance(module, nn.Conv1d | nn.Conv2d) and module.groups == 1 and module.in_channels > 1


def convolution(module, x, flips=False):
    """Summed over two halves of the channels."""
    convolve, weight = F.conv1d if x.dim() == 3 else F.conv2d, module.weight.flip(-1) if flips else module.weight
    halves = zip(x.float().chunk(2, 1), weight.float().chunk(2, 1), (module.bias, None), strict=True)
    return sum(convolve(a, w, b if b is None else b.float(), module.stride, module.padding) for a, w, b in halves).to(
        x.dtype
    )


def loses_the_last_token(module, x):
    y = norm(module, x)
    return torch.cat((y[..., :-1, :], y[..., -2:-1, :]), -2) if y.dim() > 2 and y.shape[-2] > 1 else y


def keeps_its_first_weight(module, x):
    """As a kernel that lays its weight out once, and so neither sees an update nor sends a gradient back after it."""
    weight = module.weight if not hasattr(module, "laid_out") else module.laid_out
    module.laid_out = weight.detach().clone()
    return F.linear(x, weight, module.bias)


def misplaces_the_query(query, key, value, attn_mask=None, **keywords):
    """With a cache, it takes the new token for the first, as a causal mask from the top left does."""
    if query.shape[2] < key.shape[2] and attn_mask is None:
        keywords["is_causal"] = True
    elif query.shape[2] == 1 and attn_mask is not None:
        attn_mask = attn_mask[..., :1]
        key, value = key[:, :, :1], value[:, :, :1]
    return attention(query, key, value, attn_mask, **keywords)


def dropout(module, x, rate=1.0):
    if not (module.training and module.p):
        return x
    kept = torch.randint(1 << 16, x.shape) >= round(module.p * rate * (1 << 16))
    return torch.where(kept, x.float() / (1 - module.p), 0).to(x.dtype)


def drops(module):
    return isinstance(module, nn.Dropout) and module.p


GELU = "torch.nn.functional.gelu"
RIGHT = {
    "blockwise norm": Kernel(is_any_norm, norm),
    "linear with its own backward": Kernel(is_linear, linear),
    "online attention": Kernel(SDPA, attention),
    "convolution in halves": Kernel(is_convolution, convolution),
    "gelu by erfc": Kernel(GELU, lambda x: (x.float() * (-x.float() / math.sqrt(2)).erfc() / 2).to(x.dtype)),
    "silu by tanh": Kernel(
        "torch.nn.functional.silu", lambda x: (x.float() * (1 + (x.float() / 2).tanh()) / 2).to(x.dtype)
    ),
    "relu by where": Kernel("torch.nn.functional.relu", lambda x, inplace=False: torch.where(x > 0, x, 0)),
    "dropout from integers": Kernel(drops, dropout, ("training",)),
}
WRONG = {
    "norm that skips a block": Kernel(is_any_norm, lambda m, x: norm(m, x, block=8)),
    "norm with its weight off by one": Kernel(is_any_norm, lambda m, x: norm(m, x, uses_weight=False)),
    "norm that loses the last token": Kernel(is_any_norm, loses_the_last_token),
    "linear whose gradient lacks a row": Kernel(is_linear, lambda m, x: linear(m, x, slice(1, None)), ("training",)),
    "linear that keeps its first weight": Kernel(is_linear, keeps_its_first_weight, ("training",)),
    "attention that does not rescale": Kernel(SDPA, lambda *given, **named: attention(*given, **named, rescales=False)),
    "attention that misplaces the query": Kernel(SDPA, misplaces_the_query, ("generation",)),
    "convolution with a flipped filter": Kernel(is_convolution, lambda m, x: convolution(m, x, flips=True)),
    "gelu by a sigmoid of 1.5 x": Kernel(GELU, lambda x: x * (1.5 * x).sigmoid()),
    "dropout at half its rate": Kernel(drops, lambda m, x: dropout(m, x, 0.5), ("training",)),
}
