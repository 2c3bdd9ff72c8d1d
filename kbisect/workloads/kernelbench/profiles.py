"""Which kernels a solution runs, and what might make it faster: by torch's profiler, or on ROCm by rocprofv3."""

import gc
import json
import math
import re
import shutil
import sqlite3
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.profiler import ProfilerActivity

from kbisect.execution.observation import wait_for_device
from kbisect.model.trial import KernelRow, Report, RocprofRow
from kbisect.process.jobs import Job, Worker

RUNS = 5
# Kernels with less of the time than this are not worth a hint.
_LEAST_SHARE = 0.05
_SMALL_BLOCK = 64
_HEAVY_SHARED_BYTES = 48 << 10
_MOST_REGISTERS = 255
_UNEVEN = 0.25
_MOST_HOST_SHARE = 0.5
_LIBRARY_KERNELS = re.compile(r"at::native|^Cijk_|rocblas|miopen|hipblas|rocprim|__amd_rocclr", re.IGNORECASE)


def profile(run: Callable[[], object], call_ms: float, worker: Worker, repeat: Job[None]) -> Report:
    """Profiles `run`. `repeat` does the same runs, for a profiler that needs a process of its own."""
    on_gpu = torch.cuda.is_initialized()
    if on_gpu and torch.version.hip and (report := _rocprof(worker, repeat, call_ms)):
        return report
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
    with torch.profiler.profile(activities=activities) as profiler:
        for _ in range(RUNS):
            run()
        wait_for_device()
    if not on_gpu:
        outermost = (event for event in profiler.events() if event.cpu_parent is None)
        launches = [KernelLaunch(event.name, event.cpu_time_total / 1e3) for event in outermost]
        return summarise(launches, RUNS, None, has_custom=_has_loaded_native_code(worker.folder))
    trace = worker.folder / "trace.json"
    profiler.export_chrome_trace(str(trace))
    operators = (event for event in profiler.events() if event.name.startswith("aten::"))
    from_torch = {kernel.name for event in operators for kernel in event.kernels}
    spills = _triton_spills()
    launches = [
        KernelLaunch(
            event["name"],
            event["dur"] / 1e3,
            event["args"].get("grid"),
            event["args"].get("block"),
            event["args"].get("shared memory"),
            event["args"].get("registers per thread"),
            spills.get(event["name"]),
        )
        for event in json.loads(trace.read_text())["traceEvents"]
        if event.get("cat") == "kernel"
    ]
    return summarise(launches, RUNS, call_ms, has_custom=any(launch.name not in from_torch for launch in launches))


def _triton_spills() -> dict[str, int]:
    """Returns the register spills of each Triton kernel by its name, which the profiler does not see."""
    kind = getattr(sys.modules.get("triton.compiler.compiler"), "CompiledKernel", None)
    return {each.name: getattr(each, "n_spills", 0) for each in gc.get_objects() if type(each) is kind}


def _has_loaded_native_code(folder: Path) -> bool:
    inductor = sys.modules.get("torch._inductor.codecache")
    return any(folder.glob("extensions/**/*.so")) or bool(inductor and inductor.PyCodeCache.modules)


class KernelLaunch(NamedTuple):
    name: str
    ms: float
    grid: list[int] | None = None  # in blocks
    block: list[int] | None = None
    shared_bytes: int | None = None
    registers: int | None = None
    spills: int | None = None


def summarise(launches: list[KernelLaunch], runs: int, call_ms: float | None, has_custom: bool) -> Report:
    """Returns the kernels and hints for the launches of `runs` calls. `call_ms` is one call's time on the host."""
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


def _kernel(launches: list[KernelLaunch], runs: int, total: float) -> KernelRow:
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


def _rocprof(worker: Worker, repeat: Job[None], call_ms: float) -> Report | None:
    """Runs a job under rocprofv3 and returns its report, or None where rocprofv3 is missing or gave nothing."""
    if not shutil.which("rocprofv3"):
        return None
    folder = worker.folder / "rocprof"
    options = ["--kernel-trace", "--output-format", "rocpd", "-d", str(folder), "-o", "kbisect"]
    subprocess.run(["rocprofv3", *options, "--", *worker.standalone(repeat)], check=False)
    try:
        databases = sorted(folder.rglob("*_results.db"), key=lambda path: path.stat().st_size)
        return read_database(databases[-1], RUNS, call_ms) if databases else None
    except (sqlite3.Error, KeyError) as error:
        print(f"kbisect: rocprofv3's database could not be read ({error!r}), so torch.profiler is used")
        return None


def read_database(path: Path, runs: int, call_ms: float) -> Report:
    with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as database:
        database.row_factory = sqlite3.Row
        rows = [dict(row) for row in database.execute("SELECT * FROM kernels")]
    # Making the inputs and the weights launches kernels too, but fewer times than there were runs.
    names = [row["name"] for row in rows]
    repeated = {name for name in set(names) if names.count(name) >= runs}
    launches = [_launch(row) for row in rows if row["name"] in repeated]
    report = summarise(launches, runs, call_ms, has_custom=any(not _LIBRARY_KERNELS.search(name) for name in repeated))
    metrics: list[RocprofRow] = [
        {
            "kernel_name": kernel["name"],
            "duration_ms": kernel["time_ms"],
            "l2_cache_hit_rate": None,  # a kernel trace has no counters
            "mfma_utilization_pct": None,
            "optimization_hints": kernel["hints"],
            "raw_metrics": {
                key: value for key, value in rows[names.index(kernel["name"])].items() if not isinstance(value, bytes)
            },
        }
        for kernel in report["kernels"]
    ]
    return report | {"rocprof_metrics": metrics}


def _launch(row: dict[str, Any]) -> KernelLaunch:
    block = [row[f"workgroup_{axis}"] for axis in "xyz"]
    # ROCm counts a grid in work-items, not in blocks.
    grid = [-(-row[f"grid_{axis}"] // max(1, size)) for axis, size in zip("xyz", block, strict=True)]
    return KernelLaunch(
        row["name"],
        row["duration"] / 1e6,
        grid,
        block,
        row.get("lds_size", row.get("lds_block_size")),
        row.get("vgpr_count", row.get("arch_vgpr_count")),
        row.get("scratch_size"),
    )
