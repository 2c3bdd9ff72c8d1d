"""Kernel launches summed up by name, with hints. The same for every profiler."""

import math
import statistics
from collections import defaultdict
from typing import NamedTuple

from kbisect.model.rows import KernelRow, Report

# Kernels with less of the time than this are not worth a hint.
_LEAST_SHARE = 0.05
_SMALL_BLOCK = 64
_HEAVY_SHARED_BYTES = 48 << 10
_MOST_REGISTERS = 255
_UNEVEN = 0.25
_MOST_HOST_SHARE = 0.5


class Launch(NamedTuple):
    name: str
    ms: float
    grid: list[int] | None = None  # in blocks
    block: list[int] | None = None
    shared_bytes: int | None = None
    registers: int | None = None
    spills: int | None = None


def summarise(launches: list[Launch], runs: int, call_ms: float | None, has_custom: bool) -> Report:
    """`launches` are those of `runs` calls. `call_ms` is the time of one call as the host saw it."""
    by_name = defaultdict(list)
    for launch in launches:
        by_name[launch.name].append(launch)
    total = sum(launch.ms for launch in launches)
    kernels = sorted((_kernel(same, runs, total) for same in by_name.values()), key=lambda kernel: -kernel["time_ms"])
    hints = [f"{kernel['name'][:60]}: {hint}" for kernel in kernels for hint in kernel["hints"]]
    if call_ms and launches and (host := 1 - total / runs / call_ms) > _MOST_HOST_SHARE:
        hints.append(f"{host:.0%} of the time is spent on the host: fuse launches, or use a CUDA graph")
    if not has_custom:
        hints.append("no custom kernel ran: all the work was done by torch's own")
    return {"kernels": kernels, "hints": hints}


def _kernel(launches: list[Launch], runs: int, total: float) -> KernelRow:
    longest = max(launches, key=lambda launch: launch.ms)
    time = sum(launch.ms for launch in launches)
    share = time / total if total else 0.0
    hints = []
    if longest.block and (threads := math.prod(longest.block)) < _SMALL_BLOCK:
        hints.append(f"small blocks of {threads} threads leave the device idle")
    if (longest.shared_bytes or 0) > _HEAVY_SHARED_BYTES:
        hints.append(f"heavy shared memory, {(longest.shared_bytes or 0) >> 10} KiB a block, limits occupancy")
    if longest.spills or (longest.registers or 0) >= _MOST_REGISTERS:
        hints.append("registers spill to local memory" if longest.spills else "it uses every register, and may spill")
    alike = [launch.ms for launch in launches if launch.grid and launch.grid == longest.grid]
    if len(alike) > 2 and statistics.stdev(alike) > _UNEVEN * statistics.fmean(alike):
        hints.append(f"uneven times for one launch shape, {min(alike):.3g} to {max(alike):.3g} ms")
    return {
        "name": longest.name,
        "calls": len(launches) / runs,
        "time_ms": time / runs,
        "share": share,
        "grid": longest.grid,
        "block": longest.block,
        "shared_memory_bytes": longest.shared_bytes,
        "registers": longest.registers,
        "hints": hints if share >= _LEAST_SHARE else [],
    }
