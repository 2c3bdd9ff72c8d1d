"""A folder of CUDA solutions on one NVIDIA GPU: `kbisect eval` beside KernelBench's own evaluation.

python -m benchmarks.kernelbench CHECKOUT RUN LEVEL ARCH PROBLEM...

CHECKOUT is a clone of github.com/yenhao-huang/KernelBench, with its needs installed: the original's script ignores a
choice of problems. RUN is a folder of solutions, and ARCH is KernelBench's name for the card's family, such as Hopper.
KernelBench gets its fastest setting: it first builds on all cores.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu import kbisect
from kbisect.process.headroom import usable_cores


def ours(checkout, run):
    result = kbisect(run.parent / "ours", "eval", "--problem", checkout / "KernelBench", "--code", run)
    return {Path(row["code_path"]).name: row for row in result["evaluations"]}


def theirs(checkout, run, level, arch, problems):
    settings = {"run_name": run.name, "runs_dir": run.parent, "kernel_eval_build_dir": run.parent / "theirs"}
    settings |= {"dataset_src": "local", "level": level, "problem_ids": ",".join(problems), "gpu_arch": [arch]}
    settings |= {"build_cache": True, "num_cpu_workers": usable_cores(), "timeout": 600}
    command = [sys.executable, "scripts/eval_from_generations.py", *(f"{key}={each}" for key, each in settings.items())]
    path = os.pathsep.join([str(checkout / "src"), os.environ.get("PYTHONPATH", "")])
    subprocess.run(command, cwd=checkout, env=os.environ | {"PYTHONPATH": path}, stdout=sys.stderr, check=True)
    return json.loads((run / "eval_results.json").read_text())


def timed(name, count, evaluate, *arguments):
    start = time.perf_counter()
    verdicts = evaluate(*arguments)
    seconds = time.perf_counter() - start
    print(f"{name}: {count} solutions in {seconds:.0f} s", flush=True)
    return verdicts, seconds


def main(checkout, solutions, level, arch, *problems):
    checkout = Path(checkout).absolute()
    os.environ["TORCH_CUDA_ARCH_LIST"] = arch  # as KernelBench does, so that both tools compile for the same target
    files = {problem: f"level_{level}_problem_{problem}_sample_0_kernel.py" for problem in problems}
    with tempfile.TemporaryDirectory() as scratch:
        (run := Path(scratch, "run")).mkdir()
        for name in files.values():
            shutil.copy(Path(solutions, name), run)
        rows, own = timed("kbisect", len(files), ours, checkout, run)
        for problem, name in files.items():
            row = rows[name]
            print(f"  {problem}: {row['status']}, off by {row['max_diff']}. {(row['error'] or '')[:400]!r}", flush=True)
        results, peer = timed("KernelBench", len(files), theirs, checkout, run, level, arch, problems)
    for problem, name in files.items():
        if (result := results[problem][0])["correctness"] != rows[name]["accuracy_pass"]:
            print(f"  they disagree on {problem}: {result['metadata']}")
    print(f"kbisect judges {peer / own:.1f} times the solutions a minute")


if __name__ == "__main__":
    main(*sys.argv[1:])
