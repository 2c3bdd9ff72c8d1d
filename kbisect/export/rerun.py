"""The repro of last resort: a script that has kbisect run exactly the finding's changes."""

from kbisect.engine import origins
from kbisect.model.result import Finding, Result
from kbisect.session.session import Session

# A flaky failure is run often enough to be expected this many times.
_EXPECTED_FAILURES = 7
_SCRIPT = """\
import subprocess
import sys
import tempfile

ARGUMENTS = [
{arguments}
]

for _ in range({runs}):
    with tempfile.TemporaryDirectory() as sessions:
        command = [sys.executable, "-m", "kbisect", {command!r}, "--sessions", sessions, *ARGUMENTS]
        if status := subprocess.call(command, cwd={cwd!r}):
            sys.exit({status})
"""


def rerun_script(session: Session, result: Result, finding: Finding) -> str:
    source = origins.locate(session)
    changes = result.pinned + ([] if finding.kind == "cure" else finding.changes)
    only = [f"--only={change}" for change in changes or [""]]
    command, status = "run", "status"
    if source["kind"] == "solutions":
        problem, code = source["solutions"][changes[0]]
        command, status, workload = "eval", "status - 1", [f"--problem={problem}", f"--code={code}"]
    elif source["kind"] == "cuda":
        command, workload = "validate", [f"--trials={source['trials']}", *only, *source["targets"]]
        workload += ["--compile-only"] * source["compile_only"]
    elif source["kind"] == "workspace":
        given = [f"--{name.replace('_', '-')}={value}" for name, value in source["model"].items()]
        command, workload = "verify", [*only, f"--workspace={session.state.source['path']}", *given]
    else:
        workload = only + (["--", *source["argv"]] if source["kind"] == "command" else [source["path"]])
    rate = finding.failure_rate or 1.0
    return _SCRIPT.format(
        arguments="\n".join(f"    {word!r}," for word in [*_options(session), *workload]),
        command=command,
        status=status,
        cwd=source["cwd"],
        runs=1 if rate == 1 else round(_EXPECTED_FAILURES / rate),
    )


def _options(session: Session) -> list[str]:
    options, words = session.state.options, []
    valued = ("device", "seed", "timeout", "fail_regex", "metric", "reset", "gpus_per_trial", "oracle", "precision")
    for name in (*valued, "dtype", "memory_limit"):
        words += [f"--{name.replace('_', '-')}={value}"] if (value := getattr(options, name)) is not None else []
    switches = [name for name in ("suites", "strict", "allow_fallback") if getattr(options, name)]
    words += [f"--{name.replace('_', '-')}" for name in switches]
    for option, values in (("flag", options.flags), ("env", options.env), ("arg", options.args)):
        words += [f"--{option}={value}" for value in values]
    return words
