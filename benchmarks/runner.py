"""What a trial costs beside a new interpreter, and the peak memory of a hunt over a 4 GB model.

python -m benchmarks.runner
"""

import statistics
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

import kbisect
from kbisect import hunts
from kbisect.engine.events import Finished
from kbisect.session.store import Store
from kbisect.workloads.hunt_file.parent import HuntFile

TRIVIAL = """
import torch, kbisect
hunt = kbisect.Hunt(
    model=lambda: torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()),
    inputs=lambda: torch.randn(4, 8),
    changes=[kbisect.Replace(torch.nn.ReLU, lambda module, x: x.clamp(min=0))],
)
"""
LAYERS, WIDTH = 64, 4096
LARGE = f"""
import pathlib, torch, kbisect

def load():
    with open(pathlib.Path(__file__).with_name("loads"), "a") as loads:
        loads.write("x")
    layers = torch.nn.Sequential(*(torch.nn.Linear({WIDTH}, {WIDTH}, bias=False) for _ in range({LAYERS})))
    for layer in layers:
        layer.weight.data *= 3**0.5
    layers[37].faulty = True
    return layers

def linear(module, x):
    return x @ module.weight.T * (1.01 if hasattr(module, "faulty") else 1)

hunt = kbisect.Hunt(
    setup=load, model=lambda layers: layers, inputs=lambda _: torch.randn(4, {WIDTH}),
    changes=[kbisect.Replace(torch.nn.Linear, linear)],
)
"""


def overhead(folder):
    """From the end of one trial to the end of the next: choosing, forking, judging and the synced write."""
    (folder / "trivial.py").write_text(TRIVIAL)
    store, ends = Store(folder), []
    session = hunts.start_session(HuntFile.at(folder / "trivial.py", store), {"repeat": 200}, store)
    hunts.hunt_to_the_end(session, lambda event: isinstance(event, Finished) and ends.append(time.perf_counter()))
    forked = (ends[-1] - ends[0]) / (len(ends) - 1)

    def in_new_interpreter():
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", TRIVIAL + "hunt.model()(hunt.inputs())"], check=True)
        return time.perf_counter() - start

    fresh = statistics.median(in_new_interpreter() for _ in range(5))
    print(f"a trial: {forked * 1e3:.0f} ms; a new interpreter: {fresh * 1e3:.0f} ms; {fresh / forked:.0f} times less")


def memory(folder):
    (folder / "large.py").write_text(LARGE)
    peak, done = 0, threading.Event()

    def watch():
        nonlocal peak
        while not done.wait(0.1):
            with suppress(psutil.Error):
                tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
                peak = max(peak, sum(process.memory_full_info().pss for process in tree))

    threading.Thread(target=watch, daemon=True).start()
    result = kbisect.run(folder / "large.py", sessions=folder)
    done.set()
    model = LAYERS * WIDTH * WIDTH * 4
    print(
        f"a {model / 1e9:.1f} GB model: found {[finding.changes for finding in result.findings]} in {result.trials} "
        f"trials; loaded {len((folder / 'loads').read_text())} time(s); peak PSS of all processes "
        f"{peak / 1e9:.1f} GB, {peak / model:.2f} times the model"
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        overhead(Path(scratch))
        if "--no-memory" not in sys.argv:
            memory(Path(scratch))
