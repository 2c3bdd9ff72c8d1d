"""The command that shows where a run first goes wrong."""

import os
import shlex
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from kbisect import diffing
from kbisect.cli import hunting
from kbisect.cli.options import Dtype, Name, Shared, with_shared
from kbisect.cli.printing import Progress, print_divergence, print_json, say
from kbisect.errors import UsageError
from kbisect.model.result import Outcome
from kbisect.session.store import is_session
from kbisect.workloads.hunt_file.parent import HuntFile
from kbisect.workloads.script.parent import Command


@with_shared
def diff(
    shared: Shared,
    target: Annotated[
        list[str] | None,
        Argument(metavar="[SESSION | HUNT | -- COMMAND...]", help="Default: the latest session."),
    ] = None,
    trial: Annotated[int | None, Option(metavar="N", help="With the changes of this trial on.")] = None,
    only: Annotated[list[str] | None, Option(metavar="ID...", help="With exactly these on.")] = None,
    finding: Annotated[
        int | None, Option(metavar="N", help="Of this finding. Default: the first, or else all on.")
    ] = None,
    steps: Annotated[int | None, Option(metavar="N", help="End a command after N steps. Default: 10.")] = None,
    compile: Annotated[bool, Option("--compile", help="Use torch.compile, although the hunt does not.")] = False,
    dtype: Dtype = None,
    name: Name = None,
) -> None:
    """Show at which step, in which module and in which pass a run first parts from the reference."""
    command, words = hunting.split_command(target or [])
    # An option takes one word, so the further ids of --only arrive among the arguments.
    is_named = bool(words) and not command and (not only or hunting.is_hunt(words[0]) or _is_session(words[0], shared))
    named, further = (words[0], words[1:]) if is_named else (None, words)
    if further and not only:
        raise UsageError(
            f"Give one session or hunt file, or a command after --, as in `kbisect diff -- {shlex.join(words)}`."
        )
    if command or (named and hunting.is_hunt(named) and not _is_session(named, shared)):
        workload = HuntFile.at(named, shared.store) if named else Command(argv=command, cwd=os.getcwd())
        own = {"steps": steps, "compile": compile, "dtype": dtype, "may_lack_changes": True}
        session = hunting.start(workload, shared, name, False, **own)
    elif steps or compile or dtype or name:
        raise UsageError("--steps, --compile, --dtype and --name are for a new session: give a hunt file or a command.")
    else:
        session = hunting.reopen(named, shared, may_follow=False)
    ids = list(filter(None, only + further)) if only else None
    result = diffing.diff(session, Progress(session, shared.verbose), trial, ids, finding)
    if shared.json:
        print_json(result.to_json())
    else:
        print_divergence(result, session.folder)
        if result.outcome == Outcome.STOPPED:
            say(result.reason)
    raise Exit(result.outcome.exit_code)


def _is_session(word: str, shared: Shared) -> bool:
    return is_session(shared.store.root / word) or is_session(Path(word))
