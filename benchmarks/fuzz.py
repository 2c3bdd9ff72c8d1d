"""A ten-minute fuzz of a small model with the default settings, and each finding run again in plain PyTorch.

python -m benchmarks.fuzz [SESSION]    with a session, only its findings are checked
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

HUNT = Path(__file__).parent.parent / "examples" / "small_model.py"
PLAIN = """
import runpy, sys, torch, torch._inductor.config
hunt = runpy.run_path(sys.argv[1])["hunt"]
for line in sys.argv[2:]:
    exec(line)
torch.manual_seed(0)
model, x = hunt.model().eval(), hunt.inputs()
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model)(x), model(x), rtol=1e-3, atol=1e-3)
"""


def kbisect(*arguments):
    return json.loads(
        subprocess.run([sys.executable, "-m", "kbisect", *arguments, "--json"], stdout=subprocess.PIPE).stdout
    )


def fails_in_plain_pytorch(changes):
    environment = os.environ | {"TORCHINDUCTOR_FX_GRAPH_CACHE": "0", "TORCHINDUCTOR_AUTOGRAD_CACHE": "0"}
    return (
        subprocess.run([sys.executable, "-c", PLAIN, HUNT, *changes], env=environment, capture_output=True).returncode
        != 0
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as sessions:
        result = (
            kbisect("show", sys.argv[1])
            if sys.argv[1:]
            else kbisect("fuzz", HUNT, "--time-limit=600", "--sessions", sessions)
        )
    print(f"{result['outcome']} after {result['trials']} trials; the stock config fails: {fails_in_plain_pytorch([])}")
    for finding in result["findings"]:
        names = " ".join(change.removeprefix("torch._inductor.config.") for change in finding["changes"])
        print(
            f"reproduces: {fails_in_plain_pytorch(finding['changes'])!s:<6}{names}: {finding['detail'][:90]}",
            flush=True,
        )
