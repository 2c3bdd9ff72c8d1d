"""Keeping a template fit to fork, and telling when the user's code has made it unfit.

A child hangs if its parent has used OpenMP or Inductor's thread pool, and cannot use CUDA if its parent has started
it. So a template runs on one thread, and each trial takes back the settings that it would have had.
"""

import ctypes
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from kbisect.instrument import internals
from kbisect.instrument.patches import after_import, patch, wrap
from kbisect.model import quirks

_PATIENCE_WITH_THREADS = 0.5
_CUDA_SUCCESS = 0


class ForkSafety:
    """The settings that a template runs under, and those that its trials get back."""

    def __init__(self) -> None:
        self._added: list[str] = []
        self._threads: int | None = None
        self._imposed = False
        self.environment_at_torch_import: dict[str, str] = {}

    def impose(self) -> None:
        if self._imposed:
            return
        self._imposed = True
        self._added = [name for name in quirks.NO_THREAD_POOLS if name not in os.environ]
        os.environ.update({name: quirks.NO_THREAD_POOLS[name] for name in self._added})
        before = dict(os.environ)

        def restrain_torch(torch: Any) -> None:
            self.environment_at_torch_import = {
                name: value for name, value in os.environ.items() if before.get(name) != value
            }
            self._threads = torch.get_num_threads()
            torch.set_num_threads(1)
            self._restraint = wrap(torch, "set_num_threads", self._remember_threads)
            for name in ("gpus_are_counted", "gpus_are_listed"):
                internals.intercept(name, self._count_gpus)

        after_import("torch", restrain_torch)
        # A progress bar starts a thread to watch itself, and never ends it.
        after_import("tqdm.std", lambda module: patch(module.tqdm, "monitor_interval", 0))

    def _remember_threads(self, set_threads: Callable[[int], None], count: int) -> None:
        self._threads = count
        set_threads(count)

    def _count_gpus(self, ask: Callable[[], int]) -> int:
        """Has a throwaway child count the GPUs for a template, since merely counting them starts the driver."""
        return _counted_in_a_child(ask) if self._imposed and not cuda_has_started() else ask()

    def lift(self) -> None:
        self._imposed = False
        for name in self._added:
            if os.environ.get(name) == quirks.NO_THREAD_POOLS[name]:
                del os.environ[name]
        if self._threads:
            self._restraint.close()
            sys.modules["torch"].set_num_threads(self._threads)
        config: Any = sys.modules.get("torch._inductor.config")
        if config and "TORCHINDUCTOR_COMPILE_THREADS" in self._added and config.compile_threads == 1:
            config.compile_threads = config.decide_compile_threads()


safety = ForkSafety()  # inherited from the templates above this process


def _in_a_child(ask: Callable[[], int]) -> int:
    answer, tell = os.pipe()
    if (pid := os.fork()) == 0:
        try:
            os.write(tell, str(ask()).encode())
        finally:
            os.kill(os.getpid(), signal.SIGKILL)
    os.close(tell)
    with os.fdopen(answer) as pipe:
        text = pipe.read()
    with suppress(ChildProcessError):
        os.waitpid(pid, 0)
    return int(text or 0)


_counted_in_a_child = functools.cache(_in_a_child)


def why_fork_is_unsafe() -> str | None:
    if cuda_has_started():
        return "started CUDA"
    # OpenBLAS ends its own threads before a fork. So fork once for nothing, and only dangerous threads are left.
    _in_a_child(int)
    give_up = time.monotonic() + _PATIENCE_WITH_THREADS
    while _has_other_threads():
        if time.monotonic() > give_up:
            return "started threads"
        time.sleep(0.01)
    return None


def cuda_has_started() -> bool:
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == _CUDA_SUCCESS)


def _has_other_threads() -> bool:
    try:
        names = [(task / "comm").read_text().strip() for task in Path("/proc/self/task").iterdir()]
    except OSError:
        return threading.active_count() > 1 or sys.platform == "linux"
    return sum(name not in quirks.FORK_AWARE_THREADS for name in names) > 1
