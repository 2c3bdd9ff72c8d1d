"""Keeping a script's hands off the files that were there before it: what it writes over them goes to a copy.

It works on Python's own ways to write, move and delete, and on torch's and safetensors' ways to save.
"""

from __future__ import annotations

import builtins
import hashlib
import io
import os
import shutil
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .hooks import after_import

_WRITES = os.O_WRONLY | os.O_RDWR


class Overlay:
    def __init__(self, folder: str, since: float, spared: list[str]) -> None:
        """Files that were last changed before `since` are kept as they are, but for those under `spared`."""
        self._folder, self._since, self._spared = folder, since, tuple(each + os.sep for each in spared)
        self._open = builtins.open

    def install(self) -> None:
        os.makedirs(self._folder, exist_ok=True)
        builtins.open = io.open = self._opening
        for name, make in (("open", self._low_level), ("rename", self._moving), ("replace", self._moving)):
            _put(name, make(getattr(os, name)))
        for name in ("remove", "unlink", "rmdir"):
            _put(name, self._deleting(getattr(os, name)))
        after_import("torch", self._redirect_torch)
        after_import("safetensors", self._redirect_safetensors)

    def _copy_of(self, path: Any, folder: int | None = None) -> str | None:
        """Where the script's own version of a kept file goes."""
        if isinstance(path, int) or not isinstance(path, (str, bytes, os.PathLike)):
            return None
        try:
            real = os.path.realpath(
                os.path.join("" if folder is None else f"/proc/self/fd/{folder}", os.fsdecode(path))
            )
            status = os.stat(real)
        except (OSError, ValueError):
            return None
        if real.startswith(self._spared) or not self._is_old(real, status):
            return None
        return os.path.join(
            self._folder, hashlib.sha256(os.fsencode(real)).hexdigest()[:16] + "-" + os.path.basename(real)[-99:]
        )

    def _is_old(self, path: str, status: os.stat_result) -> bool:
        if stat.S_ISDIR(status.st_mode):  # its own time moves with each new entry
            return any(
                self._copy_of(os.path.join(folder, name)) for folder, _, names in os.walk(path) for name in names
            )
        return stat.S_ISREG(status.st_mode) and status.st_ctime < self._since

    def _target(self, path: Any, writes: bool, keeps_contents: bool = False) -> Any:
        if (
            not (writes or os.listdir(self._folder))
            or (not writes and not os.path.isfile(path))
            or (copy := self._copy_of(path)) is None
        ):
            return path
        if writes and keeps_contents and not os.path.exists(copy):
            self._duplicate(path, copy)
        return copy if writes or os.path.exists(copy) else path

    def _duplicate(self, source: Any, target: Any) -> None:
        with self._open(source, "rb") as reading, self._open(target, "wb") as writing:
            shutil.copyfileobj(reading, writing)

    def _opening(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        # A log that is added to loses nothing.
        if isinstance(file, (str, bytes, os.PathLike)) and "a" not in mode and "x" not in mode:
            file = self._target(file, "w" in mode or "+" in mode, keeps_contents="w" not in mode)
        return self._open(file, mode, *args, **kwargs)

    def _low_level(self, open_: Callable[..., int]) -> Callable[..., int]:
        def opening(path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
            if (
                flags & _WRITES
                and not flags & (os.O_APPEND | os.O_EXCL | os.O_DIRECTORY)
                and kwargs.get("dir_fd") is None
            ):
                path, flags = (
                    (copy, flags | os.O_CREAT)
                    if (copy := self._target(path, True, not flags & os.O_TRUNC)) is not path
                    else (path, flags)
                )
            return open_(path, flags, *args, **kwargs)

        return opening

    def _moving(self, move: Callable[..., None]) -> Callable[..., None]:
        def moving(src: Any, dst: Any, **folders: Any) -> None:
            is_kept = self._copy_of(src, folders.get("src_dir_fd"))
            target = self._copy_of(dst, folders.get("dst_dir_fd"))
            if not (is_kept or target):
                move(src, dst, **folders)
            elif os.path.isfile(src):
                self._duplicate(self._target(src, False), target or dst)
                os.remove(src)

        return moving

    def _deleting(self, delete: Callable[..., None]) -> Callable[..., None]:
        def deleting(path: Any, *, dir_fd: int | None = None) -> None:
            if (copy := self._copy_of(path, dir_fd)) is None:
                delete(path, dir_fd=dir_fd)
            else:
                with suppress(OSError):
                    delete(copy)

        return deleting

    def _redirect_torch(self, torch: Any) -> None:
        opener = torch.serialization._open_zipfile_writer
        torch.serialization._open_zipfile_writer = lambda file: opener(self._target(file, True))

    def _redirect_safetensors(self, safetensors: Any) -> None:
        save = safetensors.serialize_file
        safetensors.serialize_file = lambda tensors, filename, *args, **kwargs: save(
            tensors, self._target(filename, True), *args, **kwargs
        )
        if "safetensors.torch" in sys.modules:  # a template has imported it already
            vars(sys.modules["safetensors.torch"])["serialize_file"] = safetensors.serialize_file


def _put(name: str, function: Any) -> None:
    """shutil asks these sets what a function can do."""
    for able in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if getattr(os, name) in able:
            able.add(function)
    setattr(os, name, function)
