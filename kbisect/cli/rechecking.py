"""The command that says whether a mend has worked."""

import time
from typing import Annotated

from typer import Exit, Option

from kbisect import hunts, rechecking
from kbisect.cli import hunting
from kbisect.cli.browsing import SessionName
from kbisect.cli.options import MovedHunt, Shared, with_shared
from kbisect.cli.printing import Progress, print_result, say
from kbisect.errors import UsageError
from kbisect.session.session import Session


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
    opened = hunting.reopen(session, shared, may_follow=False, moved_to=hunt)
    try:
        if not watch:
            raise Exit(_once(opened, shared))
        watcher = rechecking.SaveWatcher(opened)
        while True:
            try:
                _once(opened, shared)
            except UsageError as error:  # such as a file that was saved halfway through an edit
                say(("error: ", "bold red"), str(error), error=True)
            say(("\nWaiting for a save. Ctrl+C ends it.", "dim"), error=True)
            while not watcher.has_saved():
                time.sleep(rechecking.SECONDS_BETWEEN_LOOKS)
    finally:
        hunts.release(opened)


def _once(session: Session, shared: Shared) -> int:
    result = rechecking.recheck(session, Progress(session, shared.verbose))
    print_result(result, shared.json, session.folder)
    return rechecking.exit_code(result)
