"""What a newly forked child does: prepare and become a template, or do one job and end."""

import functools
import os
import socket
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any

from kbisect import wire
from kbisect.errors import OwnTrouble, UnjudgeableError, UsageError
from kbisect.instrument import trackers
from kbisect.instrument.compiler import CompileWatch, share_toolchain
from kbisect.instrument.errors import chain_of
from kbisect.instrument.hooks import shorten_socket_paths
from kbisect.instrument.imports import packages_since
from kbisect.instrument.steering import steer
from kbisect.model.failures import verdict_of, without_tracker
from kbisect.model.places import content_hash
from kbisect.model.rows import CompileStats
from kbisect.model.trial import Status, Verdict
from kbisect.process.child import caches, forking, imports
from kbisect.process.child.preparations import Preparation, Prepared
from kbisect.process.jobs import ComputeReference, Order, RunTrial, Worker
from kbisect.process.messages import Decided, Done, Imported, Note
from kbisect.process.reporter import ChannelReporter

_OWN_MODULES = set(sys.modules)


def perform(channel: socket.socket) -> bool:
    """True if this process is now a template."""
    order = wire.receive(channel, Order)
    job, reporter = order.job.value, ChannelReporter(channel, Path(order.folder))
    imports.watch_local_sources(lambda path: reporter.send(Imported({os.path.abspath(path): content_hash(path)})))
    _set_up_once(order.toolchain)
    if not isinstance(job, Preparation):
        forking.safety.lift()
        with suppress(OSError):  # if memory runs out, the kernel should take this process and not kbisect
            Path("/proc/self/oom_score_adj").write_text("1000")
        reporter.watch()
    caches.isolate(Path(order.cache))
    os.environ.update(order.variables)
    # Whatever the job leaves in the temporary folder then goes with the job's own, also after a kill.
    os.mkdir(temporary := os.path.join(order.folder, "tmp"))
    os.environ["TMPDIR"] = tempfile.tempdir = temporary
    if not order.spec.options.allow_uploads:
        trackers.switch_off(temporary)
    watch = CompileWatch() if isinstance(job, RunTrial) else None
    if job.compiles and not (job.is_trial and order.spec.source.value.starts_interpreter):  # which steers itself
        steer(
            job.steering,
            order.folder,
            lambda each: reporter.send(Decided(each)),
            lambda text: reporter.send(Note(text)),
        )
    done: Done[Any] = Done()
    inherited = set(sys.modules)
    try:
        done.reply = job.perform(Worker(order, reporter))
    except OwnTrouble as trouble:
        traceback.print_exc()
        done.trouble, done.is_fault = str(trouble), trouble.is_fault
    except UnjudgeableError as error:
        done.error, done.refusal = Verdict(Status.INVALID, str(error), "invalid: not prepared"), str(error)
    except BaseException as error:
        done.error, done.refusal = verdict_of(chain_of(error)), str(error) if isinstance(error, UsageError) else ""
        if package := trackers.blamed(error):
            done.error = without_tracker(package, done.error)
        if job.reply_type() is Verdict:
            if done.error.status == Status.COMPILE_ERROR and reporter.current_phase != "load":
                reporter.phase("compile")
            with suppress(Exception):
                print(done.error.traceback, file=sys.stderr)
    done.is_template, done.used_caches = done.reply == Prepared(), caches.are_filled(Path(order.cache))
    if watch and watch.compiles and (verdict := done.error or done.reply):
        verdict.compile, verdict.reads = wire.convert(watch.summary(), CompileStats), sorted(watch.reads)
        on_cpu = "torch._inductor.config.cpp.simdlen" in watch.reads
        done.would_gain_from_warm_up = on_cpu and not forking.cuda_has_started()
    if isinstance(job, ComputeReference):
        done.libraries = [name for name in imports.installed_modules() if name not in inherited]
    reporter.send(Imported(modules=packages_since(_OWN_MODULES)))
    try:
        reporter.finish(done)
    except wire.WireError as error:  # or it would look like a crash, and be blamed on a change
        reason = f"Its result cannot be sent: {error}."
        reporter.finish(Done(error=Verdict(Status.INVALID, reason, "invalid: too large"), refusal=reason))
    return done.is_template


@functools.cache  # once, for this process and all that it forks
def _set_up_once(folder: str) -> None:
    share_toolchain(folder)
    shorten_socket_paths()
    caches.make_build_locks_die_with_their_holder()
