"""Fine-tunes a small Llama with Trainer, sharing each batch of eight uneven answers among the processes."""

import os
import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
world_size = int(os.environ.get("WORLD_SIZE", 1))

torch.manual_seed(0)
samples = []
for length in torch.randint(6, 49, (32,)).tolist():
    mask = torch.arange(48) < length
    tokens = torch.randint(3, 128, (48,)) * mask
    labels = tokens.masked_fill(~mask, -100)
    labels[:4] = -100  # the prompt
    samples.append({"input_ids": tokens, "attention_mask": mask.long(), "labels": labels})

config = LlamaConfig(
    vocab_size=128,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
)
model = LlamaForCausalLM(config)

with tempfile.TemporaryDirectory() as folder:
    settings = TrainingArguments(
        folder,
        per_device_train_batch_size=8 // world_size,
        learning_rate=1e-3,
        max_steps=4,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
        ddp_find_unused_parameters=False,
    )
    print("loss", Trainer(model, settings, train_dataset=samples).train().training_loss)
