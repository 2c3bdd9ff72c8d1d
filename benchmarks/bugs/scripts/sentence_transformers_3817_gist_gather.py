"""Trains a small sentence encoder with the GIST loss, gathering in-batch negatives from all processes."""

import os
import random
import tempfile

os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("HF_HUB_OFFLINE", "1")

import torch
from datasets import Dataset
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer.losses import GISTEmbedLoss
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

world_size = int(os.environ.get("WORLD_SIZE", 1))
words = ["<pad>", *(f"w{number}" for number in range(127))]


def encoder(folder):
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, "<pad>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>").save_pretrained(folder)
    config = BertConfig(
        vocab_size=128,
        hidden_size=32,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=16,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
    BertModel(config).save_pretrained(folder)
    return SentenceTransformer(folder, device="cpu", local_files_only=True)


def pair():
    topic = random.choices(words[1:], k=5)
    return {column: " ".join(topic + random.choices(words[1:], k=3)) for column in ("anchor", "positive")}


random.seed(0)
torch.manual_seed(0)
pairs = Dataset.from_list([pair() for _ in range(32)])

with tempfile.TemporaryDirectory() as folder:
    model, guide = encoder(f"{folder}/model"), encoder(f"{folder}/guide")
    loss = GISTEmbedLoss(
        model, guide, temperature=0.05, margin=0.01, contrast_anchors=False, gather_across_devices=world_size > 1
    )
    settings = SentenceTransformerTrainingArguments(
        folder,
        per_device_train_batch_size=8 // world_size,
        learning_rate=1e-3,
        max_steps=4,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    print("loss", SentenceTransformerTrainer(model, settings, train_dataset=pairs, loss=loss).train().training_loss)
