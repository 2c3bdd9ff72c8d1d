"""Wall time to isolate a failure among 128 flags: kbisect beside the reducer of torch's ConfigFuzzer.

Both start in a new interpreter, and get the same flags in the same order and the same comparison. Their caches are in
the same state: each has compiled another model, and so has its precompiled header, but none of this model's code.
With --cold, the caches are empty.

python -m benchmarks.config_fuzzer [--seeds N] [--jobs N...] [--case maskable-distilgpt2]
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.compile_cases import CASES, among_others

MODELS = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
HUNT = """
import kbisect
from benchmarks.compile_cases import CASES

model, inputs, _ = CASES[{case!r}]
changes = [kbisect.Flag(f"inductor.{{name}}", value) for name, value in {flags!r}.items()]
hunt = kbisect.Hunt(model, inputs, changes, compile=True, atol=1e-3, rtol=1e-3)
"""
OTHER = """
import torch, kbisect
hunt = kbisect.Hunt(torch.nn.Tanh, lambda: torch.ones(3), compile=True)
if __name__ == "__main__":
    torch.compile(lambda x: x.tanh())(torch.ones(3))
"""


def reduce_with_config_fuzzer(case, flags, seed):
    import torch
    from torch._inductor import config, fuzzer

    model, inputs, _ = CASES[case]
    trials = []

    def factory():
        torch.manual_seed(0)
        module, arguments = model().eval(), inputs()
        expected = module(*arguments)
        trials.append(None)
        return lambda: torch.allclose(module(*arguments), expected, atol=1e-3, rtol=1e-3)

    reducer = fuzzer.ConfigFuzzer(config, factory, seed, default={})
    random.seed(seed)
    with torch.no_grad(), contextlib.redirect_stdout(sys.stderr):
        found = reducer._bisect_failing_config(fuzzer.ResultType(), flags)
    print(json.dumps({"trials": len(trials) // 2, "found": sorted(found or [])}))


def timed(command, caches):
    environment = os.environ | {"TMPDIR": str(caches), "XDG_CACHE_HOME": str(caches), "HF_HOME": MODELS}
    start = time.perf_counter()
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    return time.perf_counter() - start, json.loads(done.stdout or "null")


def prime(caches):
    """The header's key holds its path, so every run uses this folder, restored to this state."""
    (hunt := caches / "other.py").write_text(OTHER)
    timed([sys.executable, "-m", "kbisect", "run", hunt, "--json", "--sessions", caches, "--max-trials=1"], caches)
    timed([sys.executable, hunt], caches)


def compare(case, seed, jobs, caches, primed):
    truth = CASES[case][2]
    flags = list(among_others(truth, 128 - len(truth)).items())
    random.Random(seed).shuffle(flags)
    times = []
    for count in jobs:
        shutil.rmtree(caches)
        shutil.copytree(primed, caches)
        (hunt := caches / "hunt.py").write_text(HUNT.format(case=case, flags=dict(flags)))
        command = [sys.executable, "-m", "kbisect", "run", hunt, "--json", "--sessions", caches]
        seconds, result = timed(command + ([] if count == "default" else [f"--jobs={count}"]), caches)
        changes = [change for finding in result["findings"] for change in finding["changes"]]
        names = [change.partition("=")[0].removeprefix("torch._inductor.config.") for change in changes]
        is_exact = sorted(names) == sorted(truth)
        print(f"seed {seed}: kbisect, {count} jobs: {seconds:.0f} s, {result['trials']} trials, exact: {is_exact}")
        times.append(seconds)
    command = [sys.executable, "-m", __spec__.name, "--reduce", json.dumps([case, dict(flags), seed])]
    seconds, peer = timed(command, caches)
    is_exact = peer["found"] == sorted(truth)
    print(f"seed {seed}: ConfigFuzzer: {seconds:.0f} s, {peer['trials']} trials, exact: {is_exact}", flush=True)
    return [*times, seconds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--jobs", nargs="+", default=["default"])
    parser.add_argument("--case", default="silent-pair")
    parser.add_argument("--cold", action="store_true")
    parser.add_argument("--reduce", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.reduce:
        reduce_with_config_fuzzer(*json.loads(given.reduce))
    else:
        with tempfile.TemporaryDirectory() as scratch:
            (caches := Path(scratch, "caches")).mkdir()
            if not given.cold:
                prime(caches)
            primed = shutil.copytree(caches, Path(scratch, "primed"))
            times = [compare(given.case, seed, given.jobs, caches, primed) for seed in range(given.seeds)]
        *ours, theirs = map(sum, zip(*times, strict=True))
        for count, seconds in zip(given.jobs, ours, strict=True):
            print(f"with {count} jobs, kbisect takes {seconds / theirs:.2f} of ConfigFuzzer's time")
