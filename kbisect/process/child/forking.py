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

from kbisect.instrument.hooks import after_import

_TEMPLATE_ENVIRONMENT = {
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}
_FORK_AWARE_THREADS = {"jemalloc_bg_thd"}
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
        self._added = [name for name in _TEMPLATE_ENVIRONMENT if name not in os.environ]
        os.environ.update({name: _TEMPLATE_ENVIRONMENT[name] for name in self._added})
        before = dict(os.environ)

        def restrain_torch(torch: Any) -> None:
            self.environment_at_torch_import = {
                name: value for name, value in os.environ.items() if before.get(name) != value
            }
            self._threads, self._set_threads = torch.get_num_threads(), torch.set_num_threads
            torch.set_num_threads(1)
            torch.set_num_threads = self._remember_threads
            # What torch.cuda.is_available() and device_count() ask the driver.
            for owner, name in ((torch._C, "_cuda_getDeviceCount"), (torch.cuda, "_device_count_nvml")):
                if ask := getattr(owner, name, None):
                    setattr(owner, name, self._from_afar(ask))

        after_import("torch", restrain_torch)
        # A progress bar starts a thread to watch itself, and never ends it.
        after_import("tqdm.std", lambda module: setattr(module.tqdm, "monitor_interval", 0))

    def _remember_threads(self, count: int) -> None:
        self._threads = count
        self._set_threads(count)

    def _from_afar(self, ask: Callable[[], int]) -> Callable[[], int]:
        """Merely counting GPUs starts the driver, so a template has a throwaway child count them."""
        remembered = functools.cache(lambda: _in_a_child(ask))
        return lambda: remembered() if self._imposed and not cuda_has_started() else ask()

    def lift(self) -> None:
        self._imposed = False
        for name in self._added:
            if os.environ.get(name) == _TEMPLATE_ENVIRONMENT[name]:
                del os.environ[name]
        if self._threads:
            sys.modules["torch"].set_num_threads = self._set_threads  # type: ignore[attr-defined]
            self._set_threads(self._threads)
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


def why_fork_is_unsafe() -> str | None:
    if cuda_has_started():
        return "started CUDA"
    # OpenBLAS ends its own threads before a fork. This one lets it, so that only the dangerous ones are counted.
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
    return sum(name not in _FORK_AWARE_THREADS for name in names) > 1
