"""A training script that writes in every way that real ones do. `lay` first makes an earlier run's files.

With `wrong` its kernel is silently wrong, with `raises` it raises, and with `right` it is right.
"""

import glob
import json
import os
import shutil
import sqlite3
import sys
import tarfile
from pathlib import Path

OLD = ["config.json", "last.pt", "best.pt", "log.txt", "table.txt", "run.tar", "weights.safetensors", "old.txt"]
OLD += ["out/a", "ckpt/1000.pt", "ckpt/2000.pt", "ckpt/3000.pt", "../elsewhere/best.pt"]
if sys.argv[1] == "lay":
    for path in map(Path, OLD):
        path.parent.mkdir(exist_ok=True)
        path.write_text("precious")
    os.symlink("ckpt/3000.pt", "latest.pt")
    sqlite3.connect("runs.db", isolation_level=None).executescript("create table loss(x); insert into loss values (42)")
    sys.exit()

assert Path("latest.pt").read_text() == "precious", "each run starts from the same checkpoint"
Path("config.json").write_text(json.dumps({"lr": 0.05}))  # before torch is imported

import numpy as np  # noqa: E402
import safetensors.torch  # noqa: E402
import torch  # noqa: E402
from torch import nn  # noqa: E402


def fast_silu(x, inplace=False):
    if sys.argv[1] == "raises":
        raise RuntimeError("the launch failed")
    return x * torch.sigmoid(x * (1.1 if sys.argv[1] == "wrong" else 1))


nn.functional.silu = fast_silu
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.SiLU(), nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
shutil.rmtree("out")
os.makedirs("out")
os.system("rm -f old.txt")
sqlite3.connect("runs.db", isolation_level=None).execute("delete from loss")
for step in range(20):
    (loss := model(torch.randn(4, 8)).square().mean()).backward()
    optimizer.step()
    optimizer.zero_grad()
    print("loss", loss.item())
    torch.save(model.state_dict(), "last.pt")
    for copy in ("best.pt", "../elsewhere/best.pt", f"ckpt/{4000 + step}.pt"):
        shutil.copy("last.pt", copy)
    while len(saved := sorted(glob.glob("ckpt/*.pt"))) > 3:
        os.remove(saved[0])
    os.remove("latest.pt")
    os.symlink(saved[-1], "latest.pt")
    with open("log.txt", "a") as log:
        print(step, file=log)
    np.savetxt("table.txt", [step])
    tarfile.TarFile("run.tar", "w").close()
    safetensors.torch.save_file(model.state_dict(), "weights.safetensors")
    assert safetensors.torch.load_file("weights.safetensors")["0.bias"].equal(model[0].bias)
