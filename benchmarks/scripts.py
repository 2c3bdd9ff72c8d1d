"""What a trial of a script costs, beside starting the script anew. python -m benchmarks.scripts"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import kbisect
from kbisect.session.session import Session

# Next to no work, so that all of a trial's time is overhead.
SCRIPT = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaRMSNorm

LlamaRMSNorm.forward = lambda self, x: torch.nn.functional.rms_norm(x, (16,), self.weight, self.variance_epsilon)
config = LlamaConfig(vocab_size=16, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
LlamaForCausalLM(config)(torch.ones(1, 4, dtype=torch.long))
"""


def main():
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "script.py")).write_text(SCRIPT)
        anew = []
        for _ in range(3):
            began = time.monotonic()
            subprocess.run([sys.executable, script], check=True)
            anew.append(time.monotonic() - began)
        result = kbisect.run([sys.executable, str(script)], sessions=folder, repeat=6)
        trials = Session(Path(folder, result.session)).history.trials.values()
        warm = statistics.median(trial.seconds for trial in trials if not trial.clean)
    print(f"{result.outcome}. A warm trial: {warm:.2f} s, {warm / min(anew):.3f} of the {min(anew):.1f} s anew")


if __name__ == "__main__":
    main()
