"""Ten training scripts that others wrote, as they stand and with a fault planted in `F.linear`.

python -m benchmarks.scripts_of_others FOLDER

FOLDER holds clones of the repositories that docs/benchmarks.md lists. They need matplotlib and tensorboard.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPTS = [
    "examples/regression/main.py",
    "makemore/makemore.py",
    "minGPT/projects/adder/adder.py",
    "nlp-tutorial/5-2.BERT/BERT.py",
    "nlp-tutorial/5-1.Transformer/Transformer.py",
    "nlp-tutorial/4-1.Seq2Seq/Seq2Seq.py",
    "nlp-tutorial/2-1.TextCNN/TextCNN.py",
    "PyTorch-Tutorial/tutorial-contents/406_GAN.py",
    "PyTorch-Tutorial/tutorial-contents/504_batch_normalization.py",
    "pytorch-examples/nn/dynamic_net.py",
]
PLANTED = """
import runpy, sys
from torch.nn import functional

_, fault, *sys.argv = sys.argv

def linear(x, weight, bias=None):
    if fault == "gradient":
        weight = 1.05 * weight - 0.05 * weight.detach()
    return (x @ weight.T + (0 if bias is None else bias)) * (1.02 if fault == "result" else 1)

functional.linear = linear
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def hunt(repository, scratch, *words):
    path = os.pathsep.join([str(repository), os.environ.get("PYTHONPATH", "")])
    command = [sys.executable, "-m", "kbisect", "run", "--json", "--shrink=0", "--sessions", scratch, "--"]
    environment = os.environ | {"MPLBACKEND": "Agg", "PYTHONPATH": path}
    done = subprocess.run([*command, sys.executable, *words], cwd=repository, env=environment, capture_output=True)
    result = json.loads(done.stdout)
    return result.get("outcome"), [each["changes"] for each in result.get("findings", [])], result.get("reason")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (planted := Path(scratch, "planted.py")).write_text(PLANTED)
        for number, script in enumerate(SCRIPTS):
            name, _, inside = script.partition("/")
            repository, fault = Path(sys.argv[1], name).absolute(), ("result", "gradient")[number % 2]
            print(script, "as it stands:", *hunt(repository, scratch, inside), flush=True)
            print(f"  with a wrong {fault}:", *hunt(repository, scratch, planted, fault, inside), flush=True)
