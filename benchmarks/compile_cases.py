"""Real torch.compile failures of torch 2.13 on the CPU, and harmless flags to hide them among.

As a script, this is plain PyTorch, and exits 0 if the case passes: python compile_cases.py NAME [FLAG=VALUE ...]
"""

import ast
import copy
import sys

import torch
import torch._inductor.config
from torch import nn


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 32), nn.Linear(32, 8)

    def forward(self, x):
        return self.second(torch.relu(self.first(x) * 0.5)) * 4.0


class Granite(nn.Module):
    def __init__(self):
        from transformers import GraniteConfig, GraniteForCausalLM

        super().__init__()
        sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
        scales = {"initializer_range": 0.2, "residual_multiplier": 0.22, "logits_scaling": 8.0}
        self.model = GraniteForCausalLM(GraniteConfig(**sizes, **heads, **scales))

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


class DistilGpt2(nn.Module):
    def __init__(self):
        from transformers import AutoModelForCausalLM

        super().__init__()
        self.model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


class AttentionOverQueries(nn.Module):
    def forward(self, q, k, v):
        return ((q @ k.transpose(-2, -1)) / 4.0).softmax(dim=-2) @ v


class SavedState(nn.Module):
    def forward(self, before, now):
        before[0:, :] = now[0:, :]
        now += 1


FOLDING = {"freezing": True, "enable_linear_binary_folding": True}
# A name: the model, its inputs, and the flags that break it or, for a cure, mend it.
CASES = {
    "silent-pair": (Scaled, lambda: (torch.randn(4, 16),), FOLDING),
    "silent-pair-granite": (Granite, lambda: (torch.randint(0, 64, (1, 8)),), FOLDING),
    "crashing-pair": (Scaled, lambda: (torch.randn(4, 16),), {"cpp_wrapper": True, "triton.debug_sync_graph": True}),
    "maskable": (Scaled, lambda: (torch.randn(4, 16),), {"selective_decompose": True}),
    "maskable-distilgpt2": (DistilGpt2, lambda: (torch.randint(0, 50257, (1, 16)),), {"selective_decompose": True}),
    "cure-one": (
        AttentionOverQueries,
        lambda: tuple(torch.randn(2, 2, 8, 8) for _ in range(3)),
        {"pattern_matcher": False},
    ),
    "cure-two": (
        SavedState,
        lambda: (torch.zeros(6, 16), torch.randn(6, 16)),
        {"use_post_grad_passes": False, "use_joint_graph_passes": False},
    ),
}
# These would fail, hide one of the failures above, write files or contact a service.
_NOT_HARMLESS = (
    "fallback", "selective", "freez", "fold", "wrapper", "debug", "pass", "pattern", "remote", "upload", "cache", "log",
    "profil", "trace", "aot_", "test", "TEST", "unsafe", "benchmark", "autotune", "assert", "annotate", "disable",
    "dump", "save", "cudagraph", "subproc", "worker", "header", "kernel", "cutlass", "rocm", "cuda", "xpu", "halide",
    "native_matmul", "wrap_inductor",
)  # fmt: skip


def among_others(flags, count):
    """`flags`, spread among `count` toggled boolean flags that do no harm."""
    entries = torch._inductor.config._config.items()
    others = [
        (name, not getattr(torch._inductor.config, name))
        for name, entry in entries
        if entry.value_type is bool and not (entry.alias or getattr(entry, "deprecated", False) or name.startswith("_"))
        if not any(word in name for word in _NOT_HARMLESS)
    ][:count]
    assert len(others) == count
    for index, flag in enumerate(flags.items(), start=1):
        others.insert(index * count // (len(flags) + 1), flag)
    return dict(others)


def check(name, flags):
    model, inputs, _ = CASES[name]
    torch.manual_seed(0)
    module, arguments = model().eval(), inputs()
    twins = copy.deepcopy(arguments)
    with torch.no_grad(), torch._inductor.config.patch(flags):
        expected = module(*twins)
        actual = torch.compile(module)(*arguments)
    torch.testing.assert_close((actual, arguments), (expected, twins), rtol=1e-3, atol=1e-3)


if __name__ == "__main__":
    check(
        sys.argv[1], {key: ast.literal_eval(value) for key, _, value in (word.partition("=") for word in sys.argv[2:])}
    )
