"""Twelve public miscompiles: `kbisect run --locate` beside torch's CompilerBisector.

python -m benchmarks.locate [CASE ...]
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(FOLDER := Path(__file__).parent.parent / "tests/cases"))

import compiler_bugs
import more_compiler_bugs

CASES = compiler_bugs.CASES | more_compiler_bugs.CASES
MOST_LINES = 60
_ANSWER = "answer: "


def timed(*words, cwd, **variables):
    environment = os.environ | variables | {"TORCHINDUCTOR_CACHE_DIR": f"{cwd}/cache"}
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, words)], cwd=cwd, env=environment, capture_output=True, text=True)
    return done.stdout or sys.exit(done.stderr), time.perf_counter() - start


def graded(name, case):
    """torch's bisector gives an op without its namespace."""
    is_right = name and any(each in name.lower() or each.endswith(f".{name}") for each in case.blame)
    return "none" if not name else "right" if is_right else "other"


def with_kbisect(name):
    case, (file, variable) = CASES[name], ("compiler_bugs.py", "CASE")
    if name in more_compiler_bugs.CASES:
        file, variable = "more_compiler_bugs.py", "MORE_CASE"
    with tempfile.TemporaryDirectory() as folder:
        how = {"cwd": folder, variable: name}
        output, seconds = timed("-m", "kbisect", "run", "--locate", "--json", FOLDER / file, **how)
        result = json.loads(output)
        repro = json.loads(timed("-m", "kbisect", "repro", "--json", "-o", "repro.py", **how)[0])
        lines = len(Path(folder, "repro.py").read_text().splitlines())
    location = result["location"]
    return {
        "stage": location["stage"] == case.stage,
        "name": graded(location["name"], case),
        "line": case.line in (location["source"] or {}).get("text", ""),
        "repro": repro["reproduces"] and repro["needs"] == "torch alone" and lines <= MOST_LINES,
        "runs": result["trials"],
        "seconds": round(seconds),
        "said": location["name"],
    }


def with_torch(name):
    with tempfile.TemporaryDirectory() as folder:
        output, seconds = timed(__file__, "--bisect", name, cwd=folder)
    said, runs = json.loads(output.rpartition(_ANSWER)[2].partition("\n")[0])
    return {"name": graded(said, CASES[name]), "runs": runs, "seconds": round(seconds), "said": said}


def bisect(case):
    """In one process, which is its fastest way."""
    import torch
    from torch._inductor.compiler_bisector import CompilerBisector

    if not case.needs_graph_caches:
        torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
    runs = []

    def passes():
        torch._dynamo.reset()
        runs.append(not compiler_bugs.differences(case))
        return runs[-1]

    result = CompilerBisector.do_bisect(passes)
    print(_ANSWER + json.dumps([result and result.debug_info, len(runs)]))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--bisect", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.bisect:
        return bisect(CASES[arguments.bisect])
    rows = []
    for name in arguments.cases:
        rows.append((with_kbisect(name), with_torch(name)))
        print(f"{name}\n  kbisect           {rows[-1][0]}\n  CompilerBisector  {rows[-1][1]}", flush=True)
    both = [row for row in rows if row[0]["name"] == row[1]["name"] == "right"]
    for side, tool in enumerate(("kbisect", "CompilerBisector")):
        right, wrong = (sum(row[side]["name"] == grade for row in rows) for grade in ("right", "other"))
        runs, seconds = (sum(row[side][key] for row in both) for key in ("runs", "seconds"))
        print(f"{tool}: {right} right, {wrong} other; on the {len(both)} that both name, {runs} runs and {seconds} s")
    return None


if __name__ == "__main__":
    main()
