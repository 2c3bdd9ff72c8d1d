"""The commands that help someone get started."""

import json as json_module
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit

import kbisect
from kbisect import hunts
from kbisect.cli.options import Good, Json, Sessions
from kbisect.cli.output import print_json, say
from kbisect.errors import UsageError
from kbisect.export.text import count, one_line
from kbisect.model.failures import first_line
from kbisect.model.places import DEMOS
from kbisect.session.store import Store
from kbisect.workloads.pair.parent import paired
from kbisect.workloads.script.parent import Command

# This runs in a process of its own, since a broken torch can crash or hang as it is imported.
_PROBE = """
import json, torch
gpus = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
names = [f"cuda:{index} {gpu.name}, {gpu.total_memory / 2**30:.0f} GiB" for index, gpu in enumerate(gpus)]
from kbisect.instrument.internals import self_check
print(json.dumps({"torch": torch.__version__, "gpus": names, "lacks": self_check()}))
"""
_VIEWS = {
    "overlay": "overlay: whatever a command writes, anywhere, is its own",
    "stand-in": "stand-in with Landlock: writes in the working folder are a command's own, and some others are refused",
}
_SECONDS_TO_PROBE = 180
_OLDEST_TORCH = (2, 11)


def init(
    context: Context,
    path: Annotated[
        list[str] | None,
        Argument(metavar="[FILE | -- COMMAND...]", help="Where to write it; or a command to look into."),
    ] = None,
    good: Good = None,
    json: Json = False,
) -> None:
    """Write a starter hunt file, with a bug in it to find. Given a command, list its changes instead."""
    target = path or []
    if context.obj and not target:
        _list_changes(context.obj, good, json)
        return
    if target[1:] or context.obj or good is not None:
        raise UsageError(
            f"Give one file, or a command after --, as in `kbisect init -- {shlex.join(context.obj or target)}`."
        )
    _write_starter(Path(target[0] if target else "hunt.py"), json)


def _write_starter(path: Path, json: bool) -> None:
    path = path / "hunt.py" if path.is_dir() else path
    try:
        with path.open("x") as file:
            file.write((DEMOS / "starter.py").read_text())
    except FileExistsError:
        raise UsageError(f"{path} exists, and was left as it is. Name another file: `kbisect init FILE`.") from None
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from error
    command = f"kbisect tui {shlex.quote(str(path))}"
    say(f"Wrote {path}. Try it with `{command}`, then put in your own model and changes.", error=json)
    if json:
        print_json({"files": [str(path)]})


def _list_changes(command: list[str], good: str | None, json: bool) -> None:
    say("Running the command once, to see what it changes...", error=True)
    changes, verdict, result = hunts.discovered(paired(Command(argv=command, cwd=os.getcwd()), good), lambda _: None)
    if verdict.status.failed:
        say(one_line(f"The command failed, and may have more changes further on: {verdict.detail}"), error=True)
    for note in result.notes:
        say(one_line(f"note: {note}"), error=True)
    places = {change.id: "{}:{}".format(*change.made_at) if change.made_at else None for change in changes}
    if json:
        rows = [
            {"id": each.id, "kind": each.kind, "kernel": each.kernel, "made_at": places[each.id]} for each in changes
        ]
        print_json(
            {"changes": rows, "differences": result.differences, "stuck": result.stuck, "status": verdict.status.value}
        )
        return
    for change in changes:
        aside = f"the good command has {change.default}" if good else places[change.id] or ""
        say(one_line(change.id), (one_line(f"  {aside}"), "dim"))
    for row in result.stuck:
        say(one_line(f"{row['change']} cannot be turned off: {row['why']}"))
    words = shlex.join([*(["--good", good] if good else []), "--", *command])
    say(f"{count(len(changes), 'change')}. `kbisect run {one_line(words)}` searches them.")


def doctor(json: Json = False, sessions: Sessions = None) -> None:
    """Say what this machine can do."""
    checks = [
        _check("kbisect", True, f"{kbisect.__version__} on Python {platform.python_version()}"),
        *_torch_checks(),
        _tool("C++ compiler", ("g++", "clang++"), "torch.compile on the CPU needs one"),
        _package("triton", "torch.compile on a GPU needs it"),
        _package("cuda-core", "raw CUDA kernels need the extra `cuda`"),
        _tool(
            "compute-sanitizer", ("compute-sanitizer", "/usr/local/cuda/bin/compute-sanitizer"), "--sanitize needs it"
        ),
        _check(
            "process clean-up",
            sys.platform == "linux",
            "complete" if sys.platform == "linux" else "daemons that a workload starts may outlive it",
        ),
        _files_check(),
        _sessions_check(Store(sessions).root),
    ]
    if json:
        print_json({"checks": checks})
    else:
        for check in checks:
            answer = ("yes ", "green") if check["ok"] else ("no  ", "yellow")
            say(answer, (f"{check['name']:<18}", "bold"), check["detail"])
    raise Exit(0 if all(check["ok"] for check in checks if check["name"] == "torch") else 3)


def _check(name: str, ok: bool, detail: str) -> dict[str, Any]:
    return {"name": name, "ok": ok, "detail": detail}


def _torch_checks() -> list[dict[str, Any]]:
    try:
        probe = subprocess.run(
            [sys.executable, "-P", "-c", _PROBE], capture_output=True, text=True, timeout=_SECONDS_TO_PROBE
        )
    except subprocess.TimeoutExpired:
        return [_check("torch", False, f"importing it took over {_SECONDS_TO_PROBE} s")]
    if probe.returncode:
        return [_check("torch", False, first_line("\n".join(reversed(probe.stderr.splitlines()))) or "it crashed")]
    found = json_module.loads(probe.stdout.splitlines()[-1])
    recent = tuple(int(part) for part in found["torch"].split(".")[:2]) >= _OLDEST_TORCH
    return [
        _check("torch", recent, found["torch"] + ("" if recent else "; kbisect needs 2.11 or newer")),
        _check("torch's internals", not found["lacks"], found["lacks"] or "all that kbisect uses is there"),
        _check(
            "GPU", bool(found["gpus"]), "; ".join(found["gpus"]) or "none that torch can use, so hunts run on the CPU"
        ),
    ]


def _tool(name: str, commands: tuple[str, ...], need: str) -> dict[str, Any]:
    path = next(filter(None, map(shutil.which, commands)), None)
    return _check(name, path is not None, path or f"not found; {need}")


def _package(name: str, need: str) -> dict[str, Any]:
    from importlib import metadata  # late, for the sake of every other command

    try:
        return _check(name, True, metadata.version(name))
    except metadata.PackageNotFoundError:
        return _check(name, False, f"not installed; {need}")


def _files_check() -> dict[str, Any]:
    from kbisect.files.standalone import kind_in_force  # late, for the sake of every other command

    has_view, kind = kind_in_force()
    return _check("private files", has_view, _VIEWS.get(kind, kind))


def _sessions_check(root: Path) -> dict[str, Any]:
    existing = next(folder for folder in (root, *root.parents) if folder.exists())
    try:
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        return _check("sessions", False, f"cannot write to {root}: {error.strerror}")
    return _check("sessions", True, f"{root}, {shutil.disk_usage(existing).free / 2**30:.0f} GiB free")
