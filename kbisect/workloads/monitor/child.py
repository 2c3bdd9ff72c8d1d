"""kbisect inside a real job: it reads each step's vitals, raises alarms, and catches their steps. It alters nothing."""

import atexit
import faulthandler
import fcntl
import functools
import math
import mmap
import os
import re
import shutil
import struct
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kbisect import wire
from kbisect.changes.module_registry import has_weights
from kbisect.changes.swap_watch import SwapWatch
from kbisect.changes.swaps import Switchboard
from kbisect.errors import OwnTrouble
from kbisect.execution.calls import outside_checkpoints
from kbisect.execution.caught import StepLog, as_bytes, save, size_of
from kbisect.execution.trouble import release_frames
from kbisect.execution.vitals import Reading, Vitals, norms_of
from kbisect.instrument import internals
from kbisect.instrument.errors import chain_of
from kbisect.instrument.internals import uncompiled, untraced
from kbisect.instrument.patches import patch, wrap
from kbisect.instrument.ranks import Rank
from kbisect.model import quirks
from kbisect.model.changes import kernel_name
from kbisect.model.failures import verdict_of
from kbisect.model.options import Options
from kbisect.model.places import MONITOR
from kbisect.model.sections import Alarm, WatchedKernel
from kbisect.model.trial import Cause, Status, Verdict
from kbisect.oracle import limits
from kbisect.oracle.layouts import is_strided
from kbisect.oracle.leaves import local
from kbisect.oracle.parts import parameters_of
from kbisect.oracle.spikes import SpikeWatch
from kbisect.oracle.tolerance import Criteria
from kbisect.oracle.weights import weights_of
from kbisect.process.jobs import Replay
from kbisect.workloads.monitor.checks import LiveChecks, is_capturing
from kbisect.workloads.monitor.news import BATCH_HEADER, RUNNING_BYTES, STOPPED, RankFiles, RankNews, read_news
from kbisect.workloads.monitor.parent import EXCEPTION, KERNEL, NOT_FINITE, NOTHING, ONLY_THE_BATCH, SPIKE, WHOLE_STEP
from kbisect.workloads.script.steps import ScriptSteps

_SECONDS_BETWEEN_NEWS, _SECONDS_FOR_PEERS = 1.0, 5.0
# A scan for swaps takes longer than many a step, and a script makes its swaps before it trains.
_CALLS_BEFORE_SCANS = {*range(1, 9), *(4**power for power in range(3, 16))}
_MOST_ALARMS, _MOST_KERNELS, _WEIGHTS_A_TURN = 100, 1000, 16
_STEP_BYTES = 20  # of the file that says what is running. The kernel's name has the rest
_HOOK_MARK, _SPOILED_WEIGHT = "tells_kbisect", "a weight is not finite"
_SLOT = struct.Struct("qq")  # of one rank: how many steps it has judged, and how many it had at its latest alarm


@dataclass(kw_only=True)
class _JobSteps(ScriptSteps):
    """The hooks of a script's steps, without any tape, and so without a wait for the device."""

    monitor: "Monitor"
    has_stepped_within: bool = False  # an optimizer has stepped within a backward pass, from one of its hooks

    @untraced
    def is_event(self, called: Any) -> bool:
        if not (self._is_in_call or self._is_paused or self.monitor.has_failed):
            with self.guarded():
                return super().is_event(called)
        return False

    @untraced
    def outermost(self, called: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.guarded():
            is_module = isinstance(called, torch.nn.Module)
            if not is_module or has_weights(called):
                if is_module and (model := uncompiled(called)) not in self._models:
                    self._know(model)
                self.monitor.before_call(called, args, kwargs)
        with patch(torch.nn.Module, "__call__", self._module_call), patch(self, "_is_in_call", True):
            return called(*args, **kwargs)

    def _backward(self, backward: Any, roots: Any, args: Any, kwargs: Any) -> None:
        with self.monitor.backward_pass(roots), patch(self, "_is_paused", True):
            backward(roots, *args, **kwargs)
        self.counts["backwards"] += 1
        if self.has_stepped_within or not self.optimizers:
            self.monitor.end_step()

    def _grad(self, grad: Any, roots: Any, inputs: Any, args: Any, kwargs: Any) -> Any:
        return grad(roots, inputs, *args, **kwargs)

    def _meet_optimizers(self) -> None:
        self.has_stepped_within |= internals.backward_task() >= 0
        if not self._is_paused:
            self.monitor.end_step()

    def _after_step(self, optimizer: torch.optim.Optimizer) -> None:
        pass


class Monitor:
    def __init__(self, session: Path, options: Options, stops: bool) -> None:
        self._session, self._options, self._stops = session, options, stops
        self.has_failed = False  # kbisect's own code has, so the job goes on unwatched
        self._news, self._log, self._vitals = RankNews(), StepLog(), Vitals(self._guarded)
        self._watch, self._board = SwapWatch(None), Switchboard(None)
        self._watch.connect(self._board)
        self._watch.undoes_draws, self._watch.own_work = False, self._guarded
        criteria = Criteria(options.oracle, precision=options.precision)
        self._checks = LiveChecks(
            criteria, self._watch.registry, self._guarded, self._aside, self._mark, self._tell, self._is_exempt
        )
        self._board.interposer = self._checks.interpose
        self._steps = _JobSteps(
            monitor=self,
            log=self._log,
            begin=self._begin,
            before_call=lambda: None,
            models=list,
            after_step=lambda _: None,
            guarded=self._guarded,
        )
        self._files: RankFiles | None = None
        self._running: mmap.mmap | None = None
        self._kernel, self._is_on, self._is_in_step, self._pid = "", False, False, 0
        self._spikes = SpikeWatch(limits.LOSS_SPIKE_OVER_MEDIAN), SpikeWatch(limits.NORM_SPIKE_OVER_MEDIAN)
        # By kernel: the step, the site and the detail of its first wrong call.
        self._wrong: dict[str, tuple[int, str, str]] = {}
        self._last_cause: dict[str, int] = {}  # the step, by the kind of alarm
        self._weights: Reading | None = None
        self._unwritten: Reading | None = None  # a batch on its way from the device
        self._latest_alarm = self._calls = self._skips = self._caught_steps = self._caught_bytes = 0
        self._next_news, self._waits_for_peers = 0.0, True
        self._error: Exception | None = None  # the last that was not caught

    def install(self) -> None:
        def step_or_skip(usual: Callable[..., Any], scaler: Any, *args: Any, **kwargs: Any) -> Any:
            result = usual(scaler, *args, **kwargs)
            self.end_step()  # does nothing, unless the scaler has skipped the optimizer
            return result

        self._steps.install()
        self._vitals.install()
        self._checks.install()
        wrap(torch.amp.GradScaler, "step", untraced(step_or_skip, with_callees=False))

    @untraced
    def before_call(self, called: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._is_on:
            return
        # A library may put its own hook in at any time. An audit hook would outlast that, but slows every `id()` down.
        if not hasattr(sys.excepthook, _HOOK_MARK):
            wrap(sys, "excepthook", self._on_exception)
            setattr(sys.excepthook, _HOOK_MARK, True)
        if is_capturing():
            self._remark("Steps that a CUDA graph replays are not seen.")
            self._news.is_whole = False
            return
        if not self._steps.trains:
            self.end_step()
        with self._steps.paused():
            self._calls += 1
            if self._calls in _CALLS_BEFORE_SCANS:
                self._watch.update()
            self._is_in_step = True
            self._log.note_call(called, args, kwargs)
            self._mark_step()
            if torch.is_grad_enabled() or not self._steps.trains:
                self._keep_batch()

    @contextmanager
    def backward_pass(self, roots: Any) -> Iterator[None]:
        with self._guarded():
            if self._is_on and not is_capturing():
                self._is_in_step = True
                self._vitals.note_backward(roots)
                self._write_batch()
        with self._checks.backward_pass():
            yield

    @untraced
    def end_step(self) -> None:
        """Judges the step that is about to be applied, or that a loss scaler has just skipped."""
        if not (self._is_on and self._is_in_step) or is_capturing():
            return
        is_stopped, self._is_in_step = False, False
        with self._guarded(), self._steps.paused(), torch.no_grad():
            optimizers = self._steps.optimizers
            read, earlier = self._vitals.measure(optimizers), self._weights
            # This is queued behind the reading, so the device has work while the reading is waited for.
            weights = [each for own in optimizers for each in weights_of(own)]
            turns = min(limits.MOST_WEIGHT_TURNS, 1 + len(weights) // _WEIGHTS_A_TURN)
            self._weights = Reading(norms_of(weights[self._news.steps % turns :: turns]))
            loss, norm = read()
            alarm = self._alarm_for(loss, norm, earlier is None or all(map(math.isfinite, earlier.values)))
            if self._any_rank_has(alarm is not None):
                caught = self._catch()
                if alarm:
                    self._raise(alarm | {"caught": caught})
                is_stopped = self._stops
            for curve, value in ((self._news.losses, loss), (self._news.norms, norm if optimizers else None)):
                if value is not None and math.isfinite(value):
                    self._news.add_point(curve, self._news.steps, value)
            self._news.steps += 1
            self._log.clear()
            if internals.has_compiled():
                self._remark("Compiled code is not checked: no kernel inside it, and only eagerly one that calls it.")
            if self._checks.budget.has_run_out:
                self._remark("There were more new shapes than could be checked in the time allowed.")
            if time.monotonic() >= self._next_news:
                self._write_news()
        if is_stopped:
            raise SystemExit(1)

    def _begin(self) -> None:
        rank = Rank()
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            rank.number, rank.size = str(torch.distributed.get_rank()), torch.distributed.get_world_size()
        Rank.current, self._rank, self._pid = rank, rank, os.getpid()
        files = RankFiles(self._session, int(rank.number or 0))
        running = os.open(files.running, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.lockf(running, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return  # a helper of this rank's, such as a data loader's worker
        os.pwrite(running, b" " * RUNNING_BYTES, 0)
        self._files, self._running = files, mmap.mmap(running, RUNNING_BYTES)
        self._news = read_news(self._session).get(files.rank, self._news)  # a later script of the job goes on
        if not faulthandler.is_enabled():
            faulthandler.enable(os.open(files.dump, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
        self._flags = os.open(self._session / MONITOR / "flags", os.O_RDWR | os.O_CREAT, 0o600)
        self._batch = os.open(files.batch, os.O_WRONLY | os.O_CREAT, 0o600)
        self._is_on, self._checks.thread = True, threading.get_ident()
        self._mark_step()
        self._write_news()
        atexit.register(self._end)

    def _end(self) -> None:
        if self._pid == os.getpid() and self._is_on:
            with self._guarded():
                self._news.steps += self._is_in_step and not self._steps.trains
                if not (self._news.alarms or self._has_finite_weights):  # no later step will notice
                    self._raise(self._alarm(NOT_FINITE, _SPOILED_WEIGHT, None))
                self._write_news()
            self._stop()

    @property
    def _has_finite_weights(self) -> bool:
        weights = (local(each) for own in self._steps.optimizers for each in weights_of(own))
        # A job that has ended may have freed a weight's memory.
        held = (each for each in weights if is_strided(each) and each.untyped_storage().data_ptr())
        return all(map(math.isfinite, norms_of(held)))

    def _stop(self, mark: bytes = b"") -> None:
        self._is_on, self._checks.thread = False, None
        self._log.clear()
        if self._running:
            self._running[:] = mark.ljust(RUNNING_BYTES)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Hides kbisect's own work from the job's checkpoints, and lets the job go on unwatched if that work fails."""
        try:
            with outside_checkpoints():
                yield
        except (Exception, OwnTrouble) as error:
            if (verdict := verdict_of(chain_of(error))).cause == Cause.DEVICE_FAULT:
                raise  # a fault on the device is the job's, which merely came to light here
            release_frames(error)
            if self.has_failed:
                return
            self.has_failed = True
            self._stop(STOPPED)  # which takes no room on the disk
            words = f"The watching stopped at step {self._news.steps}, and the job went on: {verdict.detail}"
            with suppress(Exception):
                print(f"kbisect: {words}", file=sys.stderr)
            with suppress(Exception):
                self._remark(words)
                self._news.is_whole = False
                self._write_news()

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Runs a check. A kernel may reach real weights by itself, so their gradients are put aside meanwhile."""
        # Under a check's modes, Dynamo would give up on a function that the job has compiled, and never try it again.
        with self._steps.paused(), internals.eagerly(), ExitStack() as stack:
            for weight in (each for model in self._steps.known_models for each in parameters_of(model)):
                if weight.requires_grad and weight.is_leaf and not internals.is_flattened(weight):
                    stack.callback(setattr, weight, "grad", weight.grad)
                    weight.grad = None
            if self._rank.size > 1 and torch.distributed.is_initialized():
                stack.callback(internals.remover_of(self._rank.meet_collectives(torch)))
            yield

    def _mark_step(self) -> None:
        if self._running:
            self._running[:_STEP_BYTES] = f"{self._news.steps} ".encode().rjust(_STEP_BYTES)
        self._mark("")

    @untraced
    def _mark(self, kernel: str) -> str:
        outer, self._kernel = self._kernel, kernel
        if self._running and self._is_on:
            self._running[_STEP_BYTES:] = _padded(kernel)
            if self._unwritten and not is_capturing():
                with self._guarded():
                    self._write_batch()
        return outer

    def _is_exempt(self, kernel: str) -> bool:
        return kernel_name(kernel) in self._wrong or self._options.trusts(kernel) or self._pid != os.getpid()

    def _tell(self, site: str, verdict: Verdict) -> None:
        kernels = self._news.kernels
        if site in kernels or len(kernels) < _MOST_KERNELS:
            row = kernels.setdefault(site, WatchedKernel(id=site, calls=0, margin=None, status=Status.INVALID))
            row["calls"] += 1
            if verdict.status.is_wrong or verdict.status == Status.PASS:
                row["status"] = verdict.status.value
            if verdict.margin is not None and math.isfinite(verdict.margin):
                row["margin"] = max(verdict.margin, row["margin"] or 0.0)
        if verdict.status.is_wrong:
            self._wrong[kernel_name(site)] = self._news.steps, site, verdict.detail

    def _alarm_for(self, loss: float | None, norm: float, are_weights_finite: bool) -> Alarm | None:
        step, causes = self._news.steps, list[tuple[str, str]]()
        site, detail = next((each[1:] for each in self._wrong.values() if each[0] == step), (None, ""))
        floors: dict[str, float] = {}
        self._skips = 0 if math.isfinite(norm) else self._skips + 1
        if not are_weights_finite:
            causes.append((NOT_FINITE, _SPOILED_WEIGHT))
        elif loss is not None and not math.isfinite(loss):
            causes.append((NOT_FINITE, f"the loss is {loss}"))
        elif self._skips > (limits.MOST_SKIPS_IN_A_ROW if self._vitals.has_scaler else 0):
            causes.append((NOT_FINITE, "a gradient is not finite"))
        for name, value, watch in zip(("loss", "gradient's norm"), (loss, norm), self._spikes, strict=True):
            if value is not None and math.isfinite(value) and (usual := watch.usual_beside(value)) is not None:
                floors[name] = (usual + value) / 2
                causes.append((SPIKE, f"the {name} is {value:.4g}, and has lately been about {usual:.4g}"))
        new = [each for each in causes if step - self._last_cause.get(each[0], -math.inf) > limits.QUIET_STEPS]
        self._last_cause |= {kind: step for kind, _ in causes}
        if site:
            new.append((KERNEL, f"{site} is wrong on a real call: {detail}"))
        if not new:
            return None
        alarm = self._alarm(KERNEL if site else new[0][0], "; ".join(reason for _, reason in new), site)
        finite = [each if each is not None and math.isfinite(each) else None for each in (loss, norm)]
        alarm["spike_above"] = floors.get("loss"), floors.get("gradient's norm")
        return alarm | {"loss": finite[0], "gradient_norm": finite[1]}

    def _alarm(self, kind: str, reason: str, site: str | None) -> Alarm:
        ranks = [int(self._rank.number)] if self._rank.number and self._rank.size > 1 else []
        return Alarm(
            step=self._news.steps,
            reason=reason,
            site=site,
            kind=kind,
            caught=NOTHING,
            ranks=ranks,
            loss=None,
            gradient_norm=None,
        )

    def _raise(self, alarm: Alarm) -> None:
        if len(self._news.alarms) < _MOST_ALARMS:
            self._news.alarms.append(alarm)
            self._write_news()

    def _any_rank_has(self, has_alarm: bool) -> bool:
        """Tells whether any rank raises an alarm at this step, so that all catch it. They learn that from a file."""
        if self._rank.size == 1 or not self._waits_for_peers:
            return has_alarm
        judged, place = self._news.steps + 1, int(self._rank.number or 0) * _SLOT.size
        self._latest_alarm = judged if has_alarm else self._latest_alarm
        os.pwrite(self._flags, _SLOT.pack(judged, self._latest_alarm), place)
        give_up = time.monotonic() + _SECONDS_FOR_PEERS
        while time.monotonic() < give_up:
            slots = list(_SLOT.iter_unpack(os.pread(self._flags, self._rank.size * _SLOT.size, 0)))
            if len(slots) == self._rank.size and all(each >= judged for each, _ in slots):
                return any(each == judged for _, each in slots)
            time.sleep(0.0001)
        self._waits_for_peers = False
        self._remark(
            "The ranks do not reach their updates together on one machine, so each catches only its own alarms."
        )
        return has_alarm

    def _catch(self) -> str:
        """Saves the step in progress if there is room, and returns how much of it that was."""
        if self._files is None or self._caught_steps >= limits.MOST_CAUGHT_STEPS or not self._log.calls:
            return NOTHING
        self._caught_steps += 1
        room = min(
            limits.CAUGHT_BYTES - self._caught_bytes, shutil.disk_usage(self._session).free // (2 * self._rank.size)
        )
        models, optimizers = self._steps.known_models, self._steps.optimizers
        for kind, caught in (
            (WHOLE_STEP, self._log.whole(models, optimizers)),
            (WHOLE_STEP, self._log.whole(models, optimizers, with_frozen=False)),
            (ONLY_THE_BATCH, self._log.batch()),
        ):
            is_true = kind != WHOLE_STEP or not self._steps.has_stepped_within  # or else the update has been made
            if is_true and (size := size_of(caught)) <= room:
                save(caught, Replay(self._news.steps, str(self._session)).file(self._files.rank))
                self._caught_bytes += size
                if not self._log.is_whole:
                    self._remark("A step had more batches than could be held, so only its first ones were caught.")
                return kind
        return NOTHING

    def _keep_batch(self) -> None:
        """Starts to write the latest call's batch down, for the case that the process dies."""
        (call,) = self._log.batch(last_only=True)["calls"]
        call = call if size_of(call) <= limits.CRASH_BATCH_BYTES else call | {"nearby": {}}
        self._unwritten = Reading([call] if size_of(call) <= limits.CRASH_BATCH_BYTES else [])
        self._write_batch()

    def _write_batch(self) -> None:
        if self._files and self._unwritten and self._unwritten.has_arrived:
            calls, self._unwritten = self._unwritten.values, None
            # In place, since making a file costs far more. It begins with its step, and with how long the rest is.
            data = as_bytes({"calls": calls}) if calls else b""
            os.pwrite(self._batch, BATCH_HEADER.pack(self._news.steps, len(data)) + data, 0)

    def _on_exception(self, usual: Callable[..., None], kind: type, error: BaseException, traceback: Any) -> None:
        if self._is_on and isinstance(error, Exception) and error is not self._error:
            self._error = error  # a library's hook may lead to an earlier one of kbisect's
            self._raise_for(error)
        usual(kind, error, traceback)

    def _raise_for(self, error: Exception) -> None:
        with suppress(Exception), self._steps.paused():
            verdict, caught = verdict_of(chain_of(error)), NOTHING
            # After a fault on the device, only what had been written down is left.
            with suppress(Exception, OwnTrouble):
                caught = self._catch() if self._is_in_step else NOTHING
            if not re.search(quirks.ECHOES, verdict.detail):
                self._raise(self._alarm(EXCEPTION, verdict.detail, self._kernel or None) | {"caught": caught})

    def _remark(self, words: str) -> None:
        if words not in self._news.remarks:
            self._news.remarks.append(words)

    def _write_news(self) -> None:
        self._next_news = time.monotonic() + _SECONDS_BETWEEN_NEWS
        for site, row in self._news.kernels.items():
            if row["status"] == Status.PASS and not self._checks.coverage.is_whole(site):
                row["status"] = Status.INVALID
        if self._files:
            self._files.write(self._news)


@functools.cache
def _padded(kernel: str) -> bytes:
    return kernel.encode(errors="replace").ljust(RUNNING_BYTES)[: RUNNING_BYTES - _STEP_BYTES]


def start(session: str, stops: bool) -> None:
    if lacks := internals.self_check([internals.COMPARING]):
        raise internals.MovedError(lacks)
    options = wire.unpack((Path(session) / MONITOR / "options").read_bytes(), Options)
    Monitor(Path(session), options, stops).install()
