"""A private view made of mounts: in a namespace of its own, the command has an overlay on every file system."""

import errno
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from kbisect.files import linux, syscalls
from kbisect.files.linux import MS_BIND, MS_REC
from kbisect.files.syscalls import FileEffect, Use
from kbisect.files.view import SHARED_MEMORY, View, deepest, is_the_kernels, link_target, resolved, within, would_change

# A path's cover is one of these, or else the folder of its overlay's upper layer.
_AS_IT_IS, _READ_ONLY = "as it is", "read-only"


class _Mount(NamedTuple):
    kind: str
    is_read_only: bool


class Overlay(View):
    name = "overlay"
    why_refused = "no overlay could be laid over that place"

    def prepare(self) -> None:
        self._root = os.path.join(self.folder, "root")
        self._layers, self._memory = os.path.join(self.folder, "layers"), os.path.join(self.folder, "memory")
        for folder in (self._root, self._layers, self._memory):
            os.makedirs(folder)
        self._covers: dict[str, str] = {}
        self._owner: tuple[int, int] | None = None  # in a user namespace, the only owner that it knows
        self._descriptors: list[int] = []

    def enter(self) -> tuple[int | None, list[int], Any]:
        self._unshare()
        self._mounts = _mounts()
        # What the machine mounts from now on, such as an automounted data set, must still arrive.
        linux.mount(None, "/", MS_REC | linux.MS_SLAVE)
        linux.mount("tmpfs", self._memory, kind="tmpfs")
        self._choose_layers()
        linux.mount(self._root, self._root, MS_BIND)
        linux.mount(None, self._root, linux.MS_UNBINDABLE)  # or sharing the scratch folder would copy the view into it
        self._cover("/")
        for path in sorted({*self.access.allowed, *self.access.shared, *self.access.private}, key=len):
            is_through = self._cover_of(path) == _AS_IT_IS
            if os.path.exists(path) and self.access.is_shared(path):
                self._let_through(path)
            elif os.path.exists(path) and is_through:
                self._cover(path)
        self._connect_sockets()
        self._check_working_folder()
        os.chdir(self._root)
        linux.mount(".", "/", linux.MS_MOVE)
        os.chroot(".")
        os.chdir(self.access.cwd)
        held = [os.open("/", os.O_PATH), os.open("/proc/self/ns/mnt", os.O_RDONLY)]
        try:
            listener = syscalls.hand_over(reads_too=False)
        except OSError:  # then nothing would guard a mount that arrives later
            listener = None
            linux.mount(None, "/", MS_REC | linux.MS_PRIVATE)
        if self._owner and os.geteuid():
            linux.drop_capabilities()
        return listener, held, [self._covers, self._owner]

    def attach(self, descriptors: list[int], facts: Any) -> None:
        self._descriptors, (self._covers, owner) = descriptors, facts
        self._owner = owner and tuple(owner)

    def place_of(self, path: str) -> str:
        return f"/proc/self/fd/{self._descriptors[0]}{path}"

    def close(self) -> None:
        super().close()
        for descriptor in self._descriptors:
            os.close(descriptor)

    def _unshare(self) -> None:
        try:
            linux.unshare(linux.CLONE_NEWNS)
        except PermissionError:
            self._owner = user, group = os.geteuid(), os.getegid()
            linux.unshare(linux.CLONE_NEWUSER | linux.CLONE_NEWNS)
            settings = {"setgroups": "deny", "uid_map": f"{user} {user} 1", "gid_map": f"{group} {group} 1"}
            for name, text in settings.items():
                Path("/proc/self", name).write_text(text)

    def _choose_layers(self) -> None:
        """Chooses where the upper layers go: on the disk, or in memory if that cannot hold one, as in containers."""
        for place in (self._layers, self._memory):
            self._layers = place
            # Only the machine's own root can have an old folder renamed, or a file's mode changed, without a copy.
            for attribute, self._options in (("trusted", "redirect_dir=on,metacopy=on"), ("user", "userxattr")):
                with suppress(OSError):
                    os.setxattr(self._layers, f"{attribute}.kbisect", b"")
                    trial = tempfile.mkdtemp(dir=self._layers)
                    self._mount_overlay(trial, trial, tempfile.mkdtemp(dir=self._layers))
                    return
        raise OSError("no overlay can be mounted")

    def _mount_overlay(self, lower: str, target: str, layer: str) -> None:
        for name in ("upper", "work"):
            os.makedirs(os.path.join(layer, name), exist_ok=True)
        # By descriptor, since a comma or a colon in a path would be read as part of the options.
        held = [os.open(each, os.O_PATH) for each in (lower, f"{layer}/upper", f"{layer}/work")]
        folders = "lowerdir=/proc/self/fd/{},upperdir=/proc/self/fd/{},workdir=/proc/self/fd/{}".format(*held)
        try:
            linux.mount("overlay", target, kind="overlay", options=f"{folders},volatile,{self._options}")
        finally:
            for descriptor in held:
                os.close(descriptor)

    def _cover(self, path: str) -> None:
        """Makes a path private in the view, with all that is below it, or else read-only."""
        mount = self._mounts[deepest(path, self._mounts)]
        below = [each for each in self._mounts if each != path and within(each, path)]
        below = [each for each in below if not deepest(os.path.dirname(each), below) and os.path.exists(each)]
        if is_the_kernels(path):
            self._let_through(path)
            below = [SHARED_MEMORY] if within(SHARED_MEMORY, path) and os.path.isdir(SHARED_MEMORY) else []
        elif mount.is_read_only or mount.kind == "autofs" or not self._lay_overlay(path):
            linux.mount(path, self._root + path, MS_BIND | MS_REC)
            linux.make_read_only(self._root + path)
            self._covers[path] = _READ_ONLY
            if below and not mount.is_read_only and mount.kind != "autofs":
                # In a user namespace, a folder with a mount below it cannot be a layer. Most of its folders can.
                with suppress(OSError):
                    below = [each.path for each in os.scandir(path) if each.is_dir(follow_symlinks=False)]
        for each in below:
            with suppress(PermissionError, FileNotFoundError):  # the command could not get there either
                self._cover(each)

    def _lay_overlay(self, path: str) -> bool:
        if not os.path.isdir(path):
            return False
        # Shared memory must stay memory, or a GPU could not pin it.
        layer = tempfile.mkdtemp(dir=self._memory if path == SHARED_MEMORY else self._layers)
        upper = os.path.join(layer, "upper")
        # A user namespace cannot copy up a folder of another owner, so those above the likely writes are made now.
        likely = [Path(each) for each in (*self.access.private, *self.access.named) if self._owner]
        folders = {path, *(str(above) for each in likely for above in (each, *each.parents) if above.is_dir())}
        for folder in sorted(each for each in folders if within(each, path)):
            os.mkdir(copy := os.path.normpath(os.path.join(upper, os.path.relpath(folder, path))))
            os.chmod(copy, stat.S_IMODE((status := os.stat(folder)).st_mode) | stat.S_IRWXU)
            with suppress(OSError):
                os.chown(copy, status.st_uid, status.st_gid)
        try:
            self._mount_overlay(path, self._root + path, layer)
        except OSError:
            return False
        self._covers[path] = upper
        return True

    def _let_through(self, path: str) -> None:
        linux.mount(path, self._root + path, MS_BIND | MS_REC)
        self._covers = {each: cover for each, cover in self._covers.items() if not within(each, path)}
        self._covers[path] = _AS_IT_IS

    def _cover_of(self, path: str) -> str:
        return self._covers[deepest(path, self._covers)]

    def _connect_sockets(self) -> None:
        """Binds each Unix socket into the view. Seen through an overlay it is another, at which no server listens."""
        with suppress(OSError):
            for found in set(re.findall(rb" \d+ (/.*)", Path("/proc/net/unix").read_bytes())):
                path = os.path.realpath(os.fsdecode(found))
                if self._cover_of(path) not in (_AS_IT_IS, _READ_ONLY):
                    with suppress(OSError):
                        if stat.S_ISSOCK(os.stat(path).st_mode):
                            linux.mount(path, self._root + path, MS_BIND)

    def _check_working_folder(self) -> None:
        """Raises `OSError` if writes in the working folder would be refused, so that another kind of view is tried."""
        cwd = self.access.cwd
        if not os.access(cwd, os.W_OK) or self.access.is_shared(cwd):
            return
        if self._cover_of(cwd) == _READ_ONLY:
            raise OSError("no overlay can be laid over the working folder")
        if self._is_foreign(cwd) and os.stat(cwd).st_mode & stat.S_ISGID:
            raise OSError("the working folder's files belong to a group that a user namespace cannot have")

    def _is_foreign(self, place: str) -> bool:
        """Returns whether a file has an owner that the overlay cannot give to a copy."""
        with suppress(OSError):
            status = os.lstat(place)
            return self._owner is not None and (status.st_uid, status.st_gid) != self._owner
        return False

    def _own_files(self) -> Iterator[str]:
        for path, upper in self._covers.items():
            if upper not in (_AS_IT_IS, _READ_ONLY) and path != SHARED_MEMORY:
                for folder, _, names in os.walk(top := self.place_of(upper)):
                    yield from (os.path.join(path, folder[len(top) + 1 :], name) for name in names)

    def _admit(self, use: Use, pid: int) -> str | None:
        path = resolved(use, pid, lambda step, _: link_target(self.place_of(step)))
        top = deepest(path, self._covers)
        if self._covers[top] == _READ_ONLY:
            return path if would_change(path, use.effect) else None
        if self._covers[top] == _AS_IT_IS:
            return None
        if self._owner:
            above = (str(each) for each in Path(path).parents if within(str(each), top))
            if any(self._is_foreign(self.place_of(each)) for each in above):
                return path if would_change(path, use.effect) else None
        try:
            self._make_own(self.place_of(path), use.effect)
        except OSError:
            return path if would_change(path, use.effect) else None
        return None

    def _make_own(self, place: str, effect: FileEffect) -> None:
        """Does by a copy what an overlay cannot without privileges: move an old folder, or change another's file."""
        if os.path.islink(place) or effect not in (
            FileEffect.WRITE,
            FileEffect.OVERWRITE,
            FileEffect.EDIT,
            FileEffect.MOVE,
        ):
            return
        draft = os.path.join(os.path.dirname(place), f".kbisect-{os.getpid()}")
        if effect == FileEffect.MOVE and os.path.isdir(place):
            try:
                os.rename(place, draft)
            except OSError as error:
                if error.errno not in (errno.EXDEV, errno.EOVERFLOW):
                    return
                shutil.copytree(place, draft, symlinks=True)
                shutil.rmtree(place)
            os.rename(draft, place)
        elif (
            os.path.isfile(place)
            and self._is_foreign(place)
            and (effect == FileEffect.MOVE or os.access(place, os.W_OK))
        ):
            shutil.copy2(place, draft)
            os.rename(draft, place)


def _mounts() -> dict[str, _Mount]:
    """Returns the topmost mount at each mount point."""
    mounts = {"/": _Mount("", False)}
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        fields = line.split(b" ")
        point = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), fields[4])
        kind = fields[fields.index(b"-", 6) + 1]
        mounts[os.fsdecode(point)] = _Mount(os.fsdecode(kind), b"ro" in fields[5].split(b","))
    return mounts
