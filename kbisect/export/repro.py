"""A finding as a script that fails while the bug is there."""

import os
import subprocess
import sys
from pathlib import Path
from pprint import pformat

from kbisect.engine import origins
from kbisect.errors import UsageError
from kbisect.export.files import write_export
from kbisect.export.wording import finding_text, printable
from kbisect.hunt.places import PACKAGE
from kbisect.hunt.plain import to_plain
from kbisect.hunt.result import Finding, Result
from kbisect.session.session import Session

# A flaky failure is run often enough to show itself with about this many times its expected count of one.
_RUNS_PER_FAILURE = 7
_SCRIPT = """\
{comment}
#
# Exits 1 while the bug is there and 0 once it is mended.

import os
import sys
import tempfile

import kbisect

HUNT = {hunt!r}
CHANGES = {changes}
OPTIONS = {options}

os.chdir({cwd!r})
for _ in range({runs}):
    with tempfile.TemporaryDirectory() as sessions:
        result = kbisect.run(HUNT, only=[CHANGES], sessions=sessions, **OPTIONS)
    if result.exit_code:
        print(result.findings[0].detail if result.findings else result.reason)
        sys.exit(result.exit_code)
print("It passes.")
"""


def write_repro(session: Session, result: Result, finding: Finding, path: Path) -> None:
    source = origins.locate(session)
    if path.resolve() == Path(source["path"]).resolve():
        raise UsageError(f"{path} is the hunt file itself. Name another file.")
    options = {
        name: value
        for name, value in to_plain(session.state.options).items()
        if name in ("device", "seed", "timeout", "flags", "env")
    }
    rate = finding.failure_rate or 1.0
    script = _SCRIPT.format(
        comment="\n".join(f"# {line}" for line in printable(finding_text(finding)).splitlines()),
        hunt=source["path"],
        changes=pformat(result.pinned + ([] if finding.kind == "cure" else finding.changes)),
        options=pformat(options),
        cwd=source["cwd"] or ".",
        runs=1 if rate == 1 else round(_RUNS_PER_FAILURE / rate),
    )
    write_export(path, script)


def reproduces(path: Path) -> bool:
    """Whether the script fails, as it should, in a fresh interpreter."""
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(PACKAGE.parent)]))
    run = subprocess.run(
        [sys.executable, path],
        env=os.environ | {"PYTHONPATH": search_path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
    )
    return run.returncode == 1 and b"Traceback" not in run.stderr
