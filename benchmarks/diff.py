"""What a diff costs in time, beside a trial, and on disk, by the length of the run. python -m benchmarks.diff"""

import tempfile
import time
from pathlib import Path

from kbisect import followups, hunts
from kbisect.engine.events import Finished
from kbisect.process.messages import Preparing
from kbisect.session.store import Store
from kbisect.workloads.hunt_file.parent import HuntFile

HUNT = """
import torch, kbisect
from transformers import LlamaConfig, LlamaForCausalLM

calls = []
def norm(module, x):
    calls.append(1)
    return torch.nn.functional.rms_norm(x, (256,), module.weight, 1e-6) * (1.01 if len(calls) == {steps} else 1)

config = LlamaConfig(vocab_size=512, hidden_size=256, intermediate_size=512, num_hidden_layers=4, num_attention_heads=4)
hunt = kbisect.Hunt(
    lambda: LlamaForCausalLM(config),
    lambda: dict.fromkeys(("input_ids", "labels"), torch.randint(512, (4, 64))) | {{"use_cache": False}},
    [kbisect.Replace("model.layers.2.input_layernorm", norm)],
    optimizer=lambda model: torch.optim.AdamW(model.parameters()),
    steps={steps},
)
"""


def timed(run):
    """The seconds from the end of loading, and those of the trials among them."""
    began, trials = [], []

    def hear(event):
        if isinstance(event, Preparing) and event.text.startswith("Computing"):
            began.append(time.perf_counter())
        elif isinstance(event, Finished):
            trials.append(event.trial.seconds)

    return run(hear), time.perf_counter() - began[0], sum(trials)


def measure(steps, folder):
    (hunt := Path(folder, "hunt.py")).write_text(HUNT.format(steps=steps))
    store, only = Store(folder), {"only": ["norm@model.layers.2.input_layernorm"], "shrink": 0}
    session = hunts.start_session(HuntFile.at(hunt, store), only, store)
    _, prepared, trial = timed(lambda hear: hunts.hunt_to_the_end(session, hear))
    result, whole, own = timed(lambda hear: followups.diff(hunts.reopen(session.folder, {}, False), hear))
    size = sum(each.stat().st_size for each in session.folder.rglob("*") if each.is_file())
    print(
        f"{steps} steps: found at step {result.first_divergence['step']}. With their references, the diff takes "
        f"{whole / prepared:.1f}x a trial ({whole:.1f} s); without, {own / trial:.1f}x; all of it, "
        f"{whole / trial:.1f}x the bare trial. The session holds {size / 1e6:.2f} MB"
    )


if __name__ == "__main__":
    for steps in (3, 10, 40):
        with tempfile.TemporaryDirectory() as folder:
            measure(steps, folder)
