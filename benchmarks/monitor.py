"""What `kbisect monitor` costs, whether it is quiet on right runs, and how long a late fault takes to hunt.

python -m benchmarks.monitor [quiet] [cost] [memory] [late] [llama]

`llama` needs an NVIDIA GPU and Liger, and runs only if it is named.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

LATE = Path(__file__).resolve().parent.parent / "tests/cases/late.py"
# A small language model that learns a made-up language, with a right norm of its own and batches of many lengths.
JOB = """
import json, resource, statistics, sys, time
import torch
from torch import nn

dtype, seed, steps, width = getattr(torch, sys.argv[1]), *map(int, sys.argv[2:])
device = "cuda" if torch.cuda.is_available() else "cpu"

def fused_norm(self, x):
    wide = x.float()
    return (wide * (wide.square().mean(-1, keepdim=True) + self.eps).rsqrt()).to(x.dtype) * self.weight

nn.RMSNorm.forward = fused_norm

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(width, 1e-5)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.silu(self.up(self.norm(x + x.roll(1, 1)))))

torch.manual_seed(seed)
model = nn.Sequential(nn.Embedding(100, width), Block(), Block(), nn.Linear(width, 100)).to(device)
optimizer = torch.optim.AdamW(model.parameters(), 3e-3 * 32 / width)
scaler = torch.amp.GradScaler(device, init_scale=2.0**20, growth_interval=100, enabled=dtype == torch.float16)
follower, seconds = torch.randint(100, (100, 3)), []
for step in range(steps):
    began = time.perf_counter()
    ids = torch.randint(100, (8, width // 4 + step % 8))
    labels = follower[ids, torch.randint(3, ids.shape)]
    with torch.autocast(device, dtype, enabled=dtype != torch.float32):
        loss = nn.functional.cross_entropy(model(ids.to(device)).flatten(0, 1), labels.to(device).flatten())
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    last = loss.item()
    seconds.append(time.perf_counter() - began)
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
peak += torch.cuda.max_memory_allocated() / 2**20 if device == "cuda" else 0
json.dump({"step": statistics.mean(seconds[steps // 10 :]), "loss": last, "peak": peak}, open("measured.json", "w"))
"""
# A Llama of 1.2B weights with Liger's kernels. Its layers may be compiled one by one, as torchtitan does it.
# Two of these take turns on the GPU, since a shared machine's speed drifts by more than watching costs.
LLAMA = """
import json, statistics, sys, time

mode, is_first, *counts = sys.argv[1], *map(int, sys.argv[2:])
pipes = [open(f"../{name}", way, 0) for name, way in zip("ab", ("wb", "rb") if is_first else ("rb", "wb"))]
to_other, from_other = pipes if is_first else pipes[::-1]

import torch
from liger_kernel.transformers import apply_liger_kernel_to_llama
from transformers import AutoModelForCausalLM, LlamaConfig

apply_liger_kernel_to_llama()
torch.manual_seed(0)
sizes = dict(hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, num_key_value_heads=8)
with torch.device("cuda"):
    config = LlamaConfig(vocab_size=128256, tie_word_embeddings=True, **sizes)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
for layer in model.model.layers if mode == "compiled" else ():
    layer.compile()
optimizer, steps = torch.optim.AdamW(model.parameters(), 1e-4, fused=True), {}

def timed_step(count):
    began = time.perf_counter()
    tokens = torch.randint(128256, (count // 1024, 1024), device="cuda")
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    return time.perf_counter() - began

for count in counts:
    seconds, turns = [], 65536 // count
    for turn in range(1 + turns):
        if not is_first:
            from_other.read(1)
        seconds += [timed_step(count) for _ in range(10)]
        if turn == turns:
            torch.cuda.empty_cache()
        to_other.write(b".")
        if is_first:
            from_other.read(1)
    steps[count] = statistics.mean(seconds[10:]), statistics.median(seconds)
json.dump({"steps": steps, "held": torch.cuda.memory_allocated() / 2**20}, open("measured.json", "w"))
"""


def kbisect(folder, command, *words):
    words = [sys.executable, "-m", "kbisect", command, "--json", *map(str, words)]
    return json.loads(subprocess.run(words, cwd=folder, stdout=subprocess.PIPE).stdout)


def train(folder, *arguments, is_watched=True, job=JOB):
    """Runs the job, and returns what it measured of itself, with kbisect's result if it was watched."""
    (folder / "job.py").write_text(job)
    words = [sys.executable, "job.py", *map(str, arguments)]
    if is_watched:
        result = kbisect(folder, "monitor", "--", *words)
        assert result["monitored"]["kernels"] and not result["monitored"]["status"], result
    else:
        subprocess.run(words, cwd=folder, check=True)
        result = {}
    return result | json.loads((folder / "measured.json").read_text())


def quiet(folder):
    for dtype in ("bfloat16", "float16"):
        alarms = [train(folder, dtype, seed, 1000, 32)["alarms"] for seed in range(10)]
        print(f"{dtype}: {sum(map(bool, alarms))} of 10 runs raise an alarm", *filter(None, alarms))


def cost(folder):
    for width, steps in ((32, 1000), (512, 150)):
        pairs = [
            [train(folder, "float32", 0, steps, width, is_watched=each) for each in (False, True)] for _ in range(3)
        ]
        assert all(alone["loss"] == watched["loss"] for alone, watched in pairs)
        ratios = sorted(watched["step"] / alone["step"] for alone, watched in pairs)
        step = statistics.median(alone["step"] for alone, _ in pairs)
        print(f"A step of {step * 1e3:.1f} ms takes", *(f"{each:.3f}" for each in ratios), "times as long when watched")


def llama(folder):
    def train_by_turns(mode, is_watched):
        (own := folder / f"{mode}-{is_watched}").mkdir()
        return train(own, mode, int(not is_watched), 4096, 16384, is_watched=is_watched, job=LLAMA)

    for name in "ab":
        os.mkfifo(folder / name)
    for mode in ("eager", "compiled"):
        with ThreadPoolExecutor(2) as pool:
            watched, alone = pool.map(partial(train_by_turns, mode), (True, False))
        sites = [list(each.values()) for each in watched["monitored"]["kernels"]]
        print(f"A 1B Llama, {mode}. Alarms: {watched['alarms']}. Sites, with checks and margin:", *sites, sep="\n  ")
        print(f"  At its end it holds {watched['held']:.0f} MiB, and {alone['held']:.0f} MiB when not watched")
        for tokens, usual in alone["steps"].items():
            mean, median = (own / each for own, each in zip(watched["steps"][tokens], usual, strict=True))
            print(f"  {tokens} tokens in {usual[0] * 1e3:.0f} ms: {mean:.3f} times as long, the median {median:.3f}")


def memory(folder):
    short, long = (train(folder, "float32", 0, steps, 32)["peak"] for steps in (1000, 10_000))
    print(f"The job's peak memory: {short:.0f} MiB over 1,000 steps, and {long:.0f} MiB over 10,000")


def late(folder):
    seconds = []
    for step in (0, 5000):
        job = [sys.executable, LATE, "--fault=long", f"--at={step}", f"--steps={step + 1}"]
        (alarm,) = kbisect(folder, "monitor", "--", *job)["alarms"]
        began = time.perf_counter()
        result = kbisect(folder, "resume")
        seconds.append(time.perf_counter() - began)
        assert (alarm["step"], result["outcome"]) == (step, "found"), result
    print(f"A hunt at step 5,000 takes {seconds[1] / seconds[0]:.2f} times the {seconds[0]:.0f} s at step 0")


if __name__ == "__main__":
    parts = {each.__name__: each for each in (quiet, cost, memory, late, llama)}
    for name in sys.argv[1:] or [each for each in parts if each != "llama"]:
        with tempfile.TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
