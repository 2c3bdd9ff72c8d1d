"""Paths: kbisect's own folders, which files are the user's, and how another Python gets to import kbisect."""

import functools
import hashlib
import importlib.util
import os
import re
import shlex
import shutil
import stat
import sys
import sysconfig
from contextlib import suppress
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent
DEMOS = PACKAGE / "demos"
BOOT = PACKAGE / "instrument" / "boot"  # on PYTHONPATH, it gets kbisect into each Python that is started
SCRATCH = "kbisect-scratch-"  # begins the name of a run's temporary folder
CHECKOUTS = "checkouts"  # the folder of checkouts within that one
CAUGHT, MONITOR = "caught", "monitor"  # within a session: the folders of caught steps, and of a monitored job's news
STAND_IN = "/.kbisect-root"  # in a path of a command's stand-in for the file system, the real path follows this
_STANDARD_LIBRARY = os.path.realpath(sysconfig.get_path("stdlib")) + os.sep


@functools.cache
def torch_folder() -> str:
    """Returns torch's folder. A checkout is fingerprinted like the user's code, but its frames are a library's."""
    spec = importlib.util.find_spec("torch")
    return os.path.dirname(spec.origin) + os.sep if spec and spec.origin else "\0"


def content_hash(path: str) -> str:
    """Returns a hash of a file or of all the files under a folder, or "missing" if one cannot be read."""
    digest = hashlib.sha256()
    try:
        for file in files_under(path):
            with open(file, "rb") as handle:
                digest.update(os.fsencode(os.path.relpath(file, path)) + hashlib.file_digest(handle, "sha256").digest())
    except OSError:
        return "missing"
    return digest.hexdigest()[:16]


def files_under(path: str) -> list[str]:
    if not os.path.isdir(path):
        return [path]
    return sorted(str(file) for file in Path(path).rglob("*") if file.is_file() and "__pycache__" not in file.parts)


def cache_folder(name: str) -> Path | None:
    """Returns a lasting folder of kbisect's own, or None if it cannot be written to."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kbisect" / name
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder if os.access(folder, os.W_OK) else None


def remove_tree(path: str | Path) -> None:
    """Removes a file or a folder of kbisect's own, even one that a run has made read-only. It follows no link."""
    with suppress(OSError):
        os.unlink(path)
    shutil.rmtree(path, ignore_errors=True)
    if os.path.lexists(path):
        for folder, folders, _ in os.walk(path):
            for each in (os.path.join(folder, name) for name in folders):
                with suppress(OSError):
                    if not os.path.islink(each):
                        os.chmod(each, stat.S_IRWXU)
        shutil.rmtree(path, ignore_errors=True)


def real_path(path: str) -> str:
    """Returns the user's own path for one in a stand-in, which is another in each trial. Any other stays as it is."""
    return path.rpartition(STAND_IN)[2] or path


def is_generated(path: str) -> bool:
    return SCRATCH in real_path(path) and f"/{CHECKOUTS}/" not in path


def is_user_file(path: str) -> bool:
    return is_local_file(path) and not path.startswith(torch_folder())


def is_kbisect_file(path: str) -> bool:
    return path.startswith(f"{PACKAGE}{os.sep}") and not path.startswith(f"{DEMOS}{os.sep}")


@functools.lru_cache(maxsize=4096)
def is_local_file(path: str) -> bool:
    """Tells whether a file is neither installed nor generated, and so is liable to be edited."""
    path = real_path(path)
    if path.startswith("<") or ("/site-packages/" in path and not path.startswith(str(PACKAGE))):
        return False
    real = os.path.realpath(path)
    if real.startswith(f"{DEMOS}{os.sep}"):
        return True
    installed = "/site-packages/" in real or "/dist-packages/" in real
    generated = "/torchinductor_" in real or is_generated(real)
    return not (installed or generated or real.startswith(_STANDARD_LIBRARY) or is_kbisect_file(real))


def booting(environment: dict[str, str]) -> dict[str, str]:
    """Returns the environment with which each Python that is started runs kbisect's `sitecustomize`."""
    return environment | {"PYTHONPATH": os.pathsep.join(filter(None, [str(BOOT), environment.get("PYTHONPATH")]))}


def python_calling(module: str, *arguments: str) -> list[str]:
    """Returns the command that runs `main()` of one of kbisect's modules in a new interpreter.

    kbisect may not be installed, so its folder is on the path, but only for as long as its own import takes.
    """
    boot = f"import sys; sys.path.insert(0, sys.argv.pop()); import kbisect; del sys.path[0]; import {module} as m"
    return [sys.executable, "-u", "-P", "-c", f"{boot}; m.main()", *arguments, str(PACKAGE.parent)]


def whereabouts() -> list[object]:
    """Returns what another Python needs in order to import kbisect: its folder, its libraries', and their version."""
    return [
        str(PACKAGE.parent),
        [each for each in sys.path if each.endswith("-packages")],
        sys.implementation.cache_tag,
    ]


def keeping_boot(word: str) -> str:
    """Returns a word with kbisect's boot folder put first in each PYTHONPATH that it sets."""
    # `env PYTHONPATH=. python ...` would lose what carries the changes into Python, and so would `sh -c` with that.
    if shlex.quote(str(BOOT)) != str(BOOT):
        return word
    return re.sub(r"(?<![\w$])PYTHONPATH=", lambda found: f"{found[0]}{BOOT}{os.pathsep}", word)
