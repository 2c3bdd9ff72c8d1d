"""A finding as a script that fails while the bug is there."""

import os
import subprocess
import sys
from pathlib import Path

from kbisect.engine import origins
from kbisect.errors import UsageError
from kbisect.export.files import write_export
from kbisect.export.wording import finding_text, printable
from kbisect.hunt.places import PACKAGE
from kbisect.hunt.result import Finding, Result
from kbisect.session.session import Session

# A flaky failure is run often enough to be expected this many times.
_EXPECTED_FAILURES = 7
_SCRIPT = """\
{comment}
#
# Exits 1 while the bug is there and 0 once it is mended.

import subprocess
import sys
import tempfile

ARGUMENTS = [
{arguments}
]

for _ in range({runs}):
    with tempfile.TemporaryDirectory() as sessions:
        command = [sys.executable, "-m", "kbisect", "run", "--sessions", sessions, *ARGUMENTS]
        if status := subprocess.call(command, cwd={cwd!r}):
            sys.exit(status)
"""


def write_repro(session: Session, result: Result, finding: Finding, path: Path) -> None:
    source = origins.locate(session)
    if path.resolve() == Path(source["path"]).resolve():
        raise UsageError(f"{path} is the hunt's own file. Name another.")
    changes = result.pinned + ([] if finding.kind == "cure" else finding.changes)
    workload = ["--", *source["argv"]] if source["kind"] == "command" else [source["path"]]
    rate = finding.failure_rate or 1.0
    script = _SCRIPT.format(
        comment="\n".join(f"# {line}" for line in printable(finding_text(finding)).splitlines()),
        arguments="\n".join(f"    {word!r}," for word in [*_options(session, changes), *workload]),
        cwd=source["cwd"],
        runs=1 if rate == 1 else round(_EXPECTED_FAILURES / rate),
    )
    write_export(path, script)


def _options(session: Session, changes: list[str]) -> list[str]:
    options = session.state.options
    words = [f"--only={change}" for change in changes or [""]]
    for name in ("device", "seed", "timeout", "fail_regex", "metric", "reset", "gpus_per_trial", "oracle", "precision"):
        words += [f"--{name.replace('_', '-')}={value}"] if (value := getattr(options, name)) is not None else []
    words += [
        f"--{name.replace('_', '-')}" for name in ("suites", "strict", "allow_fallback") if getattr(options, name)
    ]
    for option, values in (("flag", options.flags), ("env", options.env), ("arg", options.args)):
        words += [f"--{option}={value}" for value in values]
    return words


def reproduces(path: Path) -> bool:
    """Whether the script fails, as it should, in a fresh interpreter."""
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(PACKAGE.parent)]))
    environment = os.environ | {"PYTHONPATH": search_path}
    run = subprocess.run([sys.executable, path], env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    return run.returncode == 1 and run.stdout.startswith(b"Found")
