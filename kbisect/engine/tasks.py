"""A request of the search, as a task for a runner."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from kbisect.analyses.shrink.parent import call_key
from kbisect.bits import members
from kbisect.engine import variants
from kbisect.model.options import Options
from kbisect.model.plain import to_plain
from kbisect.process.task import Limit, Task
from kbisect.search.model import Request
from kbisect.session.session import Session
from kbisect.wire import Message


def call_path(scratch: Path, capture: Request) -> Path:
    return scratch / f"call-{call_key(capture)}"


def options_for_workers(options: Options) -> Message:
    """They go with every job. A worker needs the names in the exact sets, and not thousands of sets."""
    names = list(dict.fromkeys(typed for exact in options.only for typed in exact))
    plain: Message = to_plain(replace(options, only=[names] if options.only else []))
    return plain


def task_for(
    session: Session, request: Request, scratch: Path, limit: Limit, on_output: Callable[[bytes], None]
) -> Task:
    state = session.state
    changes = [state.changes[index] for index in members(request.on)]
    rank = {change: place for place, change in enumerate(state.traits.get("variables", []))}
    variables = sorted((change for change in changes if change.kind == "env"), key=lambda change: rank[change.id])
    environment = {change.target: change.value for change in variables}
    job: Message = {
        "do": "trial",
        "on": [change.id for change in changes],
        "untouched": {name: os.environ.get(name) for name in environment},
        "plans": state.traits.get("plans", {}),
        "stage": "",
        **variants.job_fields(request.variant),
    }
    if job["do"] == "capture":
        job |= {"call": str(call_path(scratch, request)), "swaps": [change.id for change in changes if change.is_swap]}
    if state.source["kind"] != "command":
        return Task(job, limit, on_output, environment, request.clean)
    # A command starts its own interpreter anyway, so its variables need no template of their own.
    job |= {"environment": environment, "variables": list(environment)}
    if not session.history.trials:
        job["leave_alone"] = [session.folder.parent.stat().st_ino, *_own_streams()]
    return Task(job, limit, on_output, clean=request.clean)


def _own_streams() -> list[int]:
    """The inodes of kbisect's own output, which may have been sent to a file beside the command."""
    inodes = []
    for descriptor in (1, 2):
        with suppress(OSError):
            inodes.append(os.fstat(descriptor).st_ino)
    return inodes
