"""Fine-tunes a small Llama with Trainer on answers of uneven length."""

import argparse
import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--log-every", type=int, default=1)
parser.add_argument("--run-name", default="baseline")
args = parser.parse_args()

torch.manual_seed(0)
samples = []
for length in torch.randint(6, 33, (32,)).tolist():
    mask = torch.arange(32) < length
    tokens = torch.randint(3, 128, (32,)) * mask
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
        run_name=args.run_name,
        per_device_train_batch_size=args.batch_size,
        gradient_accumulation_steps=args.accumulate,
        learning_rate=1e-3,
        max_steps=4,
        logging_steps=args.log_every,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    print("loss", Trainer(model, settings, train_dataset=samples).train().training_loss)
