"""The jobs that a loaded hunt file can do."""

import copy
import dataclasses
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kbisect.errors import UsageError
from kbisect.hunt import spread
from kbisect.hunt.changes import Flag, Patcher, Replace
from kbisect.hunt.declaration import Hunt
from kbisect.hunt.plain import to_plain
from kbisect.hunt.trial import Status, Verdict
from kbisect.oracle.rules import Standard
from kbisect.oracle.timing import race, timer_of
from kbisect.sources.configs import resolve
from kbisect.wire import Message
from kbisect.worker import compiling, inventory
from kbisect.worker.answers import verdict_of_answer
from kbisect.worker.execution import observe, plain_call, wait_for_device
from kbisect.worker.judging import Judge, warnings_in
from kbisect.worker.model_script import model_script
from kbisect.worker.reporter import Reporter
from kbisect.worker.rival import Rival, RivalFailedError
from kbisect.worker.sites.jobs import SiteJobs
from kbisect.worker.subject import Subject, as_dtype, autocast_of, build_model, device_in_words, seed_everything
from kbisect.worker.switches import Switchboard

Run = Callable[[], object]


class HuntWorkload(SiteJobs):
    def __init__(self, hunt: Hunt, path: Path, options: Message, traits: Message) -> None:
        self.hunt, self.options, self.traits = hunt.sized({}), options, traits
        self.hunt_file, self.folder = str(path), path.parent
        # Checked before the slow setup, and imported once for all trials.
        for change in hunt.changes:
            if isinstance(change, Flag):
                resolve(change.dotted_name)
        if hunt.compiles:
            compiling.import_compiler()
        if hunt.judges_gradients:
            importlib.import_module("torch.fx.experimental.symbolic_shapes")  # or each backward would
        seed_everything(hunt.seed)
        self.shared = (hunt.setup(),) if hunt.setup else ()

    @property
    def standard(self) -> Standard:
        return Judge.of("", self.options, self.hunt.atol, self.hunt.rtol, uses_suites=False).standard

    def adapt(self, job: Message) -> None:
        """Before each job."""
        self.hunt = self.hunt.sized(job.get("sizes", {}))

    def describe(self, job: Message, reporter: Reporter) -> Message:
        hunt, cures = self.hunt, self.options.get("cure")
        if not hunt.changes and not hunt.compiles:
            raise UsageError("The hunt has no changes. List some in changes=, or set compile=True.")
        device_in_words(hunt.device)
        as_dtype(hunt.dtype, "dtype=")
        autocast_of(hunt, "cpu")
        reporter.phase("build")
        has_sites = any(isinstance(change, Replace) for change in hunt.changes)
        model = build_model(hunt, self.shared) if has_sites or (cures and hunt.model) else None
        if hunt.model and any(isinstance(change, Patcher) for change in hunt.changes):
            model = Subject.build(hunt, self.shared).model  # on its device, which a patcher may go by
        backend = hunt.compile.get("backend", "inductor") if isinstance(hunt.compile, dict) else "inductor"
        traits = {
            **self.traits,
            "device": device_in_words(hunt.device),
            "compiles": hunt.compiles,
            "warms_up": hunt.compiles and backend == "inductor" and not torch.cuda.is_initialized(),
            "children": compiling.compilable_parts(model) if cures and hunt.compiles else {},
            "has_reference": hunt.model is not None,
            "calibrates": self.standard.is_calibrated,
            "patchers": [change.id for change in hunt.changes if isinstance(change, Patcher)],
            "sizes": dict(hunt.sizes),
            **{name: getattr(hunt, name) for name in ("timeout", "atol", "rtol", "slower_than")},
        }
        watched = [
            self.folder / path if (self.folder / path).exists() else Path(path).absolute() for path in hunt.watch
        ]
        for path in watched:
            if not path.exists():
                raise UsageError(f"watch= names {path}, which does not exist.")
        changes = [to_plain(info) for info in inventory.describe(hunt.changes, model, self.folder)]
        return {"changes": changes, "traits": traits, "watch": [str(path) for path in watched]}

    def reference(self, job: Message, reporter: Reporter) -> Message:
        subject = self._untouched_subject(reporter)
        self._judge(job).record(subject)
        return {"device": subject.device_type}

    def calibrate(self, job: Message, reporter: Reporter) -> Message:
        return {"failed": self._judge(job).calibrate(self._untouched_subject(reporter), job["whole"])}

    def trial(self, job: Message, reporter: Reporter) -> Message:
        hunt, board = self.hunt, Switchboard(self.hunt.changes, job["on"])
        board.binds_pieces = "unbound" not in job
        is_timed = (hunt.slower_than and "parts" not in job) or "speed" in job
        rival = Rival(job, self.untouched, may_fork=job["was_loaded"] and not job["untouched"]) if is_timed else None
        compiling.report_compile_phases(reporter)
        reporter.phase("build")

        def finish(verdict: Verdict, run: Run) -> Verdict:
            if rival and verdict.status == Status.PASS:
                with board.patches():
                    verdict = self._race(verdict, rival, run, reporter)
            return dataclasses.replace(verdict, idle=board.idle)

        verdict = (
            finish(*self._try_test(board, reporter)) if hunt.test else self._try_model(job, board, reporter, finish)
        )
        return {"verdict": to_plain(verdict), "notes": warnings_in(verdict.suites)}

    def model_scripts(self, job: Message, reporter: Reporter) -> Message:
        text = model_script(self.hunt, self.shared, self.hunt_file, job)
        return {"scripts": [{"text": text}] if text else []}

    def untouched(self) -> Run:
        """The workload with no change on, for timing."""
        if self.hunt.test:
            return self.prepared_test(self.hunt.compile)
        subject = Subject.build(self.hunt, self.shared)
        return plain_call(subject, compiling.compiled(subject.model, self.hunt.compile))

    def _judge(self, job: Message) -> Judge:
        uses_suites = bool(self.options.get("suites") or self.options.get("strict"))
        return Judge.of(job["reference"], self.options, self.hunt.atol, self.hunt.rtol, uses_suites)

    def _untouched_subject(self, reporter: Reporter) -> Subject:
        reporter.phase("build")
        subject = Subject.build(self.hunt, self.shared)
        reporter.phase("reference")
        return subject

    def _try_model(
        self, job: Message, board: Switchboard, reporter: Reporter, finish: Callable[[Verdict, Run], Verdict]
    ) -> Verdict:
        hunt, judge = self.hunt, self._judge(job)
        reference = judge.given.observed
        if hunt.compiles and reference.draws:
            _draw_as_eager_does()
        board.apply_before_build()
        with board.patches():
            if "fuzz" in self.options and job["on"]:
                reporter.phase("reference")  # a flag can break eager too, and that is another kind of bug
                eager = Subject.build(hunt, copy.deepcopy(self.shared))
                observe(eager, eager.model)
                reporter.phase("build")
            subject = Subject.build(hunt, self.shared)
        board.apply_to(subject.model)
        if "parts" in job:
            compiling.compile_parts(subject.model, job["parts"], hunt.compile)
        call = subject.model if "parts" in job else compiling.compiled(subject.model, hunt.compile)
        is_reference_again = not job["on"] and (job.get("parts") == [] or not hunt.compiles)
        # Calibration cannot tell rounding from a difference between two runs, and would make room for both.
        judge.standard = dataclasses.replace(judge.standard, by_dtype=is_reference_again)
        verdict, observed = judge.judge_given(subject, call, reporter.phase, board.patches)

        if self.options.get("diagnose") or "kernels" in self.traits:
            verdict.report = judge.given.absolute_errors(observed)
        unlike = next((name for name, value in reference.before.items() if observed.before.get(name) != value), None)
        if unlike and not board.may_alter_the_build:
            reason = (
                f"{unlike} differs from the reference's before the call. Seed whatever makes it, or make it in setup=."
            )
            return Verdict(Status.INVALID, reason, "invalid: unseeded build")
        if verdict.status != Status.PASS and is_reference_again:
            reason = f"The reference disagrees with itself from run to run: {verdict.detail}"
            return Verdict(Status.INVALID, reason, "invalid: unstable reference", mismatch=verdict.mismatch)
        if verdict.status.failed and unlike:
            verdict.detail += f". The changes also altered {unlike} before the call"
        verdict = finish(verdict, plain_call(subject, call))
        if verdict.status != Status.PASS or is_reference_again:
            return verdict
        if failure := judge.judge_others(subject, lambda: call, reporter.phase, advisory=False, scope=board.patches):
            verdict = dataclasses.replace(failure, idle=verdict.idle)
        return judge.judge_advisory(
            verdict, subject, lambda: call, reporter, self.options.get("strict", False), board.patches
        )

    def _try_test(self, board: Switchboard, reporter: Reporter) -> tuple[Verdict, Run]:
        board.apply_before_build(has_model=False)
        test = self.prepared_test(self.hunt.compile)

        def attempt(run: Run, phase: str) -> Verdict:
            reporter.phase(phase)
            with board.patches():
                answer = run()
                wait_for_device()
            return verdict_of_answer(answer)

        if "fuzz" not in self.options:
            return attempt(test, "run"), test
        # A fuzz always compares with eager, and never with a baseline that was itself compiled.
        _draw_as_eager_does()
        if (eager := attempt(self.prepared_test(False), "reference")).status != Status.PASS:
            return eager, test
        verdict = attempt(test, "run")
        if eager.values and verdict.values:
            verdict = spread.not_finite(verdict) or spread.judge(
                verdict, [eager.values] * 2, self.hunt.atol, self.hunt.rtol
            )
        return dataclasses.replace(verdict, values=None), test

    def prepared_test(self, compile_with: bool | dict[str, Any]) -> Run:
        hunt = self.hunt
        assert hunt.test is not None
        if hunt.device:
            torch.set_default_device(hunt.device)
        if dtype := as_dtype(hunt.dtype, "dtype="):
            torch.set_default_dtype(dtype)
        test = compiling.compiled(hunt.test, compile_with)
        seed_everything(hunt.seed)

        def run() -> object:
            with autocast_of(hunt, torch.device(hunt.device or "cpu").type):
                return test(*self.shared)

        return run

    def _race(self, verdict: Verdict, rival: Rival, run: Run, reporter: Reporter) -> Verdict:
        limit = self.hunt.slower_than or 1.0
        reporter.phase("run")
        reporter.sampling = False
        try:
            times = race(rival.timer(), timer_of(run), limit)
        except RivalFailedError:
            return Verdict(Status.INVALID, "the untouched workload that it was timed against died", "invalid: no rival")
        finally:
            reporter.sampling = True
        if not self.hunt.slower_than:
            return dataclasses.replace(verdict, report=verdict.report | times.report)
        low, high = times.bounds
        detail = (
            f"{times.ratio:.2f} times as long as with no change on ({low:.2f} to {high:.2f}); the limit is {limit:g}"
        )
        # Only when the whole interval is over the limit: a hunt must not chase noise.
        status = Status.SLOW if low > limit else Status.PASS
        return Verdict(status, detail, margin=times.ratio / limit, values=verdict.values)


def _draw_as_eager_does() -> None:
    resolve("torch._inductor.config.fallback_random").set(True)
