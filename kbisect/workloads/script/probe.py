"""kbisect inside a script's own process: it seeds it, switches its swaps, and takes it along the reference's tape."""

import atexit
import functools
import itertools
import math
import multiprocessing
import multiprocessing.util
import os
import random
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import ClassVar, NoReturn, Self, cast

import numpy as np
import torch

from kbisect import wire
from kbisect.changes.swap_watch import SwapWatch, keep_out
from kbisect.changes.swaps import Switchboard, on_first_run
from kbisect.errors import OwnTrouble
from kbisect.execution.calls import RandomSwaps, outside_checkpoints
from kbisect.execution.caught import StepLog, StepReplay, save, size_of
from kbisect.execution.driver import Driver, draw_as_eager_does
from kbisect.execution.trouble import own_work
from kbisect.execution.vitals import Vitals
from kbisect.execution.workload import SwapWorkload
from kbisect.instrument import internals
from kbisect.instrument.patches import after_import, patch
from kbisect.instrument.ranks import this_rank
from kbisect.model import quirks
from kbisect.model.trial import Status, Verdict
from kbisect.oracle import limits
from kbisect.oracle.conditions import Conditions
from kbisect.oracle.heads import Judge, Recorder, StopRun
from kbisect.oracle.parallel import Layout, LayoutJudge, ReplicaWatch
from kbisect.oracle.splits import SplitJudge
from kbisect.oracle.tape import BACKWARD, BEFORE_UPDATE, Tape
from kbisect.oracle.tolerance import Criteria
from kbisect.process.jobs import Calibrate, ComputeReference, Interposed, Interposition, Replay, RunTrial, Worker
from kbisect.process.messages import Message, Reporter
from kbisect.workloads.script.alternatives import Alternatives, GivenReferences
from kbisect.workloads.script.census import Census
from kbisect.workloads.script.discovery import CatchStep, CommandTraits, ProbeOrder, TakeCensus, next_step_to_report
from kbisect.workloads.script.events import FoundSwap, Probed
from kbisect.workloads.script.steps import ScriptSteps
from kbisect.workloads.script.swap_lines import listed, with_its_line

# A script may fail in its first validation, or check itself at its end. Its first run gets this long to reach that.
_GRACE_SECONDS = 20.0
_SECONDS_FOR_PEERS = 5.0
_PROCESS = "process"  # begins the name of each tape, where two commands may run different scripts
_WORDS = "words"  # a file in a tape's folder, with the arguments of the process that recorded it


class _EventReporter(Reporter):
    def __init__(self, report: Callable[..., None]) -> None:
        self._report = report

    def send(self, message: Message) -> bool:
        self._report("said", message=wire.to_builtins(message))
        return True

    def phase(self, name: str) -> None:
        if name != self.current_phase:
            super().phase(name)


class Probe:
    watch: ClassVar[SwapWatch | None] = None  # a template has begun one before it imported the libraries

    def __init__(self, given: ProbeOrder, report: Callable[..., None], summarise: Callable[[], None]) -> None:
        self.given, self._report, self._summarise = given, report, summarise
        self.worker = worker = Worker(given.order, _EventReporter(report))
        self.job, self.traits = worker.job, worker.traits_as(CommandTraits)
        watch = Probe.watch or SwapWatch(None if given.is_first else self.traits.watched)
        self._watch, self.board = watch, Switchboard(None if given.is_first else self._is_on)
        self.driver = Driver(worker.reporter, board=self.board)
        watch.connect(self.board)
        self._found: dict[str, FoundSwap] = {}
        if given.is_first:
            self.board.on_found = lambda swap: self._found.update({swap.id: listed(swap)})
            watch.on_import = lambda name: report("importable", name=name)
            on_first_run.append(self._own_work()(self._report_swap))
        watch.own_work = self._own_work
        self._is_eager = not self.traits.compiles or getattr(self.job, "parts", None) == []
        is_baseline = isinstance(self.job, RunTrial) and not self.job.on and not given.is_first
        self.is_reference_again = is_baseline and self._is_eager
        self.steps = ScriptSteps(
            aside=self.driver.aside,
            whole=isinstance(self.job, Calibrate) and self.job.whole,
            will_train=self.traits.trains and not given.is_first,
            notes_settings=bool(self.traits.given),
            on_nan=self._report_nan if given.is_first else None,
            must_repeat=self.is_reference_again,
            begin=self._own_work()(self._begin),
            before_call=self._own_work()(self._look_for_swaps),
            models=lambda: watch.registry.models,
            after_step=self._after_step,
            guarded=self._guarded,
        )
        self._vitals: tuple[float | None, float | None] = (None, None)
        self._batch: int | None = None
        self._script = getattr(sys.modules["__main__"], "__file__", None) or ""
        self._interposition: Interposition | None = None
        self._census: Census | None = None
        self._alternatives: Alternatives | None = None
        self._is_compared = self.traits.has_reference or bool(self.job.focus)
        if isinstance(self.job, RunTrial) and self.traits.may_lack_reference:
            self._is_compared &= worker.reference.exists()
        self._pid, self._has_ended, self._limit_met = os.getpid(), False, 0.0
        self._process, self._next_report = "", (False, 0)

    @classmethod
    def of(cls, path: str, report: Callable[..., None], summarise: Callable[[], None]) -> Self:
        return cls(wire.unpack(Path(path).read_bytes(), ProbeOrder), report, summarise)

    @classmethod
    def watch_in_a_template(cls, only: list[str] | None) -> None:
        """Starts to watch for swaps before the script's libraries are imported, or narrows the watch to these."""
        if cls.watch and only is not None:
            cls.watch.narrow(only)
        else:
            cls.watch = SwapWatch(only)

    def install(self, unseeded: dict[str, str]) -> None:
        seed = self.worker.order.spec.options.seed or 0
        if self.given.seeds:
            torch.manual_seed(seed)
            if unseeded.get("random") == repr(random.getstate()):
                random.seed(seed)
            if unseeded.get("numpy") == repr(np.random.get_state()[1][:9]):  # type: ignore[index]
                np.random.seed(seed % 2**32)
            patch(np.random.bit_generator, "randbits", random.Random(seed).getrandbits)
        if not isinstance(self.job, RunTrial) or self.job.parts == []:
            internals.run_eagerly()
        elif self._is_compared and self.traits.draws:
            draw_as_eager_does()
        with self._own_work():
            self._prepare_step()
            self.steps.install()
            self._watch_kernels()
        atexit.register(self._end)

    def _prepare_step(self) -> None:
        """Readies the run to catch a step, or to begin with one that has been caught."""
        job, steps = self.job, self.steps
        if isinstance(job, CatchStep):
            steps.log, steps.before_update = StepLog(), self._own_work()(functools.partial(self._catch, job.wanted))
        elif job.replay:
            steps.counts["updates"] = steps.head.step = job.replay.step
            steps.replay = StepReplay(job.replay)
            if self.given.is_first:
                steps.vitals, steps.before_update = Vitals(self._own_work), self._read_vitals
                steps.vitals.install()

    def _catch(self, wanted: Replay) -> None:
        steps = self.steps
        if steps.log and steps.counts["updates"] == wanted.step:
            with steps.oracle():
                caught = steps.log.whole(steps.known_models, steps.optimizers)
                if size_of(caught) <= min(limits.CAUGHT_BYTES, shutil.disk_usage(wanted.folder).free // 2):
                    save(caught, wanted.file(int(this_rank().number or 0)))
            self._leave(was_cut=True)

    def _read_vitals(self) -> None:
        if self.steps.vitals and self._vitals[1] is None:
            self._vitals = self.steps.vitals.measure(self.steps.optimizers)()

    def _watch_kernels(self) -> None:
        """Stands where kernels get in without a swap, and keeps out the classes that are off."""
        references = GivenReferences(self.worker.order.spec.options.references)
        self._alternatives = Alternatives(self.board, self._watch.registry, references, self._is_change, self._aside)
        self._alternatives.install()
        for change, plan in self.traits.classes.items():
            for home in [] if self.given.is_first or self._is_on(change) else plan.homes:
                after_import(home, functools.partial(keep_out, plan.name))
        if isinstance(self.job, TakeCensus):
            judge = self.job.judge(self.worker, lambda: self.steps.steps_done)
            self._census = Census(self.board, self._watch, references, judge, self._aside)

    def _is_change(self, swap: str) -> bool:
        return self.given.is_first or swap in self.traits.swaps

    @contextmanager
    def _aside(self) -> Iterator[None]:
        """Lets kbisect run the user's code in the midst of a step, without that counting as the script's doing."""
        with self._guarded(), own_work(), self.steps.paused(), outside_checkpoints():
            yield

    def _begin(self) -> None:
        """Starts the job's work at the first call of a model, when the process knows its rank."""
        job, steps, loaded = self.job, self.steps, self.worker.workload_as(SwapWorkload)
        if self._pid != os.getpid():  # forked by a launcher, and so never to reach atexit
            self._pid = os.getpid()
            multiprocessing.util.Finalize(None, self._end, exitpriority=0)
        if isinstance(job, Interposed):
            self._interposition = interposition = job.interposition(self.worker)
            self.board.interposer = interposition.interpose
            steps.held.enter_context(interposition.running(self.board.lifted, self._aside))
        elif self._census:
            steps.held.enter_context(self._census.running())
            steps.aside = functools.partial(self._census.unwatched, steps.aside)
            if this_rank().size > 1 and job.is_trial:
                steps.head, steps.wrappers = ReplicaWatch(), self._watch.registry.wrappers
        elif self._is_compared and not (self.given.is_first or isinstance(job, CatchStep)):
            self._process = claim_tape(self.worker)
            self.driver = driver = replace(Driver.of(self.worker, self._process), board=self.board)
            tape, criteria = Tape(self.worker.reference / self._process), loaded.criteria
            steps.wrappers = self._watch.registry.wrappers if self.traits.spans_layouts else None
            if isinstance(job, Calibrate):
                steps.head = driver.calibrator(tape, criteria, job.flip, job.nudges)
            else:
                steps.head = (Recorder if isinstance(job, ComputeReference) else self._judge)(tape, criteria)
            steps.held.enter_context(driver.running(steps))
        steps.head.step = steps.counts["updates"]
        self._batch = steps.replay.batch if steps.replay else None

    def _judge(self, tape: Tape, criteria: Criteria) -> Judge:
        on, traits = set(self.job.on), self.traits
        has_kernels = bool(on.difference(traits.plans, traits.remedies))
        criteria = replace(criteria, is_repeat=self.is_reference_again, allows_autocast=has_kernels)
        if layout := self._layout():
            tape = layout.tapes[layout.rank % len(layout.tapes)]
            judge = self.driver.judge(tape, criteria, kind=LayoutJudge)
            cast(LayoutJudge, judge).layout = layout
        else:
            judge = self.driver.judge(tape, criteria, kind=SplitJudge if on.intersection(traits.given) else Judge)
        judge.goes_on, judge.until = self.given.runs_on, self.job.until
        if on.intersection(traits.given):
            judge.conditions = Conditions(allows_precision=bool(criteria.precision))
        if self._is_eager:
            self.driver.watch_swaps(RandomSwaps(self.driver, tape.has(BACKWARD)).around if traits.draws else None)
        return judge

    def _layout(self) -> Layout | None:
        """Returns the ranks of both sides, if this trial's may be laid out otherwise than the reference's."""
        if not (self.traits.spans_layouts and self.job.on):
            return None
        rank, ranks = this_rank(), (self.worker.reference / f"{_PROCESS}-{each}" for each in itertools.count())
        folders = list(itertools.takewhile(Path.exists, ranks))
        tapes = [Tape(each) for each in folders or [self.worker.reference / f"{_PROCESS}-MainProcess"]]
        if (rank.number is None and not folders) or BEFORE_UPDATE.format(0) not in tapes[0].named:
            return None
        return Layout(int(rank.number or 0), rank.size, self.worker.folder, tapes, self.traits.draws)

    def _is_on(self, swap: str) -> bool:
        """Whether a swap is on. One that the first run did not make is part of whichever given change brings it in."""
        if swap in self.traits.swaps:
            return swap in self.job.on
        is_kept = self.given.keeps_swaps or swap in self.traits.kept
        return is_kept or any(each in self.traits.given for each in self.job.on)

    def _look_for_swaps(self) -> None:
        self._watch.update()
        if self._alternatives:
            self._alternatives.update()
        if self._census:
            self._census.look_for_classes()

    def _report_swap(self, change: str) -> None:
        self._report("swap", swap=wire.to_builtins(with_its_line(self._found[change], self._script)))

    def _report_step(self, is_finite: bool = True) -> None:
        done, is_training = self.steps.steps_done, bool(self.steps.counts["backwards"])
        self._report("step", step=done, is_training=is_training, is_finite=is_finite)
        self._next_report = is_training, next_step_to_report(done)

    def _report_nan(self) -> None:
        self._report_step(is_finite=False)
        self.steps.on_nan = None

    def _after_step(self, done: int) -> None:
        given = self.given
        is_due = (bool(self.steps.counts["backwards"]), done) >= self._next_report
        if given.is_first and (is_due or done == given.steps):
            self._report_step()
        if self._has_ended or given.steps is None or quirks.running_test():
            return
        if self.job.until and self.steps.head.step >= self.job.until:
            self._leave(was_cut=True)
        if done < given.steps:
            self._limit_met = 0.0  # it was met by an evaluation, and training has since begun
            return
        self._limit_met = self._limit_met or time.time()
        if given.runs_on:
            self._end(was_cut=True)
            self.steps.detach()
        elif not self._has_grace(done):
            self._leave(was_cut=True)

    def _has_grace(self, done: int) -> bool:
        """Whether the first run may go on. With --steps it does so only in case training is yet to begin."""
        if not self.given.grace_until or (self.given.are_steps_given and self.steps.trains):
            return False
        # A rank that left by its own clock would fail the others, so the first names a step at which all do.
        is_rank = this_rank().number is not None
        path = self.worker.folder / f"last-step-{os.getppid() if is_rank else os.getpid()}"
        if time.time() > min(self._limit_met + _GRACE_SECONDS, self.given.grace_until):
            with suppress(FileExistsError):
                path.symlink_to(str(done + (2 if is_rank else 0)))
        return not path.is_symlink() or done < int(os.readlink(path))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """Ends the process when the run is cut short, so that the script does not get to tidy up or to save."""
        try:
            yield
        except StopRun:
            if not self._has_ended:
                self._leave()
        except OwnTrouble as trouble:
            self._report("trouble", why=str(trouble), is_fault=trouble.is_fault)
            self._has_ended = True
            self._leave()

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        """Blames kbisect for what goes wrong within, even in a method of the script's that only kbisect has called."""
        with self._guarded(), own_work(is_for_the_user=False):
            yield

    def _leave(self, was_cut: bool = False) -> NoReturn:
        self._end(was_cut, was_ended=True)
        self._summarise()
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        if was_cut:
            self._await_peers()
        os._exit(0)

    def _await_peers(self) -> None:
        """Waits for the other ranks to reach the last step too, since one may still be reading from this one."""
        rank, give_up = this_rank(), time.monotonic() + _SECONDS_FOR_PEERS
        (self.worker.folder / f"left-{rank.number}").touch()
        while rank.count and len(list(self.worker.folder.glob("left-*"))) < rank.size and time.monotonic() < give_up:
            time.sleep(0.01)

    def _end(self, was_cut: bool = False, was_ended: bool = False) -> None:
        if self._has_ended or self._pid != os.getpid():
            return
        self._has_ended, self.driver.lockstep = True, None
        with self._own_work():
            self._conclude(was_cut, was_ended)

    def _conclude(self, was_cut: bool, was_ended: bool) -> None:
        head, verdict = self.steps.head, Verdict(Status.PASS)
        if not was_ended:
            with suppress(StopRun):
                self.steps.finish()
        self.driver.end(head)
        if isinstance(head, Judge):
            if unmatched := self.steps.matching.unmatched:
                with suppress(StopRun):
                    head.lose_step(unmatched)
            verdict = head.concluded(verdict)
            if verdict.status.failed and self.is_reference_again:
                verdict = verdict.of_the_reference_again("script")
            if verdict.status.failed and (test := quirks.running_test()):
                verdict.detail, verdict.signature = f"{test}: {verdict.detail}", f"{verdict.signature} in {test}"
        verdict = self._interposition.verdict if self._interposition else verdict
        verdict = self._census.verdict if self._census else verdict
        verdict.batch = self._batch
        verdict.steps, ran = self.steps.counts, self.board.ran
        probed = Probed(0, 0, None, verdict, ran, was_cut or bool(self._limit_met), head.tape.has_ties)
        probed.was_ended, probed.process = was_ended, self._process
        probed.is_in_another_layout = isinstance(head, LayoutJudge)
        probed.weights = head.report(this_rank().kinds) if isinstance(head, ReplicaWatch) else None
        if self.given.is_first:
            self._report_step()
            probed.idle = [swap for name, swap in self._found.items() if name not in ran]
            probed.watched = [each.home for each in self._watch.other_classes.values()]
            probed.libraries = self._watch.libraries
            probed.loss, probed.gradient_norm = (
                each if each and math.isfinite(each) else None for each in self._vitals
            )
            probed.draws = self.steps.has_drawn
            probed.is_library_aliased = self._watch.is_library_aliased
        fields = wire.to_builtins(probed)
        self._report("probed", **{name: fields[name] for name in fields.keys() - {"type", "pid", "time", "rank"}})


def claim_tape(worker: Worker) -> str:
    """Returns the name of this process's tape, which no other process of this trial gets.

    Processes of one script and rank go by their arguments, and where those are alike or new, by the order in which
    they begin.
    """
    reference, trial, is_recording = worker.reference, worker.folder, isinstance(worker.job, ComputeReference)
    rank, script = this_rank().number, os.path.basename(getattr(sys.modules["__main__"], "__file__", "python"))
    script = _PROCESS if worker.order.spec.source.value.has_two_sources else script
    stem, words = f"{script}-{multiprocessing.current_process().name if rank is None else rank}", ascii(sys.argv[1:])

    def name(number: int) -> str:
        return f"{stem}#{number}" if number > 1 else stem

    recorded = itertools.takewhile(lambda each: (reference / each / _WORDS).exists(), map(name, itertools.count(1)))
    alike = [] if is_recording else [each for each in recorded if (reference / each / _WORDS).read_text() == words]
    for each in itertools.chain(alike, map(name, itertools.count(1))):
        try:
            (trial / f"claimed-{each}").touch(exist_ok=False)
        except FileExistsError:
            continue
        if is_recording:
            (reference / each).mkdir(parents=True, exist_ok=True)
            (reference / each / _WORDS).write_text(words)
        return each
    raise AssertionError
