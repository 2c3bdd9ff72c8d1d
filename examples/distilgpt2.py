"""Every LayerNorm and MLP of Hugging Face's distilgpt2 replaced, and one site faulty. Needs `transformers`.

kbisect run examples/distilgpt2.py
"""

import torch
import torch.nn.functional as F
from transformers import AutoModelForCausalLM
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP

import kbisect


def load():
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    model.transformer.h[3].ln_2.variance_correction = 1  # the fault: this site divides by n - 1
    return model


def layernorm(module, x):
    variance, mean = torch.var_mean(x, dim=-1, keepdim=True, correction=getattr(module, "variance_correction", 0))
    return (x - mean) * torch.rsqrt(variance + module.eps) * module.weight + module.bias


def fused_mlp(module, x):
    hidden = F.gelu(x @ module.c_fc.weight + module.c_fc.bias, approximate="tanh")
    return hidden @ module.c_proj.weight + module.c_proj.bias


hunt = kbisect.Hunt(
    setup=load,
    model=lambda model: model,
    inputs=lambda model: {"input_ids": torch.randint(model.config.vocab_size, (2, 32))},
    changes=[kbisect.Replace(torch.nn.LayerNorm, layernorm), kbisect.Replace(GPT2MLP, fused_mlp)],
)
