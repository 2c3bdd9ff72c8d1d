"""Which kernels a solution runs, and what might make it faster."""

import gc
import json
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity

from kbisect.execution.observing import wait_for_device
from kbisect.model.rows import Report
from kbisect.process.jobs import Job, Worker
from kbisect.workloads.kernelbench import rocprof
from kbisect.workloads.kernelbench.hints import Launch, summarise

RUNS = 5


def profile(run: Callable[[], object], call_ms: float, worker: Worker, repeat: Job[None]) -> Report:
    """`repeat` does the same runs, for a profiler that needs a process of its own."""
    on_gpu = torch.cuda.is_initialized()
    if (
        on_gpu
        and torch.version.hip
        and (report := rocprof.profile(worker.standalone(repeat), worker.folder / "rocprof", RUNS, call_ms))
    ):
        return report
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
    with torch.profiler.profile(activities=activities) as profiler:
        for _ in range(RUNS):
            run()
        wait_for_device()
    if not on_gpu:
        launches = [
            Launch(event.name, event.cpu_time_total / 1e3) for event in profiler.events() if event.cpu_parent is None
        ]
        return summarise(launches, RUNS, None, has_custom=_has_loaded_native_code(worker.folder))
    trace = worker.folder / "trace.json"
    profiler.export_chrome_trace(str(trace))
    from_torch = {
        kernel.name for event in profiler.events() if event.name.startswith("aten::") for kernel in event.kernels
    }
    spills = _triton_spills()
    launches = [
        Launch(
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
    """The profiler does not see spills, but Triton knows its own."""
    kind = getattr(sys.modules.get("triton.compiler.compiler"), "CompiledKernel", None)
    return {each.name: getattr(each, "n_spills", 0) for each in gc.get_objects() if type(each) is kind}


def _has_loaded_native_code(folder: Path) -> bool:
    inductor = sys.modules.get("torch._inductor.codecache")
    return any(folder.glob("extensions/**/*.so")) or bool(inductor and inductor.PyCodeCache.modules)
