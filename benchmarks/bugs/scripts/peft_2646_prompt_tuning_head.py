"""Prompt-tunes a small RoBERTa to classify sequences."""

import torch
from peft import PromptTuningConfig, get_peft_model
from transformers import RobertaConfig, RobertaForSequenceClassification

torch.manual_seed(0)
config = RobertaConfig(
    vocab_size=128,
    hidden_size=32,
    intermediate_size=64,
    num_hidden_layers=2,
    num_attention_heads=4,
    max_position_embeddings=40,
    hidden_dropout_prob=0.0,
    attention_probs_dropout_prob=0.0,
)
tuning = PromptTuningConfig(task_type="SEQ_CLS", num_virtual_tokens=4)
model = get_peft_model(RobertaForSequenceClassification(config), tuning).train()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

for step, tokens in enumerate(torch.randint(3, 128, (5, 8, 16))):
    loss = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=tokens[:, 0] % 2).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step} loss {loss.item():.6f}")
