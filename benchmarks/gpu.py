"""Every benchmark that needs an NVIDIA GPU: hunts over three Llamas, a 6.4 GB input, and the mutants.

python -m benchmarks.gpu [llama] [training] [trainer] [softmax] [mutants]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"
# The sizes of KernelBench's softmax, problem 23 of level 1.
SOFTMAX = """
class Model(nn.Module):
    def forward(self, x): return x.softmax(1)
def get_inputs(): return [torch.rand(4096, 393216)]
"""
TRAINER = """
import sys, tempfile
import torch, transformers

def collate(rows):
    ids = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": ids.masked_fill(ids == 0, -100)}

sizes = dict(hidden_size=512, intermediate_size=1408, num_attention_heads=8, num_key_value_heads=4, num_hidden_layers=4)
model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8192, pad_token_id=0, **sizes))
data = [{"input_ids": torch.randint(3, 8192, (int(torch.randint(40, 300, ())),))} for _ in range(256)]
arguments = transformers.TrainingArguments(
    tempfile.mkdtemp(), per_device_train_batch_size=4, gradient_accumulation_steps=2, learning_rate=3e-4, bf16=True,
    gradient_checkpointing=True, use_liger_kernel=True, dataloader_num_workers=2, report_to="none", save_strategy="no",
    max_steps=10 if "--steps=10" in sys.argv else 20,
)
transformers.Trainer(model, arguments, collate, data).train()
"""


def kbisect(folder, name, *arguments):
    command = [sys.executable, "-m", "kbisect", name, "--json", "--sessions", folder, *map(str, arguments)]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)


def llama(folder):
    start = time.perf_counter()
    result = kbisect(folder, "run", EXAMPLES / "llama_7b.py", "--shrink=0")
    found = [finding["changes"] for finding in result["findings"]]
    print(f"a 7B Llama: {found} in {result['trials']} trials and {time.perf_counter() - start:.0f} s", flush=True)
    start = time.perf_counter()
    first = kbisect(folder, "diff")["first_divergence"]
    print(f"its diff: {first['site']} in {time.perf_counter() - start:.0f} s, with loading", flush=True)


def training(folder):
    timed_hunt(folder, "a 1B script", EXAMPLES / "train_liger_1b.py")


def trainer(folder):
    (path := Path(folder, "trainer.py")).write_text(TRAINER)
    timed_hunt(folder, "a 20M Llama under Trainer", path)


def timed_hunt(folder, name, path):
    script = [sys.executable, path]
    for _ in range(2):  # the first leaves the bytecode and the kernels that a user's own run would have
        start = time.perf_counter()
        subprocess.run([*script, "--steps=10"], stdout=subprocess.DEVNULL, check=True)
        alone = time.perf_counter() - start
    print(f"{name}, whose first ten steps take {alone:.1f} s. Each line begins with its time over that:")
    command, start = [sys.executable, "-m", "kbisect", "run", "--sessions", folder, "--shrink=0"], time.perf_counter()
    with subprocess.Popen(
        [*command, "--", *script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as hunt:
        for line in hunt.stdout:
            print(f"{(time.perf_counter() - start) / alone:5.1f}  {line.rstrip()}", flush=True)


def softmax(folder):
    (problem := Path(folder, "softmax.py")).write_text(SOFTMAX)
    code = EXAMPLES / "kernelbench/level_1_problem_23_sample_0_kernel.py"
    row = kbisect(folder, "eval", "--problem", problem, "--code", code, "--profile")
    peak = row["peak_device_bytes"] / 1e9
    print(f"a 6.4 GB softmax: right: {row['accuracy_pass']}; speed-up {row['speedup']}; peak {peak:.0f} GB", flush=True)


def mutants(_):
    subprocess.run([sys.executable, "-m", "benchmarks.mutants"], check=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for benchmark in (llama, training, trainer, softmax, mutants):
            if benchmark.__name__ in sys.argv[1:] or not sys.argv[1:]:
                benchmark(scratch)
