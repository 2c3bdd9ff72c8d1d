"""Runs DPO on LoRA adapters of a small Qwen2, accumulating gradients over four batches."""

import os
import random
import tempfile

os.environ.setdefault("HF_HUB_OFFLINE", "1")

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Qwen2Config, Qwen2ForCausalLM
from trl import DPOConfig, DPOTrainer

random.seed(0)
torch.manual_seed(0)
words = ["<pad>", "<end>", *(f"w{number}" for number in range(126))]
backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="<end>")


def sentence():
    return " ".join(random.choices(words[2:], k=random.randint(4, 10)))


pairs = Dataset.from_list([{"prompt": sentence(), "chosen": sentence(), "rejected": sentence()} for _ in range(32)])
config = Qwen2Config(
    vocab_size=128,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
)
model = Qwen2ForCausalLM(config)
lora = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=["q_proj", "v_proj"])

with tempfile.TemporaryDirectory() as folder:
    settings = DPOConfig(
        folder,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=4,
        learning_rate=1e-3,
        max_steps=3,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    trainer = DPOTrainer(model, args=settings, train_dataset=pairs, processing_class=tokenizer, peft_config=lora)
    print("loss", trainer.train().training_loss)
