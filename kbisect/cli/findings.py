"""The commands for after the finding: diff, recheck, debug, repro, report and bundle."""

import os
import re
import shlex
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

from kbisect import debugging, followups, hunts
from kbisect.cli.hunts import is_hunt, reopen, start
from kbisect.cli.options import Dtype, Json, MovedHunt, Name, SessionName, Sessions, Shared, flag, with_shared
from kbisect.cli.output import ProgressPrinter, ask_secrets, print_divergence, print_json, print_result, say
from kbisect.errors import UsageError, name_some
from kbisect.export.repro import bug_report, refuse_to_overwrite_sources, write_repro
from kbisect.export.text import count, one_line, unused_path, write_export
from kbisect.model.options import BUNDLE_MEGABYTES
from kbisect.model.result import Outcome
from kbisect.session.session import Session
from kbisect.session.store import Store, is_session
from kbisect.workloads.hunt_file.parent import HuntFile
from kbisect.workloads.script.parent import Command

Destination = Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Default: named after the session.")]


@with_shared
def diff(
    shared: Shared,
    context: Context,
    target: Annotated[
        list[str] | None,
        Argument(metavar="[SESSION | HUNT | -- COMMAND...]", help="Default: the latest session."),
    ] = None,
    trial: Annotated[int | None, flag("N", "With the changes of this trial on.")] = None,
    only: Annotated[list[str] | None, flag("ID...", "With exactly these on.")] = None,
    finding: Annotated[int | None, flag("N", "Of this finding. Default: the first, or else all on.")] = None,
    steps: Annotated[int | None, flag("N", "End a command after N steps. Default: 10.")] = None,
    compile: Annotated[bool, Option("--compile", help="Use torch.compile, although the hunt does not.")] = False,
    dtype: Dtype = None,
    name: Name = None,
) -> None:
    """Show at which step, in which module and in which pass a run first parts from the reference."""
    command, words = context.obj or [], target or []
    # An option takes one word, so the further ids of --only arrive among the arguments.
    is_named = bool(words) and not command and (not only or is_hunt(words[0]) or _is_session(words[0], shared))
    named, further = (words[0], words[1:]) if is_named else (None, words)
    if further and not only:
        raise UsageError(
            f"Give one session or hunt file, or a command after --, as in `kbisect diff -- {shlex.join(words)}`."
        )
    if command or (named and is_hunt(named) and not _is_session(named, shared)):
        workload = HuntFile.at(named, shared.store) if named else Command(argv=command, cwd=os.getcwd())
        own = {"steps": steps, "compile": compile, "dtype": dtype, "may_lack_changes": True}
        session = start(workload, shared, name, False, **own)
    elif steps or compile or dtype or name:
        raise UsageError("--steps, --compile, --dtype and --name are for a new session: give a hunt file or a command.")
    else:
        session = reopen(named, shared, may_follow=False)
    ids = list(filter(None, only + further)) if only else None
    result = followups.diff(session, ProgressPrinter(session, shared.verbose), trial, ids, finding)
    if shared.json:
        print_json(result.to_json())
    else:
        print_divergence(result, session.folder)
        if result.outcome == Outcome.STOPPED:
            say(result.reason)
    raise Exit(result.outcome.exit_code)


def _is_session(word: str, shared: Shared) -> bool:
    return is_session(shared.store.root / word) or is_session(Path(word))


@with_shared
def recheck(
    shared: Shared,
    session: SessionName = None,
    watch: Annotated[bool, Option("--watch", help="Do it again each time that a source file is saved.")] = False,
    hunt: MovedHunt = None,
) -> None:
    """Run each finding against today's sources, and say whether it is fixed."""
    if watch and shared.json:
        raise UsageError("--json prints one document, and --watch never ends. Give one of them.")
    opened = reopen(session, shared, may_follow=False, moved_to=hunt)
    try:
        if not watch:
            raise Exit(_recheck_once(opened, shared))
        watcher = followups.SaveWatcher(opened)
        while True:
            try:
                _recheck_once(opened, shared)
            except UsageError as error:  # such as a file that was saved halfway through an edit
                say(("error: ", "bold red"), str(error), error=True)
            say(("\nWaiting for a save. Ctrl+C ends it.", "dim"), error=True)
            while not watcher.has_saved():
                time.sleep(followups.SECONDS_BETWEEN_LOOKS)
    finally:
        hunts.release(opened)


def _recheck_once(session: Session, shared: Shared) -> int:
    result = followups.recheck(session, ProgressPrinter(session, shared.verbose))
    print_result(result, shared.json, session.folder)
    return followups.exit_code(result)


def debug(
    session: SessionName = None,
    finding: Annotated[int, Option(metavar="N", min=1, help="Which finding, counting from 1.")] = 1,
    real: Annotated[bool, Option("--real", help="Stop at the model's real call, and not at the smallest.")] = False,
    pdb: Annotated[bool, Option("--pdb", help="Step into the kernel with pdb first.")] = False,
    json: Json = False,
    sessions: Sessions = None,
) -> None:
    """Open a Python prompt at the call that fails, with its inputs, both results and both functions."""
    ask_secrets(folder := Store(sessions).find(session))
    opened = Session(folder)
    chosen = hunts.current_result(opened).failure(finding)
    say("Catching the call that fails...", error=True)
    about = debugging.debug(opened, chosen, real, pdb, output=2 if json else None)
    if json:
        print_json({"session": opened.name, **about})
    raise Exit(3 if about["status"] else 0)


def report(
    session: SessionName = None, output: Destination = None, json: Json = False, sessions: Sessions = None
) -> None:
    """Write a session as one self-contained HTML page."""
    from kbisect.export.report import render_report  # late: it imports jinja2, which most commands do not need

    opened = Session(Store(sessions).find(session))
    path = output or unused_path(Path(f"{opened.name}.html"))
    refuse_to_overwrite_sources(opened, path)
    write_export(path, render_report(opened))
    if json:
        print_json({"session": opened.name, "path": str(path)})
    else:
        say(f"Wrote {path}.")


def repro(
    session: SessionName = None,
    output: Destination = None,
    finding: Annotated[int, Option(metavar="N", min=1, help="Which finding, counting from 1.")] = 1,
    format: Annotated[str, flag("python|markdown", "markdown: a bug report, and the script.")] = "python",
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
    result = hunts.current_result(opened)
    chosen, is_report = result.failure(finding), format == "markdown"
    name = f"test_{re.sub(r'[^A-Za-z0-9]', '_', opened.name)}" if pytest else f"{opened.name}-repro"
    path = output or unused_path(Path(f"{name}.{'md' if is_report else 'py'}"))
    refuse_to_overwrite_sources(opened, path)
    say("Writing the script, and running it in a fresh interpreter...", error=True)
    script = path
    if is_report:  # the script lies beside the report
        script = unused_path(path.with_name(f"{path.stem}-repro.py" if path.suffix == ".py" else f"{path.stem}.py"))
    made = write_repro(opened, result, chosen, script, is_test=pytest)
    if is_report:
        write_export(path, bug_report(opened, chosen, made, result.location))
    files = list(dict.fromkeys(str(each) for each in (path, made.path, made.tensors) if each))
    if json:
        about = {"path": str(path), "files": files, "needs": made.needs, "reproduces": made.fails}
        print_json({"session": opened.name, **about})
    elif made.fails:
        say(f"Wrote {' and '.join(files)}. It fails, as it should, and needs {made.needs}.")
    else:
        say(f"Wrote {' and '.join(files)}. It does not show the failure now: has that been mended?")
    raise Exit(0 if made.fails else 3)


def bundle(
    session: SessionName = None,
    output: Destination = None,
    add: Annotated[list[Path] | None, flag("PATH", "More to put in, such as data that it reads.")] = None,
    max_size: Annotated[
        float, Option(metavar="MB", min=0, help="The most that it may hold, unpacked.")
    ] = BUNDLE_MEGABYTES,
    json: Json = False,
    sessions: Sessions = None,
) -> None:
    """Write a zip for a colleague: the session, your own source files, the report, versions and a repro."""
    from kbisect.export.bundle import write_bundle  # late: it imports jinja2, which most commands do not need

    ask_secrets(folder := Store(sessions).find(session))
    opened = Session(folder)
    say("Writing the bundle, and running its repro...", error=True)
    made = write_bundle(opened, output or unused_path(Path(f"{opened.name}.zip")), add or [], max_size)
    is_as_it_should_be = made.reproduces or not hunts.current_result(opened).failures
    total = sum(made.files.values())
    if json:
        about = {"files": list(made.files), "bytes": total, "max_bytes": int(max_size * 1e6), "path": str(made.path)}
        about |= {"left_out": made.left_out, "reproduces": made.reproduces, "blanked": made.blanked}
        print_json({"session": opened.name, **about})
    else:
        logs = {name: size for name, size in made.files.items() if f"/{opened.name}/logs/" in name}
        for name, size in made.files.items():
            if name not in logs:
                say((f"{size:>12,}  ", "dim"), one_line(name))
        say((f"{sum(logs.values()):>12,}  ", "dim"), f"{count(len(logs), 'log')} of the trials' output")
        for line in made.blanked_lines:
            say((one_line(line), "yellow"))
        if made.left_out:
            say(f"Left out for lack of room: {name_some(made.left_out)}.")
        say(
            f"Wrote {made.path}: {total / 1e6:.2f} MB of at most {max_size:g}. "
            f"`kbisect tui {shlex.quote(str(made.path))}` opens it."
        )
    if not is_as_it_should_be:
        tail = "\n".join(made.output.splitlines()[-8:])
        say(f"Its repro.py does not show the failure. If it lacks a file, give that with --add.\n{tail}", error=True)
    raise Exit(0 if is_as_it_should_be else 3)
