"""How many trials this machine has room for side by side, judged by what a trial has taken while it ran alone.

The whole machine is measured, so the work of other programs counts against the trial, and never in its favour.
"""

import functools
import math
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from kbisect.process.gpus import visible_gpus

MOST_TRIALS = 4  # a further one would mostly run what the search turns out not to need
LEAST_SECONDS = 2.0  # a quicker trial is not worth running ahead
_SHARE_OF_THE_FREE = 0.5
CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


class Usage(NamedTuple):
    """The state of the machine at one moment."""

    idle_seconds: float  # of the cores that this process may use, since the machine started
    free_memory: int
    free_disk: int

    @classmethod
    def now(cls, folder: Path) -> "Usage":
        times = psutil.cpu_times(percpu=True)
        idle = sum(times[core].idle for core in _cores() if core < len(times))
        return cls(idle, psutil.virtual_memory().available, shutil.disk_usage(folder).free)


class Headroom:
    def __init__(self) -> None:
        self.trials = 1
        self._seconds = self._idle_seconds = 0.0
        self._quickest, self._memory, self._disk = math.inf, 1, 1

    def note(self, seconds: float, before: Usage, during: list[Usage]) -> None:
        """Takes in a trial that has run alone, and how the machine stood before it began and while it ran."""
        self._seconds += seconds
        self._idle_seconds += during[-1].idle_seconds - before.idle_seconds
        self._quickest = min(self._quickest, seconds)
        self._memory = max(self._memory, *(before.free_memory - each.free_memory for each in during))
        self._disk = max(self._disk, *(before.free_disk - each.free_disk for each in during))
        if self._quickest < LEAST_SECONDS or _has_gpus():
            self.trials = 1
            return
        busy = max(1.0, len(_cores()) - self._idle_seconds / self._seconds)
        by_cores = round(min([len(_cores()), *_cpu_quotas()]) / busy)
        memory = min([before.free_memory, *_memory_below_limits()])
        by_room = int(_SHARE_OF_THE_FREE * min(memory / self._memory, before.free_disk / self._disk))
        self.trials = max(1, min(MOST_TRIALS, by_cores, by_room))


def usable_cores() -> int:
    return len(_cores())


def _cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


@functools.cache
def _has_gpus() -> bool:
    """Tells whether trials may share a GPU. Each would then disturb the timings by which autotuners pick kernels."""
    return bool(visible_gpus())


def _cpu_quotas() -> Iterator[float]:
    numbers = [*_in_cgroups("cpu.max"), *_in_cgroups("cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return (quota / period for quota, period in numbers if quota > 0)


def _memory_below_limits() -> Iterator[int]:
    old, new = ("memory.limit_in_bytes", "memory.usage_in_bytes"), ("memory.max", "memory.current")
    return (limit - used for limit, used in [*_in_cgroups(*old), *_in_cgroups(*new)])


def _in_cgroups(*names: str) -> Iterator[list[int]]:
    """Yields the numbers in these files, for each control group round this process that sets them.

    A container or a batch job sees all the machine's cores and memory, and may use only a part.
    """
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        for folder in (own, *own.parents):
            with suppress(OSError, ValueError):  # where there is no limit, the file is missing or says "max"
                texts = ((CGROUPS / controllers / folder / name).read_text() for name in names)
                yield [int(word) for text in texts for word in text.split()]
