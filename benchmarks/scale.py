"""Time and memory from 1,000 to 10,000 real trials, and how long each session takes to open.

The workload is the command `true`, so all the time is kbisect's own.

python -m benchmarks.scale
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BITS = 14


def measured(command, *arguments):
    start = time.perf_counter()
    words = [sys.executable, "-m", "kbisect", command, "--json", *map(str, arguments)]
    process = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    result = json.load(process.stdout)
    usage = os.wait4(process.pid, 0)[2]
    return result["trials"], time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def repeats(_, count):
    return [f"--repeat={count - 1}"]


def distinct_sets(folder, count):
    sets = [[f"a{bit}" for bit in range(BITS) if number >> bit & 1] for number in range(1, count + 1)]
    (path := Path(folder, "sets.json")).write_text(json.dumps(sets))
    return ["--replay", path]


def hunt(workload, count):
    with tempfile.TemporaryDirectory() as folder:
        options = [*(f"--arg=a{bit}" for bit in range(BITS)), *workload(folder, count)]
        trials, _, seconds, peak = measured("run", "--sessions", folder, *options, "--", "true")
        _, opening, _, _ = measured("resume", "--sessions", folder)
    print(f"{workload.__name__}: {trials:,} trials in {seconds:.0f} CPU s, {peak:.0f} MiB; resumed in {opening:.2f} s")
    return seconds, peak


if __name__ == "__main__":
    for each in (repeats, distinct_sets):
        small, large = hunt(each, 1000), hunt(each, 10_000)
        print(f"    {large[0] / small[0]:.1f} times the time, and {large[1] / small[1]:.1f} times the memory")
