"""Fine-tunes a small Mixtral checkpoint with its load-balancing loss."""

import tempfile

import torch
from safetensors.torch import save_file
from transformers import MixtralConfig, MixtralForCausalLM


def write_checkpoint(folder):
    """Saves random weights under the names that published Mixtral checkpoints use."""
    shapes = {"model.embed_tokens": (128, 32), "model.norm": (32,), "lm_head": (128, 32)}
    for index in range(2):
        layer = f"model.layers.{index}"
        shapes |= {f"{layer}.{name}_layernorm": (32,) for name in ("input", "post_attention")}
        shapes |= {f"{layer}.self_attn.{name}_proj": (32, 32) for name in "qkvo"}
        shapes[f"{layer}.block_sparse_moe.gate"] = (4, 32)
        for number in range(4):
            expert = f"{layer}.block_sparse_moe.experts.{number}"
            shapes |= {f"{expert}.w1": (48, 32), f"{expert}.w2": (32, 48), f"{expert}.w3": (48, 32)}
    weights = {
        f"{name}.weight": 0.1 * torch.randn(shape) if len(shape) == 2 else torch.ones(shape)
        for name, shape in shapes.items()
    }
    save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
    config = MixtralConfig(
        vocab_size=128,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=4,
        num_local_experts=4,
        output_router_logits=True,
        router_aux_loss_coef=0.02,
    )
    config.save_pretrained(folder)


torch.manual_seed(0)
batches = torch.randint(3, 128, (4, 4, 24))
with tempfile.TemporaryDirectory() as folder:
    write_checkpoint(folder)
    model = MixtralForCausalLM.from_pretrained(folder).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

for step, tokens in enumerate(batches):
    loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.6f}")
