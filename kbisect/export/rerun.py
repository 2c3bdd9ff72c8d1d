"""The repro of last resort: a script that has kbisect run exactly the finding's changes."""

import dataclasses
from typing import Any

from kbisect import hunts
from kbisect.model.options import options_of
from kbisect.model.result import Finding, Result
from kbisect.model.trial import Status
from kbisect.session.session import Session

# A flaky failure is run often enough to be expected this many times.
_EXPECTED_FAILURES = 7
_SCRIPT = """\
import json
import subprocess
import sys
import tempfile

ARGUMENTS = [
{arguments}
]

for _ in range({runs}):
    with tempfile.TemporaryDirectory() as sessions:
        command = [sys.executable, "-m", "kbisect", {command!r}, "--json", "--sessions", sessions, *ARGUMENTS]
        done = subprocess.run(command, cwd={cwd!r}, stdout=subprocess.PIPE)
    result = json.loads(done.stdout)
    if done.returncode:
        is_alike = {is_alike}
        sys.exit(1 if is_alike else 2)
"""


def rerun_script(session: Session, result: Result, finding: Finding) -> str:
    workload = hunts.located(session)
    rerun = workload.rerun(result.pinned + ([] if finding.kind == "cure" else finding.changes))
    words = [*_options(session.state.options), *_options(workload), *rerun.words]
    rate = finding.failure_rate or 1.0
    kind = session.history.trials[finding.witness or 0].verdict.signature.partition(" in ")[0]
    alike = f'each["status"] == {finding.status.value!r}'
    alike = (
        f'each["signature"].startswith({kind!r})'
        if finding.status in (Status.EXCEPTION, Status.COMPILE_ERROR)
        else alike
    )
    return _SCRIPT.format(
        arguments="\n".join(f"    {word!r}," for word in words),
        command=rerun.command,
        is_alike=f'any({alike} for each in result.get("findings", []))'
        if rerun.command == "run"
        else f"done.returncode == {rerun.failure_code} and len(result) > 2  # and not just an error",
        cwd=workload.cwd,
        runs=1 if rate == 1 else round(_EXPECTED_FAILURES / rate),
    )


def _options(holder: Any) -> list[str]:
    words = []
    for field in dataclasses.fields(holder):
        how, value = options_of(holder).get(field.name), getattr(holder, field.name)
        if how and how.in_repro and value != field.default:
            values = value if isinstance(value, list) else [value]
            switches = {"True": how.flags[0], "False": f"--no-{how.flags[0][2:]}"}
            words += [switches.get(repr(each), f"{how.flags[0]}={each}") for each in values]
    return words
