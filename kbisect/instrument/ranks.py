"""One rank of a distributed job: its own output, its own stack, and the collectives that it has made."""

from __future__ import annotations

import faulthandler
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from . import internals
from .patches import after_import, patch, wrap

STACK_FILE, COLLECTIVE_FILE = "rank-{}.stack", "rank-{}.collective"  # in the trial's folder
_RECORD_BYTES = 200


class Rank:
    """What is known of this process as a rank. `number` is None in a process that is none."""

    current: Rank | None = None

    def __init__(self) -> None:
        self.number, self.size = os.environ.get("RANK"), 1
        with suppress(ValueError):
            self.size = int(os.environ.get("WORLD_SIZE", 1))
        self.count = 0  # of its collectives
        self.kinds: set[str] = set()
        self.refusal: tuple[int, Exception] | None = None  # a thread, and what its collectives raise
        self._library: Any = None
        self._record: int | None = None  # the file that holds its last collective

    def watch(self, folder: str, shared_output: int, report: Callable[..., None]) -> None:
        """Starts to watch this process. `shared_output` is the inode of the pipe that the whole command writes to."""
        Rank.current, self._folder, self._shared_output, self._report = self, folder, shared_output, report
        # A rank's own helpers inherit its variables, so only the first process of each number is that rank.
        if self.number is not None and self.size > 1 and not os.path.exists(self._path(STACK_FILE)):
            self._stand_apart()
        after_import("torch.distributed.distributed_c10d", lambda home: wrap(home, "init_process_group", self._join))

    def _path(self, pattern: str) -> str:
        return os.path.join(self._folder, pattern.format(self.number))

    def _stand_apart(self) -> None:
        """Gives this rank a file for its stacks, and a pipe for the output that it would have shared."""
        stack = os.open(self._path(STACK_FILE), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        enable_crash_dumps(stack)
        faulthandler.register(signal.SIGUSR2, stack)
        with suppress(OSError):
            if shared := [each for each in (1, 2) if os.fstat(each).st_ino == self._shared_output]:
                os.mkfifo(path := os.path.join(self._folder, name := f"output-{os.getpid()}"))
                self._report("output", name=name)
                pipe = os.open(path, os.O_WRONLY)
                for each in shared:
                    os.dup2(pipe, each)
                os.close(pipe)

    def _join(self, usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result, torch = usual(*args, **kwargs), sys.modules["torch"]
        self.number, self.size = str(torch.distributed.get_rank()), torch.distributed.get_world_size()
        self._report("joined", size=self.size)
        if self.size > 1 and self._library is None:
            self._stand_apart()
            self._record = os.open(self._path(COLLECTIVE_FILE), os.O_WRONLY | os.O_CREAT, 0o600)
            self._library = self.meet_collectives(torch)
        return result

    def meet_collectives(self, torch: Any) -> Any:
        """Meets each collective in torch's dispatcher, which DDP's go through too, for as long as the result lives."""
        library, meet = torch.library.Library("c10d", "IMPL"), internals.untraced(Rank._on_collective)
        self._below = internals.dispatch_keys_after(internals.DispatchKey.BackendSelect)
        for name in (each.partition("::")[2] for each in internals.op_names() if each.startswith("c10d::")):
            library.m.impl(
                name, "BackendSelect", functools.partial(meet, self, name, getattr(torch.ops.c10d, name).default), True
            )
        return library

    def _on_collective(self, name: str, op: Any, keys: Any, *args: Any, **kwargs: Any) -> Any:
        if self.refusal and (self.refusal[0] == threading.get_ident() or internals.backward_task() >= 0):
            raise self.refusal[1]
        first: Any = next(iter(args), None)
        while isinstance(first, list) and first:
            first = first[0]
        with internals.without_function_modes():
            what = f" of {first.dtype}{list(first.shape)}".replace("torch.", "") if hasattr(first, "shape") else ""
            self.count += 1
            self.kinds.add(kind := name.strip("_").replace("_base", ""))
            if self._record is not None:
                os.pwrite(self._record, f"{self.count} {kind}{what}".ljust(_RECORD_BYTES).encode(), 0)
            return op.redispatch(keys & self._below, *args, **kwargs)


enable_crash_dumps = faulthandler.enable  # taken now, since the script's own calls of it are turned off


def this_rank() -> Rank:
    """Returns the rank that is being watched. A command has this file under two names, and either may hold it."""
    homes = (sys.modules.get(f"{package}.ranks") for package in ("_kbisect_instrument", "kbisect.instrument"))
    return next((home.Rank.current for home in homes if home and home.Rank.current), None) or Rank()


def refusing_collectives(refusal: Exception) -> AbstractContextManager[Any]:
    """Has each collective raise, while kbisect runs the user's code again on this rank alone."""
    return patch(rank, "refusal", (threading.get_ident(), refusal)) if (rank := this_rank()).size > 1 else nullcontext()
