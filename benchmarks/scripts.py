"""What a trial of a script costs, anew, warm, and in each private view. python -m benchmarks.scripts"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kbisect.session.session import Session

FORBIDDING = Path(__file__).resolve().parent.parent / "tests/forbidding.py"
# Next to no work, so that all of a trial's time is overhead.
SCRIPT = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaRMSNorm

LlamaRMSNorm.forward = lambda self, x: torch.nn.functional.rms_norm(x, (16,), self.weight, self.variance_epsilon)
config = LlamaConfig(vocab_size=16, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=1)
LlamaForCausalLM(config)(torch.ones(1, 4, dtype=torch.long))
"""


def warm_trial(folder, script, launcher, *options):
    """Returns the median seconds of a hunt's warm trials."""
    command = [sys.executable, "-m", "kbisect", "run", "--json", "--repeat=12", *options, "--", sys.executable, script]
    result = json.loads(subprocess.run([*launcher, *command], cwd=folder, capture_output=True).stdout)
    assert result["outcome"] == "no_failure", result
    trials = Session(Path(folder, "sessions", result["session"])).history.trials.values()
    return statistics.median(trial.seconds for trial in trials if not trial.clean)


def main():
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "script.py")).write_text(SCRIPT)
        anew = []
        for _ in range(3):
            began = time.monotonic()
            subprocess.run([sys.executable, script], check=True)
            anew.append(time.monotonic() - began)
        bare = warm_trial(folder, script, [], "--allow-writes=/")
        print(f"A warm trial with no view: {bare:.3f} s, {bare / min(anew):.3f} of the {min(anew):.1f} s anew")
        for view, launcher in (("overlay", []), ("stand-in", [sys.executable, FORBIDDING, "namespaces"])):
            warm = warm_trial(folder, script, launcher)
            print(f"With the {view}: {warm - bare:+.3f} s, {warm / bare:.2f} times that")


if __name__ == "__main__":
    main()
