"""A folder for each commit or value, built once within the scratch folder, and so removed when kbisect ends."""

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kbisect import wire
from kbisect.errors import UnjudgeableError, UsageError, name_some
from kbisect.model.places import CHECKOUTS
from kbisect.workloads.ordered import repository
from kbisect.workloads.ordered.repository import git

WORK_TREE = "the work tree"  # the user's files as they are now, in the place of a commit
_MOST_UNTRACKED_BYTES = 100 << 20
_BUILD_DIR, _OWN_PATH = "KBISECT_BUILD_DIR", "KBISECT_OWN_PYTHONPATH"


@dataclass(frozen=True)
class Course:
    values: list[str]  # the good end first; of commits, only the two ends
    repository: str = ""
    build: str = ""

    @property
    def good(self) -> str:
        return self.values[0]

    def inside(self, path: str) -> Path | None:
        """Returns a path relative to the root of the repository, or None if it lies outside."""
        full = Path(os.path.realpath(os.path.dirname(os.path.abspath(path))), os.path.basename(os.path.abspath(path)))
        return full.relative_to(self.repository) if self.repository and full.is_relative_to(self.repository) else None


class Checkout:
    def __init__(self, course: Course, value: str, scratch: Path, cwd: str, note: Callable[[str], object]) -> None:
        self.course, self.value, self._cwd, self._note = course, value, cwd, note
        state: object = value
        if value == WORK_TREE:  # which needs a new checkout after each edit
            names = repository.tracked(course.repository) + repository.untracked(course.repository)
            state = [(name, self._status(name)) for name in names]
        self._home = scratch.resolve() / CHECKOUTS / hashlib.sha256(ascii(state).encode()).hexdigest()[:12]
        self.folder = self._home / (os.path.basename(course.repository) or "build")

    def filled(self, text: str, quote: Callable[[str], str] = str) -> str:
        return quote(self.value).join(
            each.replace("{build_dir}", quote(str(self.folder))) for each in text.split("{value}")
        )

    def counterpart(self, path: str) -> str:
        """Returns the checkout's own copy of an absolute path if it has one, or else the path itself."""
        inside = self.course.inside(path)
        return str(self.folder / inside) if inside is not None and (self.folder / inside).exists() else path

    def enter(self, named: list[str]) -> None:
        """Makes the checkout if need be, and moves this process into it. `named` are files that it must have."""
        if os.environ.get(_BUILD_DIR) == str(self.folder):  # the probe in a command's process
            return
        os.environ.update({"KBISECT_VALUE": self.value, _BUILD_DIR: str(self.folder)})
        self._home.mkdir(parents=True, exist_ok=True)
        with open(self._home / ".making", "w") as making:
            fcntl.flock(making, fcntl.LOCK_EX)
            if not (record := self._home / ".made").exists():
                failure = self._make(named)
                record.write_bytes(wire.pack((failure, self._listing())))
            failure, files = wire.unpack(record.read_bytes(), tuple[str, list[str]])
            if failure:
                raise UnjudgeableError(failure)
            self._tidy(files)
        self._move_in()

    def _make(self, named: list[str]) -> str:
        """Checks the files out and builds them. Returns why they cannot be run, if they cannot."""
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        if root := self.course.repository:
            try:
                if self.value == WORK_TREE:
                    _clone(root, self.folder)
                    self._copy(repository.tracked(root))
                else:
                    _check_out(Path(root), self.value, self.folder)
            except UsageError as error:
                return str(error)
            self._copy([str(inside) for path in named if (inside := self.course.inside(path))] + self._carried())
        self._move_in()
        command = self.filled(self.course.build, shlex.quote)
        status = subprocess.call(command, shell=True, env=repository.without_pointers()) if command else 0
        return f"--build exited with status {status}" if status else ""

    def _status(self, name: str) -> tuple[int, int]:
        with suppress(OSError):
            status = os.lstat(os.path.join(self.course.repository, name))
            return status.st_size, status.st_mtime_ns
        return 0, 0

    def _carried(self) -> list[str]:
        """Returns the untracked files to copy in, since a test or its data may never have been committed."""
        sizes = sorted((self._status(name)[0], name) for name in repository.untracked(self.course.repository))
        room = _MOST_UNTRACKED_BYTES
        names = [name for size, name in sizes if (room := room - size) >= 0]
        if left := [name for _, name in sizes[len(names) :]]:
            self._note(f"The checkouts lack {name_some(left)}: untracked files are copied up to 100 MB in all.")
        return names

    def _copy(self, names: list[str]) -> None:
        """Copies in those of the user's files that the checkout lacks."""
        for name in names:
            source, target = Path(self.course.repository, name), self.folder / name
            is_own = target.parent.resolve().is_relative_to(self.folder)  # a link may lead back to the user's tree
            if is_own and (source.is_file() or source.is_symlink()) and not os.path.lexists(target):
                with suppress(FileExistsError, NotADirectoryError):  # this commit has a file where that folder is
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy2(source, target, follow_symlinks=False)

    def _listing(self) -> list[str]:
        return [os.path.join(folder, name) for folder, _, names in os.walk(self.folder) for name in names]

    def _tidy(self, files: list[str]) -> None:
        """Removes what earlier trials saved here, or a script would resume from it at this commit and not the next."""
        in_use = os.open(self._home / ".in-use", os.O_CREAT | os.O_RDWR)  # held until this process ends
        with suppress(BlockingIOError):
            fcntl.flock(in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for path in set(self._listing()).difference(files):
                os.remove(path)
        fcntl.flock(in_use, fcntl.LOCK_SH)

    def _move_in(self) -> None:
        if not self.course.repository:
            return
        if own := os.environ.setdefault(_OWN_PATH, os.environ.get("PYTHONPATH", "")):
            entries = (os.path.normpath(os.path.join(self._cwd, each)) for each in own.split(os.pathsep))
            os.environ["PYTHONPATH"] = os.pathsep.join(map(self.counterpart, entries))
        (cwd := self.folder / (self.course.inside(self._cwd) or "")).mkdir(parents=True, exist_ok=True)
        os.chdir(cwd)


def _clone(source: Path | str, target: Path) -> None:
    """Makes an empty repository that borrows the source's objects. A `git worktree` would write to the source.

    `git clone` will not do: from a shallow clone it brings only the local branches, and of a partial one it forgets
    where the missing files are to be had.
    """
    hashes, _, common = git(source, "rev-parse", "--show-object-format", "--git-common-dir").partition("\n")
    git(source, "init", "--quiet", f"--object-format={hashes}", str(target))
    own, theirs = target / ".git", Path(source, common.removesuffix("\n")).resolve()
    (own / "objects/info/alternates").write_bytes(os.fsencode(theirs / "objects"))
    with suppress(FileNotFoundError):
        shutil.copyfile(theirs / "shallow", own / "shallow")
    # Tags, for a build that takes its version from `git describe`.
    (own / "packed-refs").write_bytes(os.fsencode(git(source, "for-each-ref", "--format=%(objectname) %(refname)")))
    git(target, "update-ref", "--no-deref", "HEAD", git(source, "rev-parse", "HEAD").strip())
    for name, value in repository.settings_to_fetch_with(source):
        git(target, "config", "--add", name, value)


def _check_out(source: Path, commit: str, target: Path) -> None:
    _clone(source, target)
    try:
        git(target, "checkout", "--quiet", "--force", "--detach", commit)
        # git reports a file that it could not fetch, and may succeed all the same.
        if missing := git(target, "ls-files", "-z", "--deleted").split("\0")[:-1]:
            raise UsageError(f"git could not check out {name_some(missing)}")
    except UsageError as error:
        raise UsageError(f"{error}. A partial clone must be able to reach its remote") from None
    for path, pinned in repository.submodules(target).items():
        if (source / path / ".git").exists():
            _check_out(source / path, pinned, target / path)
