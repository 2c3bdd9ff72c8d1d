"""The commands that turn a session into a file."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from kbisect.cli.browsing import SessionName
from kbisect.cli.options import Json, Sessions
from kbisect.cli.printing import print_json, say
from kbisect.errors import UsageError
from kbisect.export.bug_report import bug_report
from kbisect.export.files import unused_path, write_export
from kbisect.export.repro import refuse_to_overwrite_sources, write_repro
from kbisect.hunts import current_result
from kbisect.model.result import SCHEMA_VERSION
from kbisect.session.session import Session
from kbisect.session.store import Store

Destination = Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Default: named after the session.")]


def report(
    session: SessionName = None, output: Destination = None, json: Json = False, sessions: Sessions = None
) -> None:
    """Write a session as one self-contained HTML page."""
    from kbisect.export.report import render_report  # late: no other command needs jinja2

    opened = Session(Store(sessions).find(session))
    path = output or unused_path(Path(f"{opened.name}.html"))
    refuse_to_overwrite_sources(opened, path)
    write_export(path, render_report(opened))
    if json:
        print_json({"schema_version": SCHEMA_VERSION, "session": opened.name, "path": str(path)})
    else:
        say(f"Wrote {path}.")


def repro(
    session: SessionName = None,
    output: Destination = None,
    finding: Annotated[int, Option(metavar="N", min=1, help="Which finding, counting from 1.")] = 1,
    format: Annotated[
        str, Option(metavar="python|markdown", help="markdown: a bug report, and the script.")
    ] = "python",
    json: Json = False,
    sessions: Sessions = None,
) -> None:
    """Write a script that fails while a finding's bug is there, and check that it does."""
    if format not in ("python", "markdown"):
        raise UsageError(f"--format is python or markdown, not {format!r}.")
    opened = Session(Store(sessions).find(session))
    result = current_result(opened)
    if finding > len(result.failures):
        raise UsageError(f"{opened.name} has no finding {finding}. `kbisect show {opened.name}` prints what it has.")
    chosen, is_report = result.failures[finding - 1], format == "markdown"
    path = output or unused_path(Path(f"{opened.name}-repro.{'md' if is_report else 'py'}"))
    refuse_to_overwrite_sources(opened, path)
    say("Writing the script, and running it in a fresh interpreter...", error=True)
    script = unused_path(path.with_name(f"{path.stem}{'-repro' * (path.suffix == '.py')}.py")) if is_report else path
    made = write_repro(opened, result, chosen, script)
    if is_report:
        write_export(path, bug_report(opened, chosen, made, result.location))
    files = list(dict.fromkeys(str(each) for each in (path, made.path, made.tensors) if each))
    if json:
        about = {"path": str(path), "files": files, "needs": made.needs, "reproduces": made.fails}
        print_json({"schema_version": SCHEMA_VERSION, "session": opened.name, **about})
    elif made.fails:
        say(f"Wrote {' and '.join(files)}. It fails, as it should, and needs {made.needs}.")
    else:
        say(f"Wrote {' and '.join(files)}. It does not show the failure now: has that been mended?")
    raise Exit(0 if made.fails else 3)
