"""A finding as a script that fails while the bug is there, or as a bug report. Each script is checked by a run."""

import dataclasses
import os
import platform
import re
import shutil
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import kbisect
from kbisect import hunts
from kbisect.engine.parts import ReproContext
from kbisect.errors import UsageError
from kbisect.export.text import one_line, printable, unused_path, write_export
from kbisect.export.wording import finding_facts, finding_text, finding_title, location_lines
from kbisect.instrument import trackers
from kbisect.model import secrets
from kbisect.model.options import options_of
from kbisect.model.places import PACKAGE, booting
from kbisect.model.result import Finding, FindingKind, Result
from kbisect.model.sections import Location
from kbisect.model.trial import Status, Trial
from kbisect.process.jobs import Spec
from kbisect.process.local import LocalRunner
from kbisect.repro.script import Placing, Script, path_literal
from kbisect.session.session import Session

_MOST_SECONDS = 3600
_LAST_LINES = 40
# A flaky failure is run often enough to be expected this many times.
_EXPECTED_FAILURES = 7
_SCRIPT = """\
ARGUMENTS = [
{arguments}
]

for _ in range({runs}):
    with tempfile.TemporaryDirectory() as sessions:
        command = [sys.executable, "-m", "kbisect", {command!r}, "--json", "--sessions", sessions, *ARGUMENTS]
        done = subprocess.run(command, cwd={cwd}, stdout=subprocess.PIPE)
    result = json.loads(done.stdout)
    if {has_failed}:
        is_alike = {is_alike}
        sys.exit(1 if is_alike else 2)
"""


@dataclass
class Repro:
    path: Path
    text: str
    tensors: Path | None
    needs: str
    fails: bool
    output: str


def write_repro(session: Session, result: Result, finding: Finding, path: Path, is_test: bool = False) -> Repro:
    """Writes the leanest script that shows the failure, or else one that runs the finding through kbisect again."""
    refuse_to_overwrite_sources(session, path)
    placing = _placing(session, path)
    if made := write_standalone(session, finding, path, placing, is_test):
        return made
    script = rerun_script(session, result, finding)
    write_export(path, _text_of(script, finding, placing))
    status, output = run_script(path, session.state.options.allow_uploads)
    write_export(path, text := _text_of(script, finding, placing, is_test))
    return Repro(path, text, None, script.needs, status == 1, output)


def write_standalone(
    session: Session, finding: Finding, path: Path, placing: Placing, is_test: bool = False
) -> Repro | None:
    """Writes a repro that needs no kbisect, if any fails. Each is tried beside `path`, since its paths start there."""
    write_export(draft := unused_path(path.with_name(f".{path.stem}-draft.py")), "")

    def run(script: Script) -> tuple[int, str]:
        draft.with_suffix(".tensors.pt").unlink(missing_ok=True)
        _copy_tensors(script.tensors, draft)
        write_export(draft, _text_of(script, finding, placing))
        return run_script(draft, session.state.options.allow_uploads)

    try:
        with closing(_scripts(session, finding)) as scripts:
            for script in scripts:
                status, output = run(script)
                if script.fails_as_it_should(status, output) and not (script.control and run(script.control)[0]):
                    write_export(path, _text_of(script, finding, placing, is_test))
                    # The reader of a bug report has no file of the kernel's to follow.
                    shared = _text_of(replace(script, following=""), finding, placing, is_test)
                    return Repro(path, shared, _copy_tensors(script.tensors, path), script.needs, True, output)
    finally:
        draft.unlink()
        draft.with_suffix(".tensors.pt").unlink(missing_ok=True)
    return None


def _text_of(script: Script, finding: Finding, placing: Placing, is_test: bool = False) -> str:
    """Returns a script's text, under a heading that gives the finding."""
    codes = (
        f"It needs {script.needs}. It exits 1 while the bug is there, 0 once that is mended, and 2 if it cannot run."
    )
    ending = "This test fails until that is mended." if is_test else codes
    lines = [*printable(finding_text(finding)).splitlines(), "", *textwrap.wrap(ending, 116)]
    wrapped = [part for line in lines for part in textwrap.wrap(line, 116, subsequent_indent="    ") or [""]]
    # Not in the first two lines, where Python would take a "coding:" in a name for the file's own.
    heading = "#!/usr/bin/env python\n#\n" + "".join(f"# {line}".rstrip() + "\n" for line in wrapped)
    return f"{heading}\n{script.render_as_test(placing) if is_test else script.render(placing)}"


def _placing(session: Session, script: Path) -> Placing:
    """Returns how a script names files: by relative paths if it lies in the project or in a folder above that."""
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
    if finding.kind == FindingKind.CUMULATIVE or (finding.failure_rate or 1) < 1:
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


def rerun_script(session: Session, result: Result, finding: Finding) -> Script:
    """Returns the repro of last resort, which has kbisect run exactly the finding's changes."""
    workload = hunts.located(session)
    rerun = workload.rerun(result.pinned + ([] if finding.kind == FindingKind.CURE else finding.changes))
    own = ["--shrink=0", *rerun.words[rerun.words.index("--") :]] if finding.check else rerun.words
    words = [*_options(session.state.options), *_options(workload), *own]
    rate = finding.failure_rate or 1.0
    kind = session.history.trials[finding.witness or 0].verdict.signature.partition(" in ")[0]
    is_raised = finding.status in (Status.EXCEPTION, Status.COMPILE_ERROR)
    alike = f'each["signature"].startswith({kind!r})' if is_raised else f'each["status"] == {finding.status.value!r}'
    alike = f'{finding.changes[0]!r} in each["changes"]' if finding.check else alike
    text = _SCRIPT.format(
        arguments="\n".join(f"    {path_literal(word)}," for word in words),
        command=rerun.command,
        is_alike=f'any({alike} for each in result.get("findings", []))'
        if rerun.command == "run"
        else f"done.returncode == {rerun.failure_code} and len(result) > 2  # and not just an error",
        has_failed='result.get("outcome") not in ("no_failure", "inconclusive")'
        if finding.check
        else "done.returncode",
        cwd=workload.cwd and path_literal(workload.cwd),
        runs=1 if rate == 1 else round(_EXPECTED_FAILURES / rate),
    )
    return Script("kbisect and the whole workload", body=[text])


def trial_command(session: Session, trial: Trial) -> str | None:
    """Returns a shell line that runs a trial's changes once more, or None if no command does just what it did."""
    if trial.variant or trial.replayed is not None:
        return None
    workload = hunts.workload_of(session)
    with suppress(UsageError):
        workload = workload.located(session.folder)
    with suppress(LookupError):  # some workloads have none for the baseline
        if rerun := workload.rerun_trial(hunts.planner_of(session).view, trial.on):
            words = ["kbisect", rerun.command, *_options(session.state.options), *_options(workload), *rerun.words]
            line = secrets.as_shell_line(words)
            return f"cd {secrets.as_shell_line([workload.cwd])} && {line}" if workload.cwd else line
    return None


def _options(holder: Any) -> list[str]:
    words = []
    for field in dataclasses.fields(holder):
        how, value = options_of(holder).get(field.name), getattr(holder, field.name)
        if how and how.in_repro and value != field.default:
            values = value if isinstance(value, list) else [value]
            switches = {"True": how.flags[0], "False": f"--no-{how.flags[0][2:]}"}
            words += [switches.get(repr(each), f"{how.flags[0]}={each}") for each in values]
    return words


def bug_report(session: Session, finding: Finding, repro: Repro, location: Location | None) -> str:
    is_its_own = location and (finding.kind != FindingKind.CULPRIT or set(location["changes"]) == set(finding.changes))
    location = location if is_its_own else None
    code = repro.text.partition("\n\n")[2]
    attached = (
        f" Attach {_inline(repro.tensors.name)}, and save this as {_inline(repro.path.name)}." if repro.tensors else ""
    )
    parts = [
        f"# {_title(finding, location)}",
        "\n".join(f"- {_inline(change)}" for change in finding.changes),
        _block("\n".join([*finding_facts(finding), *finding.lines]), "text"),
        *(_located(location) if location else []),
        "## To reproduce",
        f"It needs {repro.needs}.{attached}",
        _block(code, "python"),
        "Its output:" if repro.fails else "It did not show the failure when this report was written:",
        _block("\n".join(repro.output.splitlines()[-_LAST_LINES:]), "text"),
        "## Versions",
        _block(versions(session), "text"),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def versions(session: Session) -> str:
    state = session.state
    known = {
        "Python": state.fingerprint.get("interpreter", {}).get("version")
        or state.fingerprint.get("settings", {}).get("Python", ""),
        "system": f"{platform.system()} {platform.machine()}",
        "device": state.traits.get("device", ""),
        **dict(sorted(state.fingerprint.get("packages", {}).items(), key=lambda each: (each[0] != "torch", each))),
        "kbisect": kbisect.__version__,
    }
    return "\n".join(f"{name} {version}" for name, version in known.items() if version)


def _title(finding: Finding, location: Location | None) -> str:
    if not (location and location["name"]):
        return finding_title(finding)
    return f"torch.compile: {finding.status.words} from {_inline(location['name'])} ({location['kind']})"


def _located(location: Location) -> list[str]:
    def without_folder(named: Any) -> Any:
        source = named["source"]
        return named | {"source": source and source | {"file": os.path.basename(source["file"])}}

    location = without_folder(location) | {"with": list(map(without_folder, location["with"])), "proof": []}
    parts = ["## Where in the compiler", _block("\n".join(location_lines(location)), "text")]
    if lines := location["workaround"]:
        parts += [
            "## Workaround",
            "Before `torch.compile` runs:",
            _block("\n".join(["import torch", *lines]), "python"),
        ]
    return parts


def _fence(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))


def _inline(text: str) -> str:
    fence, space = _fence(text, 1), " " if "`" in text else ""
    return f"{fence}{space}{one_line(text)}{space}{fence}"


def _block(text: str, language: str) -> str:
    return f"{_fence(text, 3)}{language}\n{printable(text).strip()}\n{_fence(text, 3)}"
