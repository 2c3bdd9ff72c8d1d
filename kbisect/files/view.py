"""What every private view has: the paths that it shares with the real files, and its answer to a system call."""

import errno
import os
import shutil
import stat
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, ClassVar

from kbisect.files.syscalls import FileEffect, SystemCall, Use

SHARED_MEMORY = "/dev/shm"
KERNEL_FOLDERS = ("/dev", "/proc", "/sys")

_CACHE_VARIABLES = (
    *("XDG_CACHE_HOME", "HF_HOME", "HF_HUB_CACHE", "HF_DATASETS_CACHE", "HUGGINGFACE_HUB_CACHE", "TORCH_HOME"),
    *("TORCH_EXTENSIONS_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "CCACHE_DIR"),
)
_COMPILER_CACHES = ("~/.triton", "~/.nv", "~/.ccache", "~/.cupy")
_MOST_LINKS = 40


def within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def deepest(path: str, folders: Iterable[str]) -> str:
    """Returns the deepest of `folders` that holds `path`, or "" if none does."""
    return max((each for each in folders if within(path, each)), key=len, default="")


def is_the_kernels(path: str) -> bool:
    """Tells whether a path lies in one of the kernel's own file systems. Shared memory holds ordinary files."""
    return bool(deepest(path, KERNEL_FOLDERS)) and not within(path, SHARED_MEMORY)


def caches(environment: dict[str, str]) -> list[str]:
    """Returns the folders in which downloads and compiled code are kept, which all runs share."""
    named = [environment[name] for name in _CACHE_VARIABLES if environment.get(name)]
    for folder in (wanted := [os.path.expanduser(each) for each in (*named, "~/.cache")]):
        with suppress(OSError):
            os.makedirs(folder, exist_ok=True)
    return [each for each in (*wanted, *map(os.path.expanduser, _COMPILER_CACHES)) if os.path.isdir(each)]


@dataclass
class Access:
    """Where a command's writes reach the real files. Everywhere else they are its own."""

    cwd: str
    allowed: list[str] = field(default_factory=list)  # by the user, with all that is below them
    shared: list[str] = field(default_factory=list)  # caches and kbisect's own scratch
    private: list[str] = field(default_factory=list)  # although they may lie in a shared folder, as `cwd` may
    named: list[str] = field(default_factory=list)  # other paths that the command is likely to write to

    def __post_init__(self) -> None:
        self.cwd = os.path.realpath(self.cwd)
        self.allowed, self.shared, self.private, self.named = (
            [os.path.realpath(each) for each in paths]
            for paths in (self.allowed, self.shared, [self.cwd, *self.private], self.named)
        )

    def is_shared(self, path: str) -> bool:
        return bool(deepest(path, self.allowed)) or len(deepest(path, self.shared)) > len(deepest(path, self.private))


class View(ABC):
    """The files as one run of a command sees them.

    `enter` runs in the fork that becomes the command. `prepare` and `attach` run in the supervising process.
    """

    name: ClassVar[str]
    why_refused: ClassVar[str]  # why it cannot keep some path private, to follow "because"

    def __init__(self, folder: str, access: Access) -> None:
        """Makes a view that keeps the run's writes in `folder`, which is in a shared one and the caller's to remove."""
        self.folder, self.access = os.path.realpath(folder), access
        self.refused: list[str] = []
        self._unborn = [each for each in access.allowed if not os.path.lexists(each)]

    @abstractmethod
    def prepare(self) -> None:
        """Gets the view ready before the fork, or raises `OSError` if this kind cannot be had here."""

    @abstractmethod
    def enter(self) -> tuple[int | None, list[int], Any]:
        """Moves this process into the view, or raises `OSError`.

        Returns the listener for its system calls if there is one, and the descriptors and values for `attach`.
        """

    def attach(self, descriptors: list[int], facts: Any) -> None:  # noqa: B027
        """Takes over, in the supervising process, the descriptors and values that `enter` returned, if any."""

    @abstractmethod
    def place_of(self, path: str) -> str:
        """Returns where the supervising process finds what the run has at this real path."""

    @abstractmethod
    def _own_files(self) -> Iterator[str]:
        """Yields the real path of each entry that the view holds itself."""

    @abstractmethod
    def _admit(self, use: Use, pid: int) -> str | None:
        """Gets a path ready for a system call. Returns the real path that the call must not touch, if there is one."""

    def inward(self, text: str) -> str:
        """Returns a word of the command with each absolute path in it as the run must spell it."""
        return text

    def outward(self, output: bytes) -> bytes:
        """Returns the run's output with each path as the user knows it."""
        return output

    def environment(self, variables: dict[str, str]) -> dict[str, str]:
        return variables

    def decide(self, call: SystemCall) -> int | None:
        """Returns None to let a system call go on, 0 if its work is done, or the error with which it fails."""
        for use in call.uses:
            if path := self._admit(use, call.pid):
                if "/__pycache__" not in path:  # Python's own cache is not worth stopping a hunt for
                    self.refused.append(path)
                return errno.EACCES
        return None

    def written(self) -> dict[str, int]:
        """Returns the size of each file that the run has made or changed, by its real path."""
        sizes = {}
        for path in self._own_files():
            with suppress(OSError):
                if stat.S_ISREG((status := os.lstat(self.place_of(path))).st_mode) and not _is_as_it_was(path, status):
                    sizes[path] = status.st_size
        return sizes

    def close(self) -> None:
        """Copies out what the run made at each allowed path that did not exist, and so could not be shared."""
        for path in self._unborn:
            if os.path.islink(place := self.place_of(path)) or not os.path.exists(place) or os.path.lexists(path):
                continue
            os.makedirs(os.path.dirname(path), exist_ok=True)
            if os.path.isdir(place):
                shutil.copytree(place, path, symlinks=True, dirs_exist_ok=True)
            else:
                shutil.copy2(place, path)


def resolved(use: Use, pid: int, target_of: Callable[[str, bool], str | None]) -> str:
    """Returns the path that the kernel will arrive at.

    `target_of` is asked about each step, and told whether it is the last. It returns where a link leads, or else None.
    """
    path, waiting, links = "", use.path.split("/")[::-1], 0
    while waiting:
        if (name := waiting.pop()) in ("", "."):
            continue
        if name == "..":
            path = path.rpartition("/")[0]
            continue
        step = f"/proc/{pid}" if path == "/proc" and name in ("self", "thread-self") else f"{path}/{name}"
        is_last = not any(waiting)
        target = target_of(step, is_last)
        # The links of /proc may lead to a pipe, or to a file that has no name any longer.
        is_nameless = target and within(step, "/proc") and (target[0] != "/" or target.endswith(" (deleted)"))
        if target is None or is_nameless or (is_last and not use.follows) or (links := links + 1) > _MOST_LINKS:
            path = step
        else:
            path = "" if target.startswith("/") else path
            waiting += target.split("/")[::-1]
    return path or "/"


def link_target(path: str) -> str | None:
    try:
        return os.readlink(path)
    except OSError:
        return None


def would_change(path: str, effect: FileEffect) -> bool:
    """Returns whether a call would alter a real file if let through. If not, it gets the kernel's own answer."""
    may_edit_folder = os.access(os.path.dirname(path), os.W_OK | os.X_OK)
    try:
        status = os.lstat(path)
    except OSError:
        return may_edit_folder and effect in (
            FileEffect.CREATE,
            FileEffect.WRITE,
            FileEffect.OVERWRITE,
            FileEffect.REPLACE,
        )
    match effect:
        case FileEffect.CREATE:
            return False
        case FileEffect.WRITE | FileEffect.OVERWRITE:
            return stat.S_ISREG(status.st_mode) and os.access(path, os.W_OK)
        case FileEffect.EDIT:
            return os.geteuid() in (0, status.st_uid) or os.access(path, os.W_OK)
        case _:
            return may_edit_folder


def _is_as_it_was(path: str, status: os.stat_result) -> bool:
    with suppress(OSError):
        real = os.lstat(path)
        return (real.st_size, real.st_mtime_ns) == (status.st_size, status.st_mtime_ns)
    return False
