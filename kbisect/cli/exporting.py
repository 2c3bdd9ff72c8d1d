"""The commands that turn a session into a file."""

import re
import shlex
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from kbisect.cli.browsing import SessionName
from kbisect.cli.options import Json, Sessions
from kbisect.cli.printing import ask_secrets, print_json, say
from kbisect.errors import UsageError, name_some
from kbisect.export.bug_report import bug_report
from kbisect.export.files import unused_path, write_export
from kbisect.export.repro import refuse_to_overwrite_sources, write_repro
from kbisect.export.text import count, one_line
from kbisect.hunts import current_result
from kbisect.model.options import BUNDLE_MEGABYTES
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
    pytest: Annotated[bool, Option("--pytest", help="Write it as a regression test.")] = False,
    json: Json = False,
    sessions: Sessions = None,
) -> None:
    """Write a script that fails while a finding's bug is there, and check that it does."""
    if format not in ("python", "markdown"):
        raise UsageError(f"--format is python or markdown, not {format!r}.")
    if pytest and format != "python":
        raise UsageError("Give --pytest or --format markdown, not both.")
    ask_secrets(folder := Store(sessions).find(session))
    opened = Session(folder)
    result = current_result(opened)
    if finding > len(result.failures):
        raise UsageError(
            f"{opened.name} has no finding {finding}. `kbisect show {shlex.quote(opened.name)}` prints what it has."
        )
    chosen, is_report = result.failures[finding - 1], format == "markdown"
    name = f"test_{re.sub(r'[^A-Za-z0-9]', '_', opened.name)}" if pytest else f"{opened.name}-repro"
    path = output or unused_path(Path(f"{name}.{'md' if is_report else 'py'}"))
    refuse_to_overwrite_sources(opened, path)
    say("Writing the script, and running it in a fresh interpreter...", error=True)
    script = unused_path(path.with_name(f"{path.stem}{'-repro' * (path.suffix == '.py')}.py")) if is_report else path
    made = write_repro(opened, result, chosen, script, is_test=pytest)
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


def bundle(
    session: SessionName = None,
    output: Destination = None,
    add: Annotated[
        list[Path] | None, Option(metavar="PATH", help="More to put in, such as data that it reads.")
    ] = None,
    max_size: Annotated[
        float, Option(metavar="MB", min=0, help="The most that it may hold, unpacked.")
    ] = BUNDLE_MEGABYTES,
    json: Json = False,
    sessions: Sessions = None,
) -> None:
    """Write a zip for a colleague: the session, your own source files, the report, versions and a repro."""
    from kbisect.export.bundle import write_bundle  # late: no other command needs jinja2

    ask_secrets(folder := Store(sessions).find(session))
    opened = Session(folder)
    say("Writing the bundle, and running its repro...", error=True)
    made = write_bundle(opened, output or unused_path(Path(f"{opened.name}.zip")), add or [], max_size)
    is_as_it_should_be = made.reproduces or not current_result(opened).failures
    if json:
        about = {"files": list(made.files), "bytes": sum(made.files.values()), "max_bytes": int(max_size * 1e6)}
        about |= {"path": str(made.path), "left_out": made.left_out, "reproduces": made.reproduces}
        about["blanked"] = made.blanked
        print_json({"schema_version": SCHEMA_VERSION, "session": opened.name, **about})
    else:
        logs = [name for name in made.files if f"/{opened.name}/logs/" in name]
        for name in (name for name in made.files if name not in logs):
            say((f"{made.files[name]:>12,}  ", "dim"), one_line(name))
        say(
            (f"{sum(map(made.files.__getitem__, logs)):>12,}  ", "dim"),
            f"{count(len(logs), 'log')} of the trials' output",
        )
        for line in made.blanked_lines:
            say((one_line(line), "yellow"))
        if made.left_out:
            say(f"Left out for lack of room: {name_some(made.left_out)}.")
        say(
            f"Wrote {made.path}: {sum(made.files.values()) / 1e6:.2f} MB of at most {max_size:g}. "
            f"`kbisect tui {shlex.quote(str(made.path))}` opens it."
        )
    if not is_as_it_should_be:
        tail = "\n".join(made.output.splitlines()[-8:])
        say(f"Its repro.py does not show the failure. If it lacks a file, give that with --add.\n{tail}", error=True)
    raise Exit(0 if is_as_it_should_be else 3)
