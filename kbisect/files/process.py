"""Starting a process in the best private view that this machine allows, and supervising it."""

import errno
import json
import os
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from kbisect.errors import KbisectError, OwnTrouble
from kbisect.files import syscalls
from kbisect.files.overlay import Overlay
from kbisect.files.stand_in import StandIn
from kbisect.files.syscalls import SystemCall, Use
from kbisect.files.view import Access, View

_KINDS = (Overlay, StandIn)
_MOST_DESCRIPTORS = 8


class RealFiles(View):
    """No view at all, for a user who has allowed writes everywhere."""

    name = "none"

    def prepare(self) -> None:
        pass

    def enter(self) -> tuple[int | None, list[int], Any]:
        os.chdir(self.access.cwd)
        return None, [], None

    def place_of(self, path: str) -> str:
        return path

    def _own_files(self) -> Iterator[str]:
        return iter(())

    def _admit(self, use: Use, pid: int) -> str | None:
        return None


class ViewedProcess:
    """A fork of this process that does its work in a private view."""

    def __init__(self, folder: str, access: Access, work: Callable[[View], NoReturn]) -> None:
        """Starts the fork, or raises `OwnTrouble` if no view can be had. `folder` is the caller's to remove."""
        self.returncode: int | None = None
        self._fault = ""
        reasons = []
        for kind in (RealFiles,) if "/" in access.allowed else _KINDS:
            os.makedirs(own := os.path.join(folder, kind.name))
            self.view: View = kind(own, access)
            try:
                self.view.prepare()
                self._start(work)
                return
            except OSError as error:
                reasons.append(f"{kind.name}: {error.strerror or error}")
        raise OwnTrouble(
            "This machine offers no way to keep a command from changing your files, so nothing was run "
            f"({'; '.join(reasons)}). Run it where user namespaces or Landlock are allowed. Or make a copy of "
            "whatever it may overwrite, and give --allow-writes / to let it write anywhere."
        )

    @property
    def trouble(self) -> str:
        """Why the run cannot be trusted to have gone as it would have without its view, if it cannot."""
        if self._fault or not self.view.refused:
            return self._fault
        path = self.view.refused[0]
        return (
            f"The command tried to change {path}, and kbisect refused, because {self.view.why_refused}. Have it write "
            "in the working folder by a relative path. Or let those writes reach your real files, with --allow-writes "
            f"{path if os.path.isdir(path) else os.path.dirname(path)} ."
        )

    def poll(self) -> int | None:
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self, seconds: float) -> None:
        """Returns when the process has ended, or after this long."""
        give_up = time.monotonic() + seconds
        while self.poll() is None and time.monotonic() < give_up:
            time.sleep(0.001)

    def _start(self, work: Callable[[View], NoReturn]) -> None:
        ours, theirs = socket.socketpair()
        self.pid = os.fork()
        if self.pid == 0:
            ours.close()
            self._enter(theirs, work)
        theirs.close()
        with ours, ours.makefile("rb") as rest:
            opening, descriptors, _, _ = socket.recv_fds(ours, 1, _MOST_DESCRIPTORS)
            report = json.loads(opening + rest.read() or '{"error": "its process died"}')
        if "error" in report:
            os.waitpid(self.pid, 0)
            raise OSError(report["error"])
        listener = descriptors.pop() if report["listens"] else None
        self.view.attach(descriptors, report["facts"])
        if listener is not None:
            threading.Thread(target=syscalls.answer, args=(listener, self._decide), daemon=True).start()

    def _enter(self, supervisor: socket.socket, work: Callable[[View], NoReturn]) -> NoReturn:
        """Enters the view and does the work, in the fork. It must never return into the supervisor's code."""
        try:
            with supervisor:
                try:
                    listener, held, facts = self.view.enter()
                except OSError as error:
                    supervisor.sendall(json.dumps({"error": str(error.strerror or error)}).encode())
                    os._exit(0)
                if listener is not None:
                    held.append(listener)
                socket.send_fds(supervisor, [b" "], held)
                supervisor.sendall(json.dumps({"listens": listener is not None, "facts": facts}).encode())
            for descriptor in held:
                os.close(descriptor)
            work(self.view)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(KbisectError.exit_code)

    def _decide(self, call: SystemCall) -> int | None:
        try:
            return self.view.decide(call)
        except Exception as error:  # such as a full disk. The call must not go on to a file that is not ready for it
            self._fault = self._fault or f"kbisect could not keep a write to {call.uses[0].path} private: {error!r}."
            return errno.EIO


def execute(argv: list[str], environment: dict[str, str]) -> NoReturn:
    """Replaces this process with a command, as a shell would."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(argv[0], argv, environment)
    except OSError as error:
        os.write(2, os.fsencode(f"error: cannot execute {argv[0]}: {error.strerror}\n"))
        os._exit(126)
