"""The jobs that a loaded hunt file can do."""

import copy
import dataclasses
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kbisect.analyses.shrink.child import SiteJobs
from kbisect.changes import inventory
from kbisect.changes.applying import AppliedChanges
from kbisect.changes.configs import resolve
from kbisect.errors import UsageError
from kbisect.execution.instance import (
    ModelInstance,
    as_dtype,
    autocast_of,
    build_model,
    device_in_words,
    seed_everything,
)
from kbisect.execution.judging import Judge, warnings_in
from kbisect.execution.observing import observe, plain_call, wait_for_device
from kbisect.model import spread
from kbisect.model.changes import Flag, Patcher, Replace
from kbisect.model.declaration import Hunt
from kbisect.model.plain import to_plain
from kbisect.model.trial import Status, Verdict
from kbisect.oracle.rules import Criteria
from kbisect.oracle.timing import race, timer_of
from kbisect.process.child.reporter import Reporter
from kbisect.wire import Message
from kbisect.workloads.hunt_file import compiling
from kbisect.workloads.hunt_file.answers import verdict_of_answer
from kbisect.workloads.hunt_file.baseline_timer import BaselineDiedError, BaselineTimer
from kbisect.workloads.hunt_file.repro import model_script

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
    def criteria(self) -> Criteria:
        return Judge.of("", self.options, self.hunt.atol, self.hunt.rtol, uses_suites=False).criteria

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
            model = ModelInstance.build(hunt, self.shared).model  # on its device, which a patcher may go by
        backend = hunt.compile.get("backend", "inductor") if isinstance(hunt.compile, dict) else "inductor"
        traits = {
            **self.traits,
            "device": device_in_words(hunt.device),
            "compiles": hunt.compiles,
            "warms_up": hunt.compiles and backend == "inductor" and not torch.cuda.is_initialized(),
            "children": compiling.compilable_parts(model) if cures and hunt.compiles else {},
            "has_reference": hunt.model is not None,
            "calibrates": self.criteria.is_calibrated,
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
        instance = self._untouched_subject(reporter)
        self._judge(job).record(instance)
        return {"device": instance.device_type}

    def calibrate(self, job: Message, reporter: Reporter) -> Message:
        return {"failed": self._judge(job).calibrate(self._untouched_subject(reporter), job["whole"])}

    def trial(self, job: Message, reporter: Reporter) -> Message:
        hunt, applied = self.hunt, AppliedChanges(self.hunt.changes, job["on"])
        applied.binds_pieces = "unbound" not in job
        is_timed = (hunt.slower_than and "parts" not in job) or "speed" in job
        rival = (
            BaselineTimer(job, self.untouched, may_fork=job["was_loaded"] and not job["untouched"])
            if is_timed
            else None
        )
        compiling.report_compile_phases(reporter)
        reporter.phase("build")

        def finish(verdict: Verdict, run: Run) -> Verdict:
            if rival and verdict.status == Status.PASS:
                with applied.patches():
                    verdict = self._race(verdict, rival, run, reporter)
            return dataclasses.replace(verdict, idle=applied.idle)

        verdict = (
            finish(*self._try_test(applied, reporter)) if hunt.test else self._try_model(job, applied, reporter, finish)
        )
        return {"verdict": to_plain(verdict), "notes": warnings_in(verdict.suites)}

    def model_scripts(self, job: Message, reporter: Reporter) -> Message:
        text = model_script(self.hunt, self.shared, self.hunt_file, job)
        return {"scripts": [{"text": text}] if text else []}

    def untouched(self) -> Run:
        """The workload with no change on, for timing."""
        if self.hunt.test:
            return self.prepared_test(self.hunt.compile)
        instance = ModelInstance.build(self.hunt, self.shared)
        return plain_call(instance, compiling.compiled(instance.model, self.hunt.compile))

    def _judge(self, job: Message) -> Judge:
        uses_suites = bool(self.options.get("suites") or self.options.get("strict"))
        return Judge.of(job["reference"], self.options, self.hunt.atol, self.hunt.rtol, uses_suites)

    def _untouched_subject(self, reporter: Reporter) -> ModelInstance:
        reporter.phase("build")
        instance = ModelInstance.build(self.hunt, self.shared)
        reporter.phase("reference")
        return instance

    def _try_model(
        self, job: Message, applied: AppliedChanges, reporter: Reporter, finish: Callable[[Verdict, Run], Verdict]
    ) -> Verdict:
        hunt, judge = self.hunt, self._judge(job)
        reference = judge.given.observed
        if hunt.compiles and reference.draws:
            _draw_as_eager_does()
        applied.apply_before_build()
        with applied.patches():
            if "fuzz" in self.options and job["on"]:
                reporter.phase("reference")  # a flag can break eager too, and that is another kind of bug
                eager = ModelInstance.build(hunt, copy.deepcopy(self.shared))
                observe(eager, eager.model)
                reporter.phase("build")
            instance = ModelInstance.build(hunt, self.shared)
        applied.apply_to(instance.model)
        if "parts" in job:
            compiling.compile_parts(instance.model, job["parts"], hunt.compile)
        call = instance.model if "parts" in job else compiling.compiled(instance.model, hunt.compile)
        is_reference_again = not job["on"] and (job.get("parts") == [] or not hunt.compiles)
        # Calibration cannot tell rounding from a difference between two runs, and would make room for both.
        judge.criteria = dataclasses.replace(judge.criteria, by_dtype=is_reference_again)
        verdict, observed = judge.judge_given(instance, call, reporter.phase, applied.patches)

        if self.options.get("diagnose") or "kernels" in self.traits:
            verdict.report = judge.given.absolute_errors(observed)
        unlike = next((name for name, value in reference.before.items() if observed.before.get(name) != value), None)
        if unlike and not applied.may_alter_the_build:
            reason = (
                f"{unlike} differs from the reference's before the call. Seed whatever makes it, or make it in setup=."
            )
            return Verdict(Status.INVALID, reason, "invalid: unseeded build")
        if verdict.status != Status.PASS and is_reference_again:
            reason = f"The reference disagrees with itself from run to run: {verdict.detail}"
            return Verdict(Status.INVALID, reason, "invalid: unstable reference", mismatch=verdict.mismatch)
        if verdict.status.failed and unlike:
            verdict.detail += f". The changes also altered {unlike} before the call"
        verdict = finish(verdict, plain_call(instance, call))
        if verdict.status != Status.PASS or is_reference_again:
            return verdict
        if failure := judge.judge_others(instance, lambda: call, reporter.phase, advisory=False, scope=applied.patches):
            verdict = dataclasses.replace(failure, idle=verdict.idle)
        return judge.judge_advisory(
            verdict, instance, lambda: call, reporter, self.options.get("strict", False), applied.patches
        )

    def _try_test(self, applied: AppliedChanges, reporter: Reporter) -> tuple[Verdict, Run]:
        applied.apply_before_build(has_model=False)
        test = self.prepared_test(self.hunt.compile)

        def attempt(run: Run, phase: str) -> Verdict:
            reporter.phase(phase)
            with applied.patches():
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

    def _race(self, verdict: Verdict, rival: BaselineTimer, run: Run, reporter: Reporter) -> Verdict:
        limit = self.hunt.slower_than or 1.0
        reporter.phase("run")
        reporter.sampling = False
        try:
            times = race(rival.timer(), timer_of(run), limit)
        except BaselineDiedError:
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
