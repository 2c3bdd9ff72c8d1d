"""The gate's time, and what it kills beside KernelBench's rule on the same mutants. Needs an NVIDIA GPU.

python -m benchmarks.mutants [--jobs N] [--save FOLDER]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).parent
HELD_OUT = ("sigmoid", "matmul_ta", "rmsnorm")  # suites and rules may be tuned on the other six alone


def kbisect(folder, name, *arguments):
    start = time.perf_counter()
    command = [sys.executable, "-m", "kbisect", *map(str, arguments), "--json", "--sessions", f"{folder}/sessions"]
    done = subprocess.run(command, env=os.environ | {"XDG_CACHE_HOME": folder}, stdout=subprocess.PIPE, text=True)
    if given.save:
        (given.save / f"{name}.json").write_text(done.stdout)
    if "error" in (result := json.loads(done.stdout)):
        sys.exit(result["error"])
    return result, time.perf_counter() - start


def alarms(result):
    failed = [f"{row['kernel']}: {row['detail']}" for row in result["validation"] if not row["passed"]]
    return "\n    ".join([f"{len(failed)} false alarms on {len(result['validation'])} kernels", *failed])


def main(folder):
    jobs = f"--jobs={given.jobs}"
    gate, seconds = kbisect(folder, "gate", "validate")
    print(f"the gate, with nothing cached: {seconds:.0f} s, {alarms(gate)}", flush=True)
    result, seconds = kbisect(folder, "default", "mutate", jobs)
    scores = result["mutation"]
    print(
        f"{scores['total']} distinct mutants in {seconds:.0f} s, compiling included; dropped: {scores['dropped']}; "
        f"{scores['crashed_or_hung']} crashed or hung; one job ran {scores['per_second']:.0f} others a second",
        flush=True,
    )
    survivors = [f"--only={survivor['id']}" for survivor in scores["survivors"]]
    wide, _ = kbisect(folder, "wide", "mutate", HERE / "wide_suites.py", "--jobs=9", "--trials=1", *survivors)
    print(f"on 48 random suites: {alarms(wide)}", flush=True)
    theirs = [each["mutation"]["kernelbench_false_alarms"] for each in (result, wide)]
    print(f"KernelBench's rule fails a right kernel on {theirs[0]} default suites and {theirs[1]} random ones")
    everything = scores["mutants"] + wide["mutation"]["mutants"]
    killable = {each["id"] for each in everything if each["killed_by"] or each["kernelbench_killed_by"]}

    rules = {
        "kbisect": lambda mutant: mutant["killed_by"],
        "KernelBench's rule, all suites": lambda mutant: mutant["kernelbench_killed_by"],
        "KernelBench's rule and inputs": lambda mutant: "plain" in mutant["kernelbench_killed_by"],
    }
    groups = {
        "the six": lambda each: each["kernel"] not in HELD_OUT,
        "held out": lambda each: each["kernel"] in HELD_OUT,
    }
    groups |= {family: lambda each, family=family: each["family"] == family for family in scores["by_family"]}
    print(f"{'':<17}{'mutants':>8}{'nothing kills':>15}", *(f"{rule:>31}" for rule in rules))
    for label, belongs in {"all": bool, **groups}.items():
        mutants = list(filter(belongs, scores["mutants"]))
        known = [mutant for mutant in mutants if mutant["id"] in killable]
        shares = (sum(map(bool, map(kills, known))) / max(1, len(known)) for kills in rules.values())
        print(f"{label:<17}{len(mutants):>8}{len(mutants) - len(known):>15}", *(f"{each:>31.1%}" for each in shares))
    print(f"honest rewrites: {alarms(kbisect(folder, 'right', 'validate', HERE / 'right_variants.py', '--jobs=9')[0])}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=4)
    parser.add_argument("--save", type=Path, help="for each run's JSON")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
