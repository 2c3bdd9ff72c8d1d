"""kbisect inside a script's own process: it seeds it, switches its swaps, and takes it along the reference's tape."""

import atexit
import dataclasses
import multiprocessing
import multiprocessing.util
import os
import random
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import ClassVar, NoReturn, Self

import numpy as np
import torch

from kbisect import wire
from kbisect.changes import watching
from kbisect.changes.swap_watch import SwapWatch
from kbisect.changes.switchboard import Switchboard
from kbisect.changes.watching import watched
from kbisect.errors import OwnTrouble
from kbisect.execution.onlooker import Onlooker, nested, onlooker_of
from kbisect.execution.random_swaps import RandomSwaps
from kbisect.execution.swapping import Swapping
from kbisect.execution.trouble import own_work
from kbisect.instrument.flags import set_flag
from kbisect.instrument.hooks import after_import
from kbisect.model.trial import Status, Verdict
from kbisect.oracle.conditions import Conditions
from kbisect.oracle.following import Calibrating, Flipping, Judging, PartedError, Recording
from kbisect.oracle.rules import Criteria
from kbisect.oracle.tape import BACKWARD, Tape
from kbisect.process.child.imports import import_ahead
from kbisect.process.jobs import Calibrate, ComputeReference, Interposed, Interposition, RunTrial, Worker
from kbisect.process.messages import Message, Note
from kbisect.process.reporter import Reporter
from kbisect.workloads.script.census import Census
from kbisect.workloads.script.coverage import TakeCensus
from kbisect.workloads.script.discovery import next_step_to_report
from kbisect.workloads.script.events import FoundSwap, Probed
from kbisect.workloads.script.listing import listed, with_its_line
from kbisect.workloads.script.stepping import ScriptSteps
from kbisect.workloads.script.tapes import claim_tape
from kbisect.workloads.script.traits import CommandTraits, ProbeOrder

# A script may fail in its first validation, or check itself at its end. Its first run gets this long to reach that.
_GRACE_SECONDS = 20.0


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
        self.board = Switchboard(watch, None if given.is_first else self._is_on)
        self._found: dict[str, FoundSwap] = {}
        if given.is_first:
            self.board.on_found = lambda swap: self._found.update({swap.id: listed(swap)})
            watching.on_first_run.append(self._own_work()(self._report_swap))
        watch.own_work = self._own_work
        self.is_reference_again = isinstance(self.job, RunTrial) and not self.job.on and not given.is_first
        self.is_reference_again &= not self.traits.compiles or getattr(self.job, "parts", None) == []
        self.steps = ScriptSteps(
            aside=self._aside,
            whole=isinstance(self.job, Calibrate) and self.job.whole,
            will_train=self.traits.trains and not given.is_first,
            notes_settings=bool(self.traits.given),
            on_nan=self._report_nan if given.is_first else None,
            must_repeat=self.is_reference_again,
            begin=self._own_work()(self._begin),
            before_call=self._own_work()(self._look_for_swaps),
            models=lambda: watch.births.models,
            after_step=self._after_step,
            guarded=self._guarded,
        )
        self._script = getattr(sys.modules["__main__"], "__file__", None) or ""
        self._interposition: Interposition | None = None
        self._onlooker: Onlooker | None = None
        self._census: Census | None = None
        self._is_compared = self.traits.has_reference or bool(self.job.onlooker)
        if isinstance(self.job, RunTrial) and self.traits.may_lack_reference:
            self._is_compared &= worker.reference.exists()
        self._pid, self._has_ended, self._limit_met = os.getpid(), False, 0.0
        self._process, self._next_report = "", (False, 0)

    @classmethod
    def of(cls, path: str, report: Callable[..., None], summarise: Callable[[], None]) -> Self:
        return cls(wire.unpack(Path(path).read_bytes(), ProbeOrder), report, summarise)

    def install(self, unseeded: dict[str, str]) -> None:
        seed = self.worker.order.spec.options.seed or 0
        if self.given.seeds:
            torch.manual_seed(seed)
            if unseeded.get("random") == repr(random.getstate()):
                random.seed(seed)
            if unseeded.get("numpy") == repr(np.random.get_state()[1][:9]):  # type: ignore[index]
                np.random.seed(seed % 2**32)
            np.random.bit_generator.randbits = random.Random(seed).getrandbits  # type: ignore[attr-defined]
        if not isinstance(self.job, RunTrial) or self.job.parts == []:
            after_import(
                "torch._dynamo",
                lambda _: torch._dynamo.eval_frame._set_stance(torch._dynamo.eval_frame.DynamoStance("force_eager")),
            )
        elif self._is_compared and self.traits.draws:  # so that compiled dropout draws as the reference's did
            after_import("torch._inductor.config", lambda config: set_flag(config, "fallback_random", True))
        self.steps.install()
        atexit.register(self._end)

    def _begin(self) -> None:
        """At the first call of a model, when the process knows its rank."""
        job, steps, loaded = self.job, self.steps, self.worker.workload_as(Swapping)
        if self._pid != os.getpid():  # forked by a launcher, and so never to reach atexit
            self._pid = os.getpid()
            multiprocessing.util.Finalize(None, self._end, exitpriority=0)
        if isinstance(job, Interposed):
            self._interposition = interposition = job.interposition(self.worker)
            self.board.interpose = interposition.interpose
            steps.held.enter_context(interposition.running(self.board.lifted))
        elif isinstance(job, TakeCensus):
            self._census = Census(self.board)
            steps.held.enter_context(self._census.running())
        elif self._is_compared and not self.given.is_first:
            self._process = claim_tape(self.worker.reference, self.worker.folder, isinstance(job, ComputeReference))
            self._onlooker = onlooker = onlooker_of(self.worker, self._process)
            steps.watching = onlooker.watching if onlooker else steps.watching
            tape, criteria = Tape(self.worker.reference / self._process), loaded.criteria
            if isinstance(job, ComputeReference):
                steps.run = Recording(tape, criteria)
            elif isinstance(job, Calibrate):
                steps.run = Flipping(tape, criteria, job.flip) if job.flip else Calibrating(tape, criteria)
            else:
                self._judge(tape, criteria)

    def _judge(self, tape: Tape, criteria: Criteria) -> None:
        steps, onlooker, on = self.steps, self._onlooker, set(self.job.on)
        has_kernels = bool(on.difference(self.traits.plans, self.traits.remedies))
        criteria = dataclasses.replace(criteria, is_repeat=self.is_reference_again, allows_autocast=has_kernels)
        steps.run = judging = (onlooker.judging if onlooker else Judging)(tape, criteria)
        judging.goes_on = self.given.runs_on
        if on.intersection(self.traits.given):
            judging.conditions = Conditions(allows_precision=bool(criteria.precision))
        if not self.traits.compiles or getattr(self.job, "parts", None) == []:
            swaps = RandomSwaps(lambda: None if self._has_ended else steps, self.worker.reporter, tape.has(BACKWARD))
            if around := nested(onlooker.around if onlooker else None, swaps.around if self.traits.draws else None):
                self.board.interpose = lambda change, old, new: around(change, old, watched(change, new))

    def _is_on(self, swap: str) -> bool:
        """A swap that the first run did not make is part of whichever given change brings it in."""
        if swap in self.traits.swaps:
            return swap in self.job.on
        return (
            self.given.keeps_swaps or swap in self.traits.kept or any(each in self.traits.given for each in self.job.on)
        )

    def _look_for_swaps(self) -> None:
        self.board.update()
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
        if given.is_first and (
            (bool(self.steps.counts["backwards"]), done) >= self._next_report or done == given.steps
        ):
            self._report_step()
        if self._has_ended or given.steps is None or "PYTEST_CURRENT_TEST" in os.environ:
            return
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
        path = self.worker.folder / f"last-step-{os.getppid() if 'RANK' in os.environ else os.getpid()}"
        if time.time() > min(self._limit_met + _GRACE_SECONDS, self.given.grace_until):
            with suppress(FileExistsError):
                path.symlink_to(str(done + (2 if "RANK" in os.environ else 0)))
        return not path.is_symlink() or done < int(os.readlink(path))

    @contextmanager
    def _aside(self) -> Iterator[None]:
        self.worker.reporter.phase("compare")
        with self.board.lifted(forwards_too=False):
            yield
        self.worker.reporter.phase("run")

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """The script must not get to tidy up, or to save, after a run that was cut short."""
        try:
            yield
        except PartedError:
            if not self._has_ended:
                self._leave()
        except OwnTrouble as trouble:
            self._report("trouble", why=str(trouble), is_fault=trouble.is_fault)
            self._has_ended = True
            self._leave()

    @contextmanager
    def _own_work(self) -> Iterator[None]:
        """What goes wrong in here is kbisect's fault, even in a method of the script's that only kbisect has called."""
        with self._guarded(), own_work(is_for_the_user=False):
            yield

    def _leave(self, was_cut: bool = False) -> NoReturn:
        self._end(was_cut, was_ended=True)
        self._summarise()
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        os._exit(0)

    def _end(self, was_cut: bool = False, was_ended: bool = False) -> None:
        if self._has_ended or self._pid != os.getpid():
            return
        self._has_ended = True
        with self._own_work():
            self._conclude(was_cut, was_ended)

    def _conclude(self, was_cut: bool, was_ended: bool) -> None:
        run, verdict = self.steps.run, Verdict(Status.PASS)
        if not was_ended:
            with suppress(PartedError):
                self.steps.finish()
        if self._onlooker:
            self._onlooker.report()
        if isinstance(run, Recording):
            run.end()
        elif isinstance(run, Calibrating):
            run.tape.save()
        if isinstance(run, Recording) and run.held_from:
            self.worker.reporter.send(Note(run.note))
        if isinstance(run, Judging):
            if unmatched := self.steps.matching.unmatched:
                with suppress(PartedError):
                    run.lose_step(unmatched)
            verdict = run.concluded(verdict)
            if verdict.status.failed and self.is_reference_again:
                verdict = verdict.of_the_reference_again("script")
            if verdict.status.failed and (test := os.environ.get("PYTEST_CURRENT_TEST", "").rpartition(" ")[0]):
                verdict.detail, verdict.signature = f"{test}: {verdict.detail}", f"{verdict.signature} in {test}"
        verdict = self._interposition.verdict if self._interposition else verdict
        verdict = self._census.verdict if self._census else verdict
        verdict.steps, ran = self.steps.counts, self.board.ran
        probed = Probed(0, 0, None, verdict, ran, was_cut or bool(self._limit_met), run.tape.has_ties)
        probed.was_ended, probed.process = was_ended, self._process
        if self.given.is_first:
            self._report_step()
            probed.idle = [swap for name, swap in self._found.items() if name not in ran]
            probed.watched = [each.home for each in self.board.watch.other_classes.values()]
            probed.libraries = self.board.watch.libraries
            probed.draws, probed.is_sharded = self.steps.has_drawn, self.steps.is_sharded and self.steps.trains
            probed.is_library_aliased = self.board.watch.is_library_aliased
        fields = wire.to_builtins(probed)
        self._report("probed", **{name: fields[name] for name in fields.keys() - {"type", "pid", "time", "rank"}})


def warm_up(traits: CommandTraits) -> None:
    """In a template."""
    Probe.watch = SwapWatch(traits.watched)
    import_ahead(["torch.fx.experimental.symbolic_shapes", *traits.libraries])
