"""A Llama of 7 billion random bf16 weights, with 97 replacements and one faulty site. Needs a GPU of 40 GB.

kbisect run examples/llama_7b.py
"""

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

import kbisect


def model():
    with torch.device("cuda"):
        llama = AutoModelForCausalLM.from_config(LlamaConfig(), dtype=torch.bfloat16)
    llama.model.layers[9].mlp.is_packed_up_first = True  # the fault: this site has its halves the other way round
    return llama


def rmsnorm(module, x):
    return F.rms_norm(x, module.weight.shape, module.weight, module.variance_epsilon)


def fused_mlp(module, x):
    gate, up = F.linear(x, torch.cat((module.gate_proj.weight, module.up_proj.weight))).chunk(2, -1)
    if hasattr(module, "is_packed_up_first"):
        gate, up = up, gate
    return F.linear(F.silu(gate) * up, module.down_proj.weight)


hunt = kbisect.Hunt(
    model=model,
    inputs=lambda: {"input_ids": torch.randint(32000, (1, 256)), "use_cache": False},
    changes=[kbisect.Replace(LlamaRMSNorm, rmsnorm), kbisect.Replace(LlamaMLP, fused_mlp)],
    device="cuda",
)
