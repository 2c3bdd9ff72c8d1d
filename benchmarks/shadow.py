"""What judging each site by itself costs, and what judging a large output does.

python -m benchmarks.shadow [sites] [large]
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kbisect.session.session import Session

SITES = """
import torch, kbisect
from torch import nn

def norm(module, x):
    variance, mean = torch.var_mean(x, -1, correction=getattr(module, "correction", 0), keepdim=True)
    return (x - mean) * (variance + module.eps).rsqrt() * module.weight + module.bias

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(64), nn.Linear(64, 64)
    def forward(self, x):
        return x + 0.1 * self.linear(self.norm(x))

def model():
    blocks = nn.Sequential(*(Block() for _ in range({count})))
    blocks[-7].norm.correction = {correction}
    return blocks

hunt = kbisect.Hunt(model, lambda: torch.randn(8, 64), [kbisect.Replace(nn.LayerNorm, norm)])
"""
LARGE = """
import torch
from torch import nn

def softmax(module, x):
    weights = (x - x.amax(-1, keepdim=True)).exp_()
    return weights.div_(weights.sum(-1, keepdim=True))

model, inputs = lambda: nn.Sequential(nn.Linear(64, 8192), nn.Softmax(-1)), lambda: torch.randn(16384, 64)

if __name__ == "__main__":
    with torch.no_grad():
        expected = (module := model())(x := inputs())
        nn.Softmax.forward = softmax
        torch.testing.assert_close(module(x), expected)
else:
    import kbisect
    hunt = kbisect.Hunt(model, inputs, [kbisect.Replace(nn.Softmax, softmax)])
"""


def hunt(folder, text, *options):
    (path := folder / "hunt.py").write_text(text)
    start = time.perf_counter()
    command = [sys.executable, "-m", "kbisect", "run", path, "--json", "--sessions", folder, *options]
    result = json.loads(subprocess.run(command, capture_output=True).stdout)
    return time.perf_counter() - start, result


def sites(folder):
    for count in (200, 2000, 20000):
        result = hunt(folder, SITES.format(count=count, correction=32), "--max-trials=3")[1]
        assert result["first_bad_call"]["change"] == f"norm@{count - 7}.norm"
        seconds = {each.purpose: each.seconds for each in Session(folder / result["session"]).history.trials.values()}
        shadow, all_on = seconds["shadow"], seconds["all"]
        print(f"{count} sites: the shadow run takes {shadow:.1f} s, {shadow / all_on:.1f} all-on trials", flush=True)
    for correction, outcome in ((32, "found"), (0, "no_failure")):
        text = SITES.format(count=2000, correction=correction)
        (whole, result), (without, plain) = hunt(folder, text), hunt(folder, text, "--no-shadow")
        assert result["outcome"] == plain["outcome"] == outcome
        print(f"2000 sites, {outcome}: {whole:.0f} s, {whole / without:.2f} times a hunt with --no-shadow", flush=True)


def large(folder):
    (whole, result), (without, _) = hunt(folder, LARGE), hunt(folder, LARGE, "--no-shadow")
    assert result["outcome"] == "no_failure"
    start = time.perf_counter()
    subprocess.run([sys.executable, folder / "hunt.py"], check=True)
    by_hand = time.perf_counter() - start
    print(
        f"a passing hunt with a 512 MiB output takes {whole:.0f} s: {whole / by_hand:.1f} times one assert_close, "
        f"and {whole / without:.2f} times a hunt without the shadow run"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for benchmark in (sites, large):
            if benchmark.__name__ in sys.argv[1:] or not sys.argv[1:]:
                benchmark(Path(scratch))
