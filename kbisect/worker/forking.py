"""Keeping a template fit to fork, and telling when the user's code has made it unfit.

A child hangs if its parent has used OpenMP or Inductor's thread pool, and cannot use CUDA if its parent has started
it. So a template runs on one thread, and each trial takes back the settings that it would have had.
"""

import ctypes
import os
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from kbisect.worker.imports import after_import

_TEMPLATE_ENVIRONMENT = {
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # torch.cuda.is_available() then leaves CUDA alone
    "TOKENIZERS_PARALLELISM": "false",
}
_FORK_AWARE_THREADS = {"jemalloc_bg_thd"}
_PATIENCE_WITH_THREADS = 0.5
_CUDA_SUCCESS = 0


class Restraint:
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

        after_import("torch", restrain_torch)
        # A progress bar starts a thread to watch itself, and never ends it.
        after_import("tqdm.std", lambda module: setattr(module.tqdm, "monitor_interval", 0))

    def _remember_threads(self, count: int) -> None:
        self._threads = count
        self._set_threads(count)

    def lift(self) -> None:
        for name in self._added:
            if os.environ.get(name) == _TEMPLATE_ENVIRONMENT[name]:
                del os.environ[name]
        if self._threads:
            sys.modules["torch"].set_num_threads = self._set_threads  # type: ignore[attr-defined]
            self._set_threads(self._threads)
        config: Any = sys.modules.get("torch._inductor.config")
        if config and "TORCHINDUCTOR_COMPILE_THREADS" in self._added and config.compile_threads == 1:
            config.compile_threads = config.decide_compile_threads()


def why_fork_is_unsafe() -> str | None:
    if _cuda_has_started():
        return "started CUDA"
    # OpenBLAS ends its own threads before a fork. This one lets it, so that only the dangerous ones are counted.
    if (pid := os.fork()) == 0:
        os.kill(os.getpid(), 9)
    with suppress(ChildProcessError):
        os.waitpid(pid, 0)
    give_up = time.monotonic() + _PATIENCE_WITH_THREADS
    while _has_other_threads():
        if time.monotonic() > give_up:
            return "started threads"
        time.sleep(0.01)
    return None


def _cuda_has_started() -> bool:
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
