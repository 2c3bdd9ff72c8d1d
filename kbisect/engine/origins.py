"""How a session finds its hunt again, from any folder and after the project has moved."""

import os
import shlex
from pathlib import Path
from typing import Any

from kbisect.demos import find_demo
from kbisect.errors import UsageError
from kbisect.model import secrets
from kbisect.model.options import Options
from kbisect.model.places import DEMOS
from kbisect.model.plain import from_plain, to_plain
from kbisect.process.gpus import visible_gpus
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


def command_source(argv: list[str]) -> Source:
    return {"kind": "command", "argv": argv, "cwd": os.getcwd()}


def title(source: Source) -> str:
    if source["kind"] == "cuda":
        return shlex.join([source["name"], *map(os.path.basename, source["targets"])])
    if source["kind"] == "command":
        return shlex.join([Path(source["argv"][0]).name, *source["argv"][1:]])
    return f"demo {source['name']}" if source["kind"] == "demo" else Path(source["path"]).name


def saved_path(source: Source) -> str:
    """A file in the folder that the session's other paths start from."""
    if source["kind"] == "demo":
        return str(DEMOS / find_demo(source["name"]).file)
    if source["kind"] == "command":
        return os.path.join(source["cwd"], os.path.basename(_script_of(source["argv"])))
    if source["kind"] == "cuda":
        return os.path.join(source["cwd"], "*")
    is_folder = source["kind"] == "workspace" or (source["kind"] == "solutions" and os.path.isdir(source["path"]))
    return os.path.join(source["path"], "*") if is_folder else str(source["path"])


def start_session(source: Source, options: Options, store: Store, name: str | None) -> Session:
    if source["kind"] != "command":
        given = [name for name in ("args", "fail_regex", "metric", "reset") if getattr(options, name)]
        if given:
            option = given[0].replace("_", "-").replace("args", "arg")
            raise UsageError(f"--{option} is for a command, as in `kbisect run --{option} ... -- python train.py`.")
    elif options.sanitize:
        raise UsageError("--sanitize needs a hunt file. For a command, put compute-sanitizer in front of it.")
    if options.gpus_per_trial and not options.ray and options.gpus_per_trial > len(gpus := visible_gpus()):
        raise UsageError(f"--gpus-per-trial is {options.gpus_per_trial}, but {len(gpus)} GPUs are visible.")
    stem = source.get("name") or Path(source.get("path") or _script_of(source["argv"])).stem
    session = store.create(State(source, options), name, stem)
    # With those that hold for this command only, and are not saved.
    session.state.options = from_plain(Options, secrets.restored(to_plain(options)))
    return session


def _script_of(argv: list[str]) -> str:
    return next((word for word in argv if word.endswith((".py", ".sh"))), argv[0])


def locate(session: Session) -> Source:
    """The session's source, with the `path` and `cwd` that hold on this machine now."""
    source = session.state.source
    for name in secrets.PLACEHOLDER.findall(repr([source, session.state.options])):
        raise UsageError(f"The hunt was given the value of ${name}, which no session keeps. Set that variable again.")
    if source["kind"] == "demo":
        return {**source, "path": saved_path(source), "cwd": None}
    if source["kind"] in ("command", "cuda") and not os.path.isdir(source["cwd"]):
        raise UsageError(f"The command's working folder {source['cwd']} is gone. Put it back to go on.")
    if source["kind"] != "file":
        needed = [path for pair in source.get("solutions", {}).values() for path in pair] or [source.get("path", "/")]
        needed += filter(os.path.isabs, source.get("targets", []))
        for path in (path for path in needed if not os.path.exists(path)):
            raise UsageError(f"{path} is gone. Put it back to go on; `kbisect show` works without it.")
        path = saved_path(source)
        return {**source, "path": path, "cwd": source["cwd"] if os.path.isdir(source["cwd"]) else os.path.dirname(path)}
    saved = Path(source["path"])
    beside = Path(os.path.normpath(session.folder.resolve().parent / source["from_sessions"]))
    # A copy of the whole project should run its own files, not the original's.
    for path in (beside, saved):
        if path.is_file():
            cwd = os.path.normpath(path.parent / os.path.relpath(source["cwd"], saved.parent))
            return {**source, "path": str(path), "cwd": cwd if os.path.isdir(cwd) else str(path.parent)}
    raise UsageError(f"The hunt file {saved} is gone. Put it back to go on; `kbisect show` works without it.")
