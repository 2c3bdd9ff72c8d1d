"""A template: a process that has done some slow work once, and forks a child for each job.

A child that only prepares (loads the hunt, say) becomes a template in its turn, so templates form a tree.
"""

import functools
import gc
import os
import select
import signal
import socket
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from kbisect import wire
from kbisect.errors import OwnTrouble, UnjudgeableError, UsageError
from kbisect.instrument import internals, trackers
from kbisect.instrument.compiler import CompileWatch, share_toolchain
from kbisect.instrument.errors import chain_of
from kbisect.instrument.patches import packages_since, shorten_socket_paths
from kbisect.instrument.steering import steer
from kbisect.model.failures import verdict_of, without_tracker
from kbisect.model.places import content_hash
from kbisect.model.trial import CompileStats, Status, Verdict
from kbisect.process.child import fork_safety, orphans, preparations
from kbisect.process.child.preparations import Preparation, Prepared
from kbisect.process.jobs import ComputeReference, Order, RunTrial, Worker
from kbisect.process.messages import ChannelReporter, Decided, Done, Exited, Forked, Imported, Note

_OWN_MODULES = set(sys.modules)


def serve(control: socket.socket) -> NoReturn:
    try:
        while True:
            channel = _fork_on_request(control)
            control.close()
            if not perform(channel):
                break
            control = channel
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
        os._exit(70)
    os._exit(0)


def _fork_on_request(control: socket.socket) -> socket.socket:
    """Forks a child for each request. Returns only in a new child, with that child's channel to kbisect."""
    mine = orphans.child_ids()  # started by the hunt's own import or setup
    running: set[int] = set()
    gc.freeze()  # or each child's collector would touch, and so copy, every page that it has inherited
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    usual_handler = signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    while True:
        readable, _, _ = select.select([control.fileno(), woken], [], [])
        if woken in readable:
            os.read(woken, 4096)
            _report_exits(control, running, mine)
        if control.fileno() in readable:
            request, descriptors, _, _ = socket.recv_fds(control, 1, 2)
            if not request:
                raise EOFError
            template = os.getpid()
            if (pid := os.fork()) == 0:
                signal.set_wakeup_fd(-1)
                signal.signal(signal.SIGCHLD, usual_handler)
                os.close(woken)
                os.close(wake)
                return _become_child(template, *descriptors)
            for descriptor in descriptors:
                os.close(descriptor)
            running.add(pid)
            wire.send(control, Forked(pid))


def _become_child(template: int, channel: int, output: int) -> socket.socket:
    os.setsid()
    orphans.die_with(template)
    # While a trial lives it keeps its own orphans. So any orphan that reaches the template is a dead trial's.
    orphans.adopt_orphans()
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.close(output)
    os.set_inheritable(channel, False)
    return socket.socket(fileno=channel)


def _report_exits(control: socket.socket, running: set[int], mine: set[int]) -> None:
    exits = {}
    for pid in list(running):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            running.remove(pid)
            exits[pid] = os.waitstatus_to_exitcode(status)
            with suppress(OSError):
                os.killpg(pid, signal.SIGKILL)
    if exits:
        orphans.kill_children(spared=running | mine)
    for pid, code in exits.items():
        wire.send(control, Exited(pid, code))


def perform(channel: socket.socket) -> bool:
    """Receives an order, does its job and reports the outcome. Returns whether this process is now a template."""
    order = wire.receive(channel, Order)
    job, reporter = order.job.value, ChannelReporter(channel, Path(order.folder))
    preparations.watch_local_sources(lambda path: reporter.send(Imported({os.path.abspath(path): content_hash(path)})))
    _set_up_once(order.toolchain)
    if not isinstance(job, Preparation):
        fork_safety.safety.lift()
        with suppress(OSError):  # if memory runs out, the kernel should take this process and not kbisect
            Path("/proc/self/oom_score_adj").write_text("1000")
        reporter.watch()
    preparations.isolate(Path(order.cache))
    os.environ.update(order.variables)
    # Whatever the job leaves in the temporary folder then goes with the job's own, also after a kill.
    os.mkdir(temporary := os.path.join(order.folder, "tmp"))
    os.environ["TMPDIR"] = tempfile.tempdir = temporary
    if not order.spec.options.allow_uploads:
        trackers.switch_off(temporary)
    watch = CompileWatch() if isinstance(job, RunTrial) else None
    if job.compiles and not (job.is_trial and order.spec.source.value.starts_interpreter):  # a command steers itself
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
    except internals.MovedError as error:
        done.trouble = str(error)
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
    done.is_template, done.used_caches = done.reply == Prepared(), preparations.are_filled(Path(order.cache))
    if watch and watch.compiles and (verdict := done.error or done.reply):
        verdict.compile, verdict.reads = wire.convert(watch.summary(), CompileStats), sorted(watch.reads)
        on_cpu = "torch._inductor.config.cpp.simdlen" in watch.reads
        done.would_gain_from_warm_up = on_cpu and not fork_safety.cuda_has_started()
    if isinstance(job, ComputeReference):
        done.libraries = [name for name in preparations.installed_modules() if name not in inherited]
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
    preparations.make_build_locks_die_with_their_holder()
