"""How long a person waits for a proved finding, over the time that the script takes by itself.

python -m benchmarks.waiting [MODULES ...]
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Ten steps of a stack of blocks, each of five modules. Every norm is replaced, and one of them wrongly.
SCRIPT = """
import sys
import torch
from torch import nn

def fused_norm(self, x):
    centred = x - x.mean(-1, keepdim=True)
    variance = centred.square().sum(-1, keepdim=True) / (x.shape[-1] - (self is faulty))
    return centred * (variance + self.eps).rsqrt() * self.weight + self.bias

nn.LayerNorm.forward = fused_norm

class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.act, self.down = nn.LayerNorm(64), nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)

    def forward(self, x):
        return x + self.down(self.act(self.up(self.norm(x)))) / 4

model = nn.Sequential(*(Block() for _ in range(int(sys.argv[1]) // 5)))
faulty = model[2 * len(model) // 3].norm
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
for _ in range(10):
    model(torch.randn(8, 16, 64)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def seconds(command, folder, until=None):
    """Returns how long a command runs, or how long it takes to print a line that begins with `until`."""
    began = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.STDOUT, stdout=subprocess.PIPE, text=True) as process:
        stamped = [(time.perf_counter(), line) for line in process.stdout]
    return (next(at for at, line in stamped if line.startswith(until)) if until else time.perf_counter()) - began


def main(sizes):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        for size in sizes:
            script = [sys.executable, "train.py", str(size)]
            own = sorted(seconds(script, folder) for _ in range(3))[1]
            proved = f"found: fused_norm@{2 * (size // 5) // 3}.norm"
            hunt = seconds([sys.executable, "-m", "kbisect", "run", "--shrink=0", "--", *script], folder, proved)
            print(f"{size:,} modules: {hunt:.1f} s, {hunt / own:.1f} times its own {own:.1f} s")


if __name__ == "__main__":
    main([int(each) for each in sys.argv[1:]] or [100, 1000])
