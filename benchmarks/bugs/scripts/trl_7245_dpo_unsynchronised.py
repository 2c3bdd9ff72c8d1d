"""Runs DPO on a small Qwen3 with the chunked loss, sharing each batch of eight pairs among the processes."""

import copy
import os
import random
import tempfile

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")

import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen3Config, Qwen3ForCausalLM
from trl import DPOConfig, DPOTrainer

world_size = int(os.environ.get("WORLD_SIZE", 1))
random.seed(0)
torch.manual_seed(0)
words = ["<pad>", "<end>", *(f"w{number}" for number in range(126))]
backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<end>")


def sentence():
    return " ".join(random.choices(words[2:], k=random.randint(4, 10))) + " "


pairs = Dataset.from_list([{"prompt": sentence(), "chosen": sentence(), "rejected": sentence()} for _ in range(32)])
config = Qwen3Config(
    vocab_size=128,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=8,
)
model = Qwen3ForCausalLM(config)

with tempfile.TemporaryDirectory() as folder:
    settings = DPOConfig(
        folder,
        per_device_train_batch_size=8 // world_size,
        use_liger_kernel=True,
        liger_kernel_config={"rope": False, "rms_norm": False, "swiglu": False, "fused_linear_cross_entropy": False},
        bf16=False,
        gradient_checkpointing=False,
        learning_rate=1e-3,
        max_steps=4,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = DPOTrainer(model, copy.deepcopy(model), args=settings, train_dataset=pairs, processing_class=tokenizer)
    print("loss", trainer.train().training_loss)
