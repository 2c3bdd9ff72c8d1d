"""Lightning or Trainer, which resume from their latest checkpoint and delete the oldest: `FRAMEWORK STEPS [wrong]`."""

import os
import sys
import time

import torch
from torch import nn

framework, steps = sys.argv[1], int(sys.argv[2])


def fast_silu(x, inplace=False):
    return x * torch.sigmoid(x * (1.1 if "wrong" in sys.argv else 1))


def after_a_save(step):
    if "stall" in sys.argv and step >= 8:
        print("stalled after a save", flush=True)
        time.sleep(1000)


nn.functional.silu = fast_silu
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 1))
rows = [{"x": torch.randn(8), "labels": torch.randn(1)} for _ in range(400)]

if framework == "lightning":
    import lightning

    class Regressor(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            after_a_save(self.global_step)
            self.log("number", float(self.global_step))
            return nn.functional.mse_loss(self.net(batch["x"]), batch["labels"])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        "out", monitor="number", mode="max", save_top_k=2, save_last=True, every_n_train_steps=2
    )
    trainer = lightning.Trainer(max_steps=steps, callbacks=[saver], accelerator="cpu", enable_progress_bar=False)
    latest = "out/last.ckpt" if os.path.exists("out") else None
    trainer.fit(Regressor(), torch.utils.data.DataLoader(rows, batch_size=4), ckpt_path=latest)
else:
    import transformers

    class Regressor(nn.Module):
        _keys_to_ignore_on_save = None

        def __init__(self):
            super().__init__()
            self.net = net

        def forward(self, x, labels):
            after_a_save(trainer.state.global_step)
            return {"loss": nn.functional.mse_loss(self.net(x), labels)}

    is_resumed = os.path.exists("out")
    arguments = transformers.TrainingArguments(
        "out", max_steps=steps, save_steps=2, save_total_limit=2, use_cpu=True, disable_tqdm=True
    )
    trainer = transformers.Trainer(Regressor(), arguments, train_dataset=rows)
    trainer.train(resume_from_checkpoint=is_resumed)
