"""Profiling on ROCm, through rocprofv3 and its SQLite output."""

import re
import shutil
import sqlite3
import subprocess
from contextlib import closing
from pathlib import Path
from typing import Any

from kbisect.model.rows import Report, RocprofRow
from kbisect.workloads.kernelbench.hints import Launch, summarise

_LIBRARY_KERNELS = re.compile(r"at::native|^Cijk_|rocblas|miopen|hipblas|rocprim|__amd_rocclr", re.IGNORECASE)


def profile(command: list[str], folder: Path, runs: int, call_ms: float) -> Report | None:
    """None where rocprofv3 is missing or gave nothing."""
    if not shutil.which("rocprofv3"):
        return None
    options = ["--kernel-trace", "--output-format", "rocpd", "-d", str(folder), "-o", "kbisect"]
    subprocess.run(["rocprofv3", *options, "--", *command], check=False)
    try:
        databases = sorted(folder.rglob("*_results.db"), key=lambda path: path.stat().st_size)
        return read_database(databases[-1], runs, call_ms) if databases else None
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


def _launch(row: dict[str, Any]) -> Launch:
    block = [row[f"workgroup_{axis}"] for axis in "xyz"]
    # ROCm counts a grid in work-items, not in blocks.
    grid = [-(-row[f"grid_{axis}"] // max(1, size)) for axis, size in zip("xyz", block, strict=True)]
    return Launch(
        row["name"],
        row["duration"] / 1e6,
        grid,
        block,
        row.get("lds_size", row.get("lds_block_size")),
        row.get("vgpr_count", row.get("arch_vgpr_count")),
        row.get("scratch_size"),
    )
