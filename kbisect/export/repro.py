"""A finding as a script that fails while the bug is there. Each is run in a fresh interpreter before it is written."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path

from kbisect import hunts
from kbisect.engine.repros import ReproContext
from kbisect.errors import UsageError
from kbisect.export.files import write_export
from kbisect.export.rerun import rerun_script
from kbisect.export.wording import finding_text, printable
from kbisect.model import secrets
from kbisect.model.places import PACKAGE
from kbisect.model.result import Finding, Result
from kbisect.model.scripts import Script
from kbisect.model.signature import scrub
from kbisect.model.trial import Status
from kbisect.process.jobs import Spec
from kbisect.process.local import LocalRunner
from kbisect.session.session import Session

_MOST_SECONDS = 3600


@dataclass
class Repro:
    path: Path
    text: str
    tensors: Path | None
    needs: str
    fails: bool
    output: str


def write_repro(session: Session, result: Result, finding: Finding, path: Path) -> Repro:
    """The leanest script that shows the failure. Failing that, one that runs the finding through kbisect again."""
    refuse_to_overwrite_sources(session, path)
    with closing(_scripts(session, finding)) as scripts:
        for script in scripts:
            text = _heading(finding, script.needs) + script.text
            status, output = _run(text, script.tensors)
            if _fails_as_it_should(script, status, output) and not (script.control and _run(script.control, None)[0]):
                write_export(path, text)
                return Repro(path, text, _copy_tensors(script.tensors, path), script.needs, True, output)
    needs = "kbisect and the whole workload"
    text = _heading(finding, needs) + rerun_script(session, result, finding)
    write_export(path, text)
    status, output = _run(text, None)
    return Repro(path, text, None, needs, status == 1 and "(session " in output, output)


def refuse_to_overwrite_sources(session: Session, path: Path) -> None:
    workload = hunts.workload_of(session)
    with suppress(UsageError):  # a report needs none of them
        workload = hunts.located(session)
    files = [*workload.files, *(workload.folder / name for name in session.state.fingerprint.get("files", {}))]
    if path.resolve() in map(Path.resolve, files):
        raise UsageError(f"{path} is one of the hunt's own files. Name another.")


def _scripts(session: Session, finding: Finding) -> Generator[Script, None, None]:
    if finding.kind == "cumulative" or (finding.failure_rate or 1) < 1:
        return
    planner, workload = hunts.planner_of(session), hunts.located(session)
    with closing(LocalRunner(Spec.of(workload, session.state.options, planner.view.traits))) as runner:
        for part in (*planner.analyses, workload):
            yield from part.repro_scripts(ReproContext(planner.view, planner.plan(), finding, runner))


def _heading(finding: Finding, needs: str) -> str:
    lines = printable(finding_text(finding)).splitlines()
    lines += ["", f"It needs {needs}. It fails while the bug is there, and exits 0 once that is mended."]
    # Not in the first two lines, where Python would take a "coding:" in a name for the file's own.
    wrapped = [part for line in lines for part in textwrap.wrap(line, 116, subsequent_indent="    ") or [""]]
    return "#!/usr/bin/env python\n#\n" + "".join(f"# {line}".rstrip() + "\n" for line in wrapped) + "\n"


def _copy_tensors(tensors: str | None, script: Path) -> Path | None:
    try:
        return Path(shutil.copyfile(tensors, script.with_suffix(".tensors.pt"))) if tensors else None
    except OSError as error:
        raise UsageError(f"Cannot write {error.filename}: {error.strerror}.") from error


def _run(text: str, tensors: str | None) -> tuple[int, str]:
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(PACKAGE.parent)]))
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "kbisect-repro.py")
        script.write_text(secrets.hidden(text), encoding="utf-8", errors="backslashreplace")
        if tensors:
            script.with_suffix(".tensors.pt").symlink_to(tensors)
        caches = {f"{tool}_CACHE_DIR": os.path.join(folder, tool) for tool in ("TORCHINDUCTOR", "TRITON")}
        # A file, not a pipe, which a daemon of the workload's could hold open.
        with open(Path(folder, "output"), "w+", errors="backslashreplace") as output:
            try:
                status = subprocess.run(
                    [sys.executable, "-X", "faulthandler", script],
                    env=os.environ | caches | {"PYTHONPATH": search_path},
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    timeout=_MOST_SECONDS,
                ).returncode
            except subprocess.TimeoutExpired:
                return 0, ""
            output.seek(0)
            return status, output.read().replace(str(script), "repro.py")


def _fails_as_it_should(script: Script, status: int, output: str) -> bool:
    """A script that fails for another reason, such as a missing import, would never come to pass."""
    if script.status in (Status.WRONG_RESULT, Status.WRONG_GRADIENT):
        return status == 1 and "\nWrong: " in f"\n{output}"
    if script.status == Status.TIMEOUT:
        return status == 1 and "Timeout (" in output
    if script.status == Status.CRASH:
        return status < 0 or (status > 0 and "Traceback (most" not in output and "Wrong: " not in output)
    if bare := re.match(r"\w+ at `(.*)` in ", script.detail):  # no message, so its line must show
        return status == 1 and bare[1] in "\n".join(output.splitlines()[-4:])
    name, _, message = script.detail.partition(": ")
    lines = [scrub(line) for line in output.splitlines()]
    if "illegal" in message:
        return status != 0 and "illegal" in output
    return status == 1 and name.partition(" ")[0] in output and any(scrub(message)[:60] in line for line in lines)
