"""A private view that needs no namespace: the command runs in a stand-in for the file system, made as it is used.

The stand-in begins as the folders down to the working one, in which each entry is a placeholder: a link to the real
one. Reading through those is free. Just before a system call writes through one, it is replaced by a copy, or by a
folder of further placeholders. A write to a real path is refused, and Landlock refuses whatever else gets past.
"""

import errno
import itertools
import os
import re
import shutil
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from kbisect.files import linux, syscalls
from kbisect.files.syscalls import FileEffect, SystemCall, Use
from kbisect.files.view import (
    KERNEL_FOLDERS,
    SHARED_MEMORY,
    View,
    is_the_kernels,
    link_target,
    resolved,
    within,
    would_change,
)
from kbisect.instrument.process import ROOT_VARIABLE
from kbisect.model.places import PACKAGE, STAND_IN, remove_tree

# The start of a placeholder's target. No other link has it, and the link still leads to the real path.
_MARK = "/./."
_ABSOLUTE_PATH = re.compile(r"""(?<![^\s=:,'"<>(\[])/(?!/)[^\s:,'"<>)\];&|]+""")
# A command that only looks at a placeholder gets the real thing too, within these limits for one run.
_LARGEST_FILE_TO_SHOW, _MOST_BYTES_TO_SHOW, _MOST_ENTRIES_TO_SHOW = 1 << 20, 256 << 20, 100_000
# Python lists the working folder for every import, so that alone must cost little.
_MOST_ENTRIES_AT_THE_TOP = 200


class StandIn(View):
    name = "stand-in"
    why_refused = "this machine allows no overlay, and the path is not reached from the working folder or the command"

    def prepare(self) -> None:
        self._version = linux.landlock_version()
        self._root, self._draft = self.folder + STAND_IN, os.path.join(self.folder, "draft")
        self._bytes_left, self._entries_left = _MOST_BYTES_TO_SHOW, _MOST_ENTRIES_TO_SHOW
        self._old_shared_memory = set(os.listdir(SHARED_MEMORY)) if os.path.isdir(SHARED_MEMORY) else set()
        self._new_shared_memory: set[str] = set()
        self._listed: set[str] = set()
        self._fill(self._root, "/")
        self._admit(Use(self.place_of(self.access.cwd), FileEffect.ENTER, True), os.getpid())
        self._tops = {self.place_of(each) for each in (self.access.cwd, *map(os.path.dirname, self.access.named))}

    def enter(self) -> tuple[int | None, list[int], Any]:
        os.chdir(self.place_of(self.access.cwd))
        writable = [self.folder, *KERNEL_FOLDERS, *self.access.shared, *map(_nearest_existing, self.access.allowed)]
        linux.confine_writes(filter(os.path.exists, writable), self._version)
        return syscalls.hand_over(reads_too=True), [], None

    def place_of(self, path: str) -> str:
        return self._root + path.rstrip("/")

    def inward(self, text: str) -> str:
        def moved(found: re.Match[str]) -> str:
            path = found[0]
            is_program = os.path.isfile(path) and os.access(path, os.X_OK) and not path.endswith((".py", ".sh"))
            is_a_path = os.path.isdir("/" + path.split("/")[1])
            stays = is_program or self._is_let_through(path) or within(path, str(PACKAGE))
            return self._root + path if is_a_path and not stays else path

        return _ABSOLUTE_PATH.sub(moved, text)

    def outward(self, output: bytes) -> bytes:
        return output.replace(os.fsencode(self._root), b"")

    def environment(self, variables: dict[str, str]) -> dict[str, str]:
        moved = {
            name: self.inward(value)
            for name, value in variables.items()
            if name in ("HOME", "TMPDIR") or (self.access.cwd in value and name not in ("PATH", "VIRTUAL_ENV"))
        }
        return variables | moved | {"PWD": self.place_of(self.access.cwd), ROOT_VARIABLE: self._root}

    def decide(self, call: SystemCall) -> int | None:
        error = super().decide(call)
        if error is None and call.is_plain_rename and self._version < 2:
            # Before Linux 5.19, Landlock forbids every move from one folder to another.
            paths = [resolved(use, call.pid, lambda step, _: link_target(step)) for use in call.uses]
            if len(paths) == 2 and all(within(each, self._root) or self.access.is_shared(each) for each in paths):
                try:
                    os.rename(paths[0], paths[1])
                except OSError as failure:
                    return failure.errno or errno.EIO
                return 0
        return error

    def close(self) -> None:
        super().close()
        for path in self._new_shared_memory:
            remove_tree(path)

    def _own_files(self) -> Iterator[str]:
        waiting = [self._root]
        while waiting:
            with suppress(OSError), os.scandir(waiting.pop()) as entries:
                for entry in entries:
                    if entry.is_dir(follow_symlinks=False):
                        waiting.append(entry.path)
                    elif not entry.is_symlink():
                        yield entry.path.removeprefix(self._root)

    def _admit(self, use: Use, pid: int) -> str | None:
        if not (use.effect.writes or use.path.startswith(self._root)):
            return None

        def target_of(step: str, is_last: bool) -> str | None:
            target = link_target(step)
            if target and target.startswith(_MARK) and within(step, self._root):
                if self._replace(step, target.removeprefix(_MARK), use.effect, is_last):
                    return None
                return None if is_last else target
            return target

        path = resolved(use, pid, target_of)
        if within(path, self._root):
            if use.effect == FileEffect.LIST and link_target(path) is None and path not in self._listed:
                self._listed.add(path)
                self._show_entries(path)
            return None
        if not use.effect.writes or self._is_let_through(path):
            return None
        if within(path, SHARED_MEMORY) and path != SHARED_MEMORY:
            name = os.path.relpath(path, SHARED_MEMORY).partition("/")[0]
            if name not in self._old_shared_memory:
                if not os.path.lexists(top := os.path.join(SHARED_MEMORY, name)):
                    self._new_shared_memory.add(top)
                return None
        return path if would_change(path, use.effect) else None

    def _is_let_through(self, path: str) -> bool:
        return is_the_kernels(path) or self.access.is_shared(path)

    def _replace(self, placeholder: str, real: str, effect: FileEffect, is_last: bool) -> bool:
        """Puts a folder or a copy in the place of a placeholder, if the call needs that. Returns whether it did."""
        try:
            status = os.stat(real)
        except OSError:
            return False
        if stat.S_ISDIR(status.st_mode):
            if effect == FileEffect.LIST or (is_last and effect in (FileEffect.CREATE, FileEffect.UNLINK)):
                return False
            # Installed packages are many, and asked about often, and nobody saves a checkpoint among them.
            if effect == FileEffect.LOOK and (real.endswith("-packages") or self._entries_left <= 0):
                return False
            self._fill(self._draft, real)
        elif not (is_last and stat.S_ISREG(status.st_mode) and os.access(real, os.R_OK)):
            return False
        elif effect == FileEffect.OVERWRITE:
            open(self._draft, "wb").close()
        elif effect in (FileEffect.WRITE, FileEffect.EDIT):
            shutil.copyfile(real, self._draft)
        elif effect == FileEffect.LOOK and status.st_size <= min(_LARGEST_FILE_TO_SHOW, self._bytes_left):
            self._bytes_left -= status.st_size
            shutil.copyfile(real, self._draft)
        else:
            return False
        with _unnoticed(os.path.dirname(placeholder)):
            try:
                linux.exchange(self._draft, placeholder)  # so that no other process ever finds it missing
                os.unlink(self._draft)
            except OSError:
                os.unlink(placeholder)
                os.rename(self._draft, placeholder)
        os.chmod(placeholder, stat.S_IMODE(status.st_mode))
        os.utime(placeholder, ns=(status.st_atime_ns, status.st_mtime_ns))
        return True

    def _fill(self, folder: str, real: str) -> None:
        """Makes a folder with a placeholder for each entry of the real one."""
        os.mkdir(folder)
        entries: dict[str, str | None] = {}
        try:
            with os.scandir(real) as found:
                entries = {each.name: link_target(each.path) if each.is_symlink() else None for each in found}
        except PermissionError:  # a folder that cannot be listed may still lead to the working one
            below = (each for each in (*self.access.private, *self.access.named) if within(os.path.dirname(each), real))
            entries = dict.fromkeys(os.path.relpath(each, real).partition("/")[0] for each in below)
        self._entries_left -= len(entries)
        rules = (*self.access.allowed, *self.access.shared, *KERNEL_FOLDERS)
        may_share = any(within(each, real) or within(real, each) for each in rules)
        descriptor = os.open(folder, os.O_PATH)
        for name, target in entries.items():
            path = os.path.join(real, name)
            if target is not None:  # the user's own link must lead to the stand-in too
                target = self._root + target if target.startswith("/") else target
            elif may_share and self._is_let_through(path) and not self._holds_private(path):
                target = path
            os.symlink(target or _MARK + path, name, dir_fd=descriptor)
        os.close(descriptor)

    def _holds_private(self, folder: str) -> bool:
        return any(within(each, folder) and not self.access.is_shared(each) for each in self.access.private)

    def _show_entries(self, folder: str) -> None:
        """Replaces a listed folder's placeholders, since they show as links and a search for files would skip them."""
        room = _MOST_ENTRIES_AT_THE_TOP if folder in self._tops else None
        for name in sorted(os.listdir(folder)) if os.access(folder, os.R_OK) and os.path.isdir(folder) else ():
            target = link_target(place := os.path.join(folder, name))
            if not (target and target.startswith(_MARK)):
                continue
            if room is not None:
                size = 1 + sum(1 for _ in itertools.islice(_all_below(target), room))
                if size > room:
                    continue
                room -= size
            self._replace(place, target.removeprefix(_MARK), FileEffect.LOOK, is_last=True)


def _all_below(folder: str) -> Iterator[str]:
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            yield entry.path
            if entry.is_dir(follow_symlinks=False):
                yield from _all_below(entry.path)


@contextmanager
def _unnoticed(folder: str) -> Iterator[None]:
    """Lets a folder's entries be changed, whatever its mode, and leaves its time of last change as it was."""
    status = os.stat(folder)
    os.chmod(folder, status.st_mode | stat.S_IRWXU)
    try:
        yield
    finally:
        os.chmod(folder, status.st_mode)
        os.utime(folder, ns=(status.st_atime_ns, status.st_mtime_ns))


def _nearest_existing(path: str) -> str:
    return path if os.path.exists(path) else _nearest_existing(os.path.dirname(path))
