"""Liger's kernels on a small Llama, forward and backward. Needs a GPU, `transformers` and `liger-kernel`.

kbisect run examples/liger.py
"""

import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama
from transformers import LlamaConfig, LlamaForCausalLM

import kbisect

CONFIG = {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4}


def inputs():
    tokens = torch.randint(CONFIG["vocab_size"], (2, 64))
    return {"input_ids": tokens, "labels": tokens, "use_cache": False}


hunt = kbisect.Hunt(
    model=lambda: LlamaForCausalLM(LlamaConfig(num_hidden_layers=3, **CONFIG)),
    inputs=inputs,
    changes=[kbisect.Patcher(apply_liger_kernel_to_llama, name="liger")],
    outputs=lambda output: output.loss,  # the fused loss rightly returns no logits
    backward=True,
    train=True,
    device="cuda",
)
