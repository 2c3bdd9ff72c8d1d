"""How a session finds its hunt again, from any folder and after the project has moved."""

import os
from pathlib import Path
from typing import Any

from kbisect.errors import UsageError
from kbisect.hunt.options import Options
from kbisect.hunt.places import DEMOS
from kbisect.session.session import Session
from kbisect.session.state import State
from kbisect.session.store import Store, is_session

Source = dict[str, Any]


def file_source(path: str | os.PathLike[str], store: Store) -> Source:
    file = Path(path).expanduser().absolute()
    if is_session(file):
        raise UsageError(f"{path} is a session, not a hunt file. Go on with `kbisect resume {path}`.")
    if not file.is_file():
        problem = "is a folder" if file.is_dir() else "does not exist"
        raise UsageError(f"The hunt file {path} {problem}. Check the path, or write one with `kbisect init`.")
    file = file.parent.resolve() / file.name
    return {
        "kind": "file",
        "path": str(file),
        "from_sessions": os.path.relpath(file, store.root.resolve()),
        "cwd": os.getcwd(),
    }


def title(source: Source) -> str:
    return f"demo {source['name']}" if source["kind"] == "demo" else Path(source["path"]).name


def start_session(source: Source, options: Options, store: Store, name: str | None) -> Session:
    stem = source["name"] if source["kind"] == "demo" else Path(source["path"]).stem
    return store.create(State(source, options), name, stem)


def locate(session: Session) -> Source:
    """The session's source, with the `path` and `cwd` that hold on this machine now."""
    source = session.state.source
    if source["kind"] == "demo":
        return {**source, "path": str(DEMOS / f"{source['name']}.py"), "cwd": None}
    saved = Path(source["path"])
    beside = Path(os.path.normpath(session.folder.resolve().parent / source["from_sessions"]))
    # A copy of the whole project should run its own files, not the original's.
    for path in (beside, saved):
        if path.is_file():
            cwd = os.path.normpath(path.parent / os.path.relpath(source["cwd"], saved.parent))
            return {**source, "path": str(path), "cwd": cwd if os.path.isdir(cwd) else str(path.parent)}
    raise UsageError(f"The hunt file {saved} is gone. Put it back to go on; `kbisect show` works without it.")
