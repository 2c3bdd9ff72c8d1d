"""Every real failure, found among 100 other flags from a hunt file and from a plain script; and both cures, unaided.

python -m benchmarks.compile_hunts [CASE ...] [--jobs N]
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import compile_cases
from benchmarks.compile_cases import CASES, among_others
from kbisect.session.session import Session

HUNT = """
import kbisect
from benchmarks.compile_cases import CASES

model, inputs, _ = CASES[{name!r}]
changes = [kbisect.Flag(f"inductor.{{name}}", value) for name, value in {flags!r}.items()]
hunt = kbisect.Hunt(model, inputs, changes, compile=True)
"""


def hunt(name, way, jobs):
    is_cure, truth = name.startswith("cure"), CASES[name][2]
    flags = {} if is_cure else among_others(truth, 100)
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "hunt.py")).write_text(HUNT.format(name=name, flags=flags))
        script = [
            "--",
            sys.executable,
            compile_cases.__file__,
            name,
            *(f"{key}={value}" for key, value in flags.items()),
        ]
        command = [sys.executable, "-m", "kbisect", "run", "--json", "--sessions", folder, f"--jobs={jobs}"]
        start = time.perf_counter()
        done = subprocess.run(
            [*command, *["--cure"] * is_cure, *([path] if way == "hunt file" else script)], capture_output=True
        )
        result = json.loads(done.stdout)
        trials = Session(Path(folder, result["session"])).history.trials.values()
        a_trial = statistics.median(each.seconds for each in trials)
    found = [sorted(finding["changes"]) for finding in result.get("findings", [])]
    is_right = found == [sorted(f"torch._inductor.config.{key}={value}" for key, value in truth.items())]
    if is_cure and len(found) == 1:  # a narrower cure than the known one is as good, if plain PyTorch agrees
        cure = [change.removeprefix("torch._inductor.config.") for change in found[0]]
        is_right = (
            subprocess.run([sys.executable, compile_cases.__file__, name, *cure], capture_output=True).returncode == 0
        )
    verdict = (
        (f"cured by {cure}" if is_cure else "exact")
        if is_right
        else f"NOT AS EXPECTED: {found} {result.get('reason') or result.get('error')}"
    )
    print(
        f"{name:<21}{way:<11}{result.get('trials', 0):>4} trials {time.perf_counter() - start:>5.0f} s"
        f"{a_trial:>6.1f} s a trial  {verdict}",
        flush=True,
    )
    return is_right


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--ways", nargs="*", default=["hunt file", "script"])
    given = parser.parse_args()
    verdicts = [hunt(name, way, given.jobs) for way in given.ways for name in given.cases]
    sys.exit(not all(verdicts))
