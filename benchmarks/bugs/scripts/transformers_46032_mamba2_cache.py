"""Scores sequences with a small Mamba-2, whole or in pieces that carry the cache over."""

import argparse
import sys

import torch
import torch.nn.functional as F

sys.modules["kernels"] = None  # or the model would download GPU kernels

from transformers import Mamba2Config, Mamba2ForCausalLM  # noqa: E402

parser = argparse.ArgumentParser()
parser.add_argument("--use-cache", action="store_true")
parser.add_argument("--scan-chunk", type=int, default=8)
parser.add_argument("--log-every", type=int, default=1)
args = parser.parse_args()


class Scorer(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        if not args.use_cache:
            return self.model(tokens, use_cache=False).logits
        cache, logits = None, []
        for piece in tokens.split(8, dim=1):
            output = self.model(piece, cache_params=cache, use_cache=True)
            cache = output.cache_params
            logits.append(output.logits)
        return torch.cat(logits, dim=1)


torch.manual_seed(0)
config = Mamba2Config(
    vocab_size=128,
    hidden_size=32,
    num_heads=4,
    head_dim=16,
    state_size=16,
    n_groups=1,
    num_hidden_layers=2,
    chunk_size=args.scan_chunk,
)
scorer = Scorer(Mamba2ForCausalLM(config)).eval()

with torch.no_grad():
    for step, tokens in enumerate(torch.randint(3, 128, (4, 1, 32))):
        loss = F.cross_entropy(scorer(tokens)[0, :-1], tokens[0, 1:])
        if step % args.log_every == 0:
            print(f"sequence {step} loss {loss.item():.6f}")
