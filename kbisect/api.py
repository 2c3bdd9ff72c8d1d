"""The Python API: kbisect's commands as functions."""

import inspect
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kbisect.model.assignments import read_configurations, read_flags
from kbisect.model.options import BUNDLE_MEGABYTES, as_words, fuzz_settings
from kbisect.model.result import Result

if TYPE_CHECKING:
    from kbisect.engine.parts import Workload
    from kbisect.session.store import Store

PathLike = str | os.PathLike[str]


def run(
    path: PathLike | list[str], *, name: str | None = None, sessions: PathLike | None = None, **options: Any
) -> Result:
    """Run the hunt in the file at `path`, or a command given as a list, as `kbisect run` does.

    The options are that command's, with underscores.

    Raises `UsageError` for bad input.
    """
    if flags_from := options.pop("flags_from", None):
        options["flags"] = [*read_flags(flags_from), *as_words(options.get("flags", []))]
    if replay := options.pop("replay", None):
        options["only"] = read_configurations(replay)
    # Late, because every worker and hunt file imports this package, and none of them needs the engine.
    from kbisect import hunts
    from kbisect.session.store import Store

    store = Store(sessions)
    return hunts.hunt_to_the_end(hunts.start_session(_workload(path, store), options, store, name), lambda _: None)


def monitor(
    command: list[str], *, stop: bool = False, name: str | None = None, sessions: PathLike | None = None, **options: Any
) -> Result:
    """Run a real job once, whole, as `kbisect monitor` does. See the result's `alarms` and `monitored`."""
    from kbisect import monitoring
    from kbisect.session.store import Store

    session = monitoring.start(list(map(str, command)), options, Store(sessions), name)
    return monitoring.watch(session, stop, lambda _: None)


def diff(
    target: PathLike | list[str] | None = None,
    *,
    trial: int | None = None,
    only: list[str] | None = None,
    finding: int | None = None,
    name: str | None = None,
    sessions: PathLike | None = None,
    **options: Any,
) -> Result:
    """Compare a session's finding, a hunt file or a command with its reference, as `kbisect diff` does.

    See the result's `first_divergence` and `divergence`.
    """
    from kbisect import followups, hunts
    from kbisect.session.store import Store

    store = Store(sessions)
    if isinstance(target, list) or (target is not None and os.path.isfile(target)):
        session = hunts.start_session(_workload(target, store), options | {"may_lack_changes": True}, store, name)
    else:
        session = hunts.reopen(store.find(target), options, may_follow=False)
    return followups.diff(session, lambda _: None, trial, only, finding)


def recheck(session: PathLike | None = None, *, sessions: PathLike | None = None, **options: Any) -> Result:
    """Run each finding against today's sources, as `kbisect recheck` does. See each finding's `now`."""
    from kbisect import followups, hunts
    from kbisect.session.store import Store

    folder = Store(sessions).find(session)
    with hunts.reopen(folder, options, may_follow=False) as opened:
        return followups.recheck(opened, lambda _: None)


def debug(
    session: PathLike | None = None,
    *,
    finding: int = 1,
    real: bool = False,
    pdb: bool = False,
    sessions: PathLike | None = None,
) -> None:
    """Open a Python prompt at a finding's failing call, as `kbisect debug` does. It returns when you leave that."""
    from kbisect import debugging, hunts
    from kbisect.session.session import Session
    from kbisect.session.store import Store

    opened = Session(Store(sessions).find(session))
    debugging.debug(opened, hunts.current_result(opened).failure(finding), real, pdb)


def bundle(
    session: PathLike | None = None,
    output: PathLike | None = None,
    *,
    add: Sequence[PathLike] = (),
    max_size: float = BUNDLE_MEGABYTES,
    sessions: PathLike | None = None,
) -> Path:
    """Write a zip for a colleague, as `kbisect bundle` does, and return its path. `max_size` is in megabytes."""
    from kbisect.export.bundle import write_bundle
    from kbisect.export.text import unused_path
    from kbisect.session.session import Session
    from kbisect.session.store import Store

    opened = Session(Store(sessions).find(session))
    path = Path(output) if output else unused_path(Path(f"{opened.name}.zip"))
    return write_bundle(opened, path, list(map(Path, add)), max_size).path


def locate(path: PathLike | list[str], **options: Any) -> Result:
    """Find where in torch.compile a failure arises, as `kbisect run --locate` does. See the result's `location`."""
    return run(path, locate=True, **options)


def fuzz(path: PathLike, **options: Any) -> Result:
    """Fuzz the hunt in the file at `path`, as `kbisect fuzz` does. The options are that command's, with underscores."""
    own = {name: options.pop(name) for name in inspect.signature(fuzz_settings).parameters if name in options}
    return run(path, fuzz=fuzz_settings(**own), **options)


def protect_files(
    folder: PathLike = ".", *, allow_writes: Sequence[PathLike] = (), allow_uploads: bool = False
) -> None:
    """Give this Python script what a trial has: a private view of the files, with the trackers switched off.

    It starts the script anew in `folder`, so call it first. In that new run it returns. A repro that runs your training
    script begins with it.
    """
    from kbisect.files import standalone

    standalone.restart(os.fspath(folder), [os.path.abspath(each) for each in allow_writes], allow_uploads)


def _workload(path: PathLike | list[str], store: "Store") -> "Workload":
    from kbisect.workloads.hunt_file.parent import HuntFile
    from kbisect.workloads.script.parent import Command

    return Command(argv=list(map(str, path)), cwd=os.getcwd()) if isinstance(path, list) else HuntFile.at(path, store)
