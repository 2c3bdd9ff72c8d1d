"""Hunts each public bug as it was reported, and again once mended, and prints the score.

python -m benchmarks.bugs [PART-OF-A-NAME ...] [--sessions FOLDER]
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
import tomllib
from collections import Counter
from pathlib import Path

from benchmarks.bugs.environments import python_with

HERE = Path(__file__).resolve().parent
MOST_SECONDS = 900


def hunt(bug, side, sessions):
    """Returns kbisect's result for the `faulty` or the `mended` side of a bug."""
    pythons = {name: python_with(needs) for name, needs in bug.get("environments", {}).items()}
    words = [word.format(python=sys.executable, **pythons) for word in bug[side]]
    options = ["--json", "--shrink=0", f"--sessions={sessions}", f"--time-limit={MOST_SECONDS}"]
    # As the README says, kbisect is run in the environment of the command that goes wrong.
    python = next((word for word in words[words.index("--") :] if word.endswith("/bin/python")), sys.executable)
    done = subprocess.run([python, "-m", "kbisect", "run", *options, *words], cwd=HERE / "scripts", capture_output=True)
    return {"outcome": "error", "findings": []} | json.loads(done.stdout)


def grade(bug, faulty, mended):
    """A bug is named if each finding holds its culprit. A pass of the fault, or blame of anything else, is wrong."""
    is_blamed = [any(re.search(bug["culprit"], change) for change in each["changes"]) for each in faulty["findings"]]
    if faulty["outcome"] == "no_failure" or mended["outcome"] == "found" or not all(is_blamed):
        return "wrong"
    return "named" if is_blamed else "missed"


def in_brief(result):
    changes = [change for each in result["findings"] for change in each["changes"]]
    return f"{result['outcome']} {', '.join(changes[:3]) or result.get('reason') or result.get('error') or ''}"[:300]


def main(parts, sessions):
    bugs = {name: bug for file in sorted(HERE.glob("*.toml")) for name, bug in tomllib.loads(file.read_text()).items()}
    grades = Counter()
    for name, bug in bugs.items():
        if not parts or any(part in name for part in parts):
            began = time.monotonic()
            faulty, mended = (hunt(bug, side, Path(sessions, name, side).absolute()) for side in ("faulty", "mended"))
            grades[mark := grade(bug, faulty, mended)] += 1
            print(f"{mark:<7}{name} ({bug['kind']}, {time.monotonic() - began:.0f} s)")
            print(f"         faulty: {in_brief(faulty)}\n         mended: {in_brief(mended)}", flush=True)
    print(f"{grades['named']} of {grades.total()} named, {grades['missed']} missed, {grades['wrong']} wrong")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--sessions", help="Keep the sessions here.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        main(arguments.parts, arguments.sessions or scratch)
