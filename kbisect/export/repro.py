"""A finding as a script that fails while the bug is there. Each is run in a fresh interpreter before it is written."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from kbisect import hunts
from kbisect.engine.repros import ReproContext
from kbisect.errors import UsageError
from kbisect.export.files import unused_path, write_export
from kbisect.export.finishing import Placing, as_a_test, heading, with_exit_codes, with_relative_paths
from kbisect.export.rerun import rerun_script
from kbisect.instrument import trackers
from kbisect.model import secrets
from kbisect.model.places import PACKAGE, booting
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


def write_repro(session: Session, result: Result, finding: Finding, path: Path, is_test: bool = False) -> Repro:
    """The leanest script that shows the failure. Failing that, one that runs the finding through kbisect again."""
    refuse_to_overwrite_sources(session, path)
    placing = _placing(session, path)
    if made := write_standalone(session, finding, path, placing, is_test):
        return made
    script = Script(rerun_script(session, result, finding), "kbisect and the whole workload")
    text = _finished(script, finding, placing, is_test=False)
    write_export(path, text)
    status, output = run_script(path, session.state.options.allow_uploads)
    write_export(path, text := _finished(script, finding, placing, is_test))
    return Repro(path, text, None, script.needs, status == 1, output)


def write_standalone(
    session: Session, finding: Finding, path: Path, placing: Placing, is_test: bool = False
) -> Repro | None:
    """One that needs no kbisect. Each is tried where it is to lie, since its paths start there."""
    write_export(draft := unused_path(path.with_name(f".{path.stem}-draft.py")), "")
    try:
        with closing(_scripts(session, finding)) as scripts:
            for script in scripts:
                if (output := _try(script, finding, draft, placing, session.state.options.allow_uploads)) is not None:
                    write_export(path, text := _finished(script, finding, placing, is_test))
                    shared = _finished(_without_following(script), finding, placing, is_test=False)
                    return Repro(
                        path,
                        shared if not is_test else text,
                        _copy_tensors(script.tensors, path),
                        script.needs,
                        True,
                        output,
                    )
    finally:
        draft.unlink()
        draft.with_suffix(".tensors.pt").unlink(missing_ok=True)
    return None


def _try(script: Script, finding: Finding, draft: Path, placing: Placing, allow_uploads: bool) -> str | None:
    """Its output, if it fails as it should."""
    draft.with_suffix(".tensors.pt").unlink(missing_ok=True)
    _copy_tensors(script.tensors, draft)
    write_export(draft, _finished(script, finding, placing, is_test=False))
    status, output = run_script(draft, allow_uploads)
    if not _fails_as_it_should(script, status, output):
        return None
    if script.control:
        write_export(draft, script.control)
    return None if script.control and run_script(draft, allow_uploads)[0] else output


def _finished(script: Script, finding: Finding, placing: Placing, is_test: bool) -> str:
    text = with_relative_paths(script.as_test if is_test and script.as_test else with_exit_codes(script), placing)
    if is_test:
        return heading(finding, "This test fails until that is mended.") + (text if script.as_test else as_a_test(text))
    codes = "It exits 1 while the bug is there, 0 once that is mended, and 2 if it cannot run."
    return heading(finding, f"It needs {script.needs}. {codes}") + text


def _without_following(script: Script) -> Script:
    """For a bug report, whose reader has no such file."""
    if not script.following:
        return script
    text = script.text.replace(f"{script.following}\n\n\n", "")
    for line, use in (
        ("import ast", "ast."),
        ("import re", " re."),
        ("import zlib", "zlib."),
        ("from pathlib import Path", "Path("),
    ):
        text = text if use in text else text.replace(f"{line}\n", "", 1)
    return replace(script, text=text)


def _placing(session: Session, script: Path) -> Placing:
    """Relative where the script lies within the project, or just round it."""
    project, folder = hunts.located(session).folder.resolve(), script.resolve().parent
    is_near = folder.is_relative_to(project) or project.is_relative_to(folder)
    root = min(project, folder, key=lambda each: len(each.parts))
    return lambda path: (
        os.path.relpath(path, folder) if is_near and root != root.parent and Path(path).is_relative_to(root) else None
    )


def refuse_to_overwrite_sources(session: Session, path: Path) -> None:
    if path.resolve() in map(Path.resolve, hunts.source_files(session)):
        raise UsageError(f"{path} is one of the hunt's own files. Name another.")


def _scripts(session: Session, finding: Finding) -> Generator[Script, None, None]:
    if finding.kind == "cumulative" or (finding.failure_rate or 1) < 1:
        return
    planner, workload = hunts.planner_of(session), hunts.located(session)
    with closing(LocalRunner(Spec.of(workload, session.state.options, planner.view.traits))) as runner:
        for part in (*planner.analyses, workload):
            yield from part.repro_scripts(ReproContext(planner.view, planner.plan(), finding, runner))


def _copy_tensors(tensors: str | None, script: Path) -> Path | None:
    try:
        return Path(shutil.copyfile(tensors, script.with_suffix(".tensors.pt"))) if tensors else None
    except OSError as error:
        raise UsageError(f"Cannot write {error.filename}: {error.strerror}.") from error


def run_script(script: Path, allow_uploads: bool) -> tuple[int, str]:
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(PACKAGE.parent)]))
    with tempfile.TemporaryDirectory() as folder:
        caches = {f"{tool}_CACHE_DIR": os.path.join(folder, tool) for tool in ("TORCHINDUCTOR", "TRITON")}
        environment = os.environ | secrets.given() | caches | {"PYTHONPATH": search_path}
        environment = environment if allow_uploads else booting(trackers.switched_off(environment, folder))
        # A file, not a pipe, which a daemon of the workload's could hold open.
        with open(Path(folder, "output"), "w+", errors="backslashreplace") as output:
            try:
                status = subprocess.run(
                    [sys.executable, "-X", "faulthandler", "-B", script.absolute()],
                    env=environment,
                    cwd=folder,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    timeout=_MOST_SECONDS,
                ).returncode
            except subprocess.TimeoutExpired:
                return 0, ""
            output.seek(0)
            return status, output.read().replace(str(script.absolute()), "repro.py")


def _fails_as_it_should(script: Script, status: int, output: str) -> bool:
    """A script that fails for another reason, such as a missing import, would never come to pass."""
    if script.status in (Status.WRONG_RESULT, Status.WRONG_GRADIENT):
        return status == 1 and ("AssertionError: " if script.marker else "\nWrong: ") in f"\n{output}"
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
