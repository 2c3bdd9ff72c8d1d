"""One interpreter started with one environment, and the templates forked from it."""

import os
import selectors
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from kbisect.errors import UsageError
from kbisect.model.places import python_calling
from kbisect.process.child.preparations import Load
from kbisect.process.handle import Process
from kbisect.process.messages import Notice, Output
from kbisect.process.task import Limit, Task

_SECONDS_TO_CLEAN_UP = 10
# A new process spends half its time on large tensors in page faults. This moves no allocation, so it hides no fault.
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


class TemplateTree:
    def __init__(
        self,
        selector: selectors.BaseSelector,
        environment: dict[str, str],
        cwd: str | None,
        scratch: Path,
        notify: Callable[[Notice], None],
    ) -> None:
        ours, theirs = socket.socketpair()
        their_lifeline, self._lifeline = os.pipe()
        output, their_output = os.pipe()
        arguments = [str(theirs.fileno()), str(their_lifeline), str(scratch)]
        # Left over from a run of torch's own bisector, these would switch parts of the compiler off.
        ambient = {name: value for name, value in os.environ.items() if not name.startswith("TORCH_BISECT_")}
        try:
            self._keeper = subprocess.Popen(
                python_calling("kbisect.process.child.keeper", *arguments),
                env=HUGE_PAGES | ambient | environment,
                cwd=cwd,
                stdin=subprocess.DEVNULL,
                stdout=their_output,
                stderr=their_output,
                pass_fds=(theirs.fileno(), their_lifeline),
                start_new_session=True,
            )
        except OSError as error:
            raise UsageError(f"Cannot start a worker in {cwd or 'this folder'}: {error.strerror}.") from error
        finally:
            theirs.close()
            os.close(their_lifeline)
            os.close(their_output)
        started = Task(Load(), Limit(0, 0), lambda data: notify(Output(None, data)), ended=True)
        self.bare = Process(selector, started, scratch / "none", ours, output, notify)
        self.bare.is_template = True
        self.cold = self.bare  # has inherited nothing but imports and the hunt's setup
        self.warm: Process | None = None
        self.compiler: Process | None = None  # where the warm one has only imported a script's libraries
        self.environment, self.has_loaded = environment, False

    @property
    def is_broken(self) -> bool:
        return any(each and each.is_gone for each in (self.bare, self.cold, self.warm, self.compiler))

    def close(self) -> None:
        with suppress(OSError):
            os.write(self._lifeline, b"q")
        os.close(self._lifeline)
        with suppress(subprocess.TimeoutExpired):
            self._keeper.wait(_SECONDS_TO_CLEAN_UP)
        self.bare.lose()
