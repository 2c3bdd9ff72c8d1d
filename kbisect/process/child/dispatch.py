"""What a newly forked child does: prepare and become a template, or do one job and end."""

import importlib
import os
import socket
import sys
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

from kbisect import wire
from kbisect.analyses.sanitize.child import sanitize
from kbisect.errors import UsageError
from kbisect.instrument.compiler import CompileWatch, share_toolchain, stop_at_stage
from kbisect.instrument.errors import chain_of
from kbisect.model.failures import verdict_of
from kbisect.model.places import content_hash
from kbisect.model.plain import to_plain
from kbisect.model.trial import Status, Verdict
from kbisect.process.child import forking, imports
from kbisect.process.child.reporter import Reporter
from kbisect.workloads.hunt_file import compiling
from kbisect.workloads.loading import load_workload

# What this process has inherited from the templates above it.
_fork_safety = forking.ForkSafety()
_workload: Any = None
_shares_toolchain = False


def perform(channel: socket.socket) -> bool:
    """True if this process is now a template."""
    global _shares_toolchain
    job = wire.receive(channel)
    reporter = Reporter(channel, Path(job["folder"]))
    imports.watch_local_sources(lambda path: _report_source(reporter, path))
    compiling.isolate_caches(Path(job["cache"]))
    prepare = _PREPARATIONS.get(job["do"])
    if not _shares_toolchain:
        share_toolchain(job["toolchain"])
        compiling.make_build_locks_die_with_their_holder()
        _shares_toolchain = True
    watch = CompileWatch() if job["do"] == "trial" else None
    answer: wire.Message
    try:
        answer = _prepare(prepare, job) if prepare else _work(job, reporter)
    except BaseException as error:
        verdict = verdict_of(chain_of(error))
        answer = {"verdict": to_plain(verdict), "refusal": str(error) if isinstance(error, UsageError) else None}
        if job["do"] in ("trial", "shadow", "capture"):
            if verdict.status == Status.COMPILE_ERROR and reporter.current_phase != "load":
                reporter.phase("compile")
            with suppress(Exception):
                print(verdict.traceback, file=sys.stderr)
    seen: wire.Message = {
        "packages": imports.top_level_names(),
        "used_caches": compiling.has_filled_caches(Path(job["cache"])),
    }
    if watch and watch.compiles:
        seen["would_gain_from_warm_up"] = (
            "torch._inductor.config.cpp.simdlen" in watch.reads and not forking.cuda_has_started()
        )
        seen |= {"compile": watch.summary(), "reads": sorted(watch.reads)}
    try:
        reporter.finish(**seen | answer)
    except wire.WireError as error:  # or it would look like a crash, and be blamed on a change
        reason = f"Its result cannot be sent: {error}."
        reporter.finish(verdict=to_plain(Verdict(Status.INVALID, reason, "invalid: too large")), refusal=reason)
    return bool(answer.get("ready"))


def _report_source(reporter: Reporter, path: str) -> None:
    reporter.send("source", path=os.path.abspath(path), hash=content_hash(path))


def _prepare(prepare: Any, job: wire.Message) -> wire.Message:
    _fork_safety.impose()
    prepare(job)
    if reason := forking.why_fork_is_unsafe():
        libraries = {"modules": imports.installed_modules(), "environment": _fork_safety.environment_at_torch_import}
        return {"unsafe": reason, "libraries": libraries}
    return {"ready": True}


def _load(job: wire.Message) -> None:
    global _workload
    _workload = load_workload(job["spec"])


def _import_libraries(job: wire.Message) -> None:
    os.environ.update(job["environment"])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for name in job["modules"]:
            with suppress(Exception):
                importlib.import_module(name)


_PREPARATIONS = {"load": _load, "libraries": _import_libraries, "warm": lambda _: compiling.warm_up()}


def _work(job: wire.Message, reporter: Reporter) -> wire.Message:
    _fork_safety.lift()
    os.environ.update(job["environment"])
    with suppress(OSError):  # if memory runs out, the kernel should take this process and not kbisect
        Path("/proc/self/oom_score_adj").write_text("1000")
    reporter.watch()
    if job.get("stage"):
        stop_at_stage(job["stage"])
    if job["do"] == "sanitize":
        return sanitize(job, reporter)
    job["was_loaded"] = _workload is not None
    if _workload is None:
        _load(job)
    if adapt := getattr(_workload, "adapt", None):
        adapt(job)
    return getattr(_workload, job["do"])(job, reporter)  # type: ignore[no-any-return]
