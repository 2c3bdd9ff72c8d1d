"""The jobs that a loaded hunt can do."""

import copy
import dataclasses
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch

from kbisect.errors import UsageError
from kbisect.hunt import spread
from kbisect.hunt.changes import Flag, Replace
from kbisect.hunt.declaration import Hunt
from kbisect.hunt.plain import to_plain
from kbisect.hunt.trial import Status, Verdict
from kbisect.oracle.reference import Observed, Reference
from kbisect.oracle.rules import Fixed
from kbisect.sources.configs import resolve
from kbisect.wire import Message
from kbisect.worker import compiling, execution, switches
from kbisect.worker.execution import Subject
from kbisect.worker.reporter import Reporter


class HuntWorkload:
    def __init__(self, hunt: Hunt, folder: Path, options: Message, traits: Message) -> None:
        self.hunt, self.folder, self.options, self.traits = hunt, folder, options, traits
        # Checked before the slow setup, and imported once for all trials.
        for change in hunt.changes:
            if isinstance(change, Flag):
                resolve(change.dotted_name)
        if hunt.compiles:
            compiling.import_compiler()
        execution.seed_everything(hunt.seed)
        self.shared = (hunt.setup(),) if hunt.setup else ()

    def describe(self, job: Message, reporter: Reporter) -> Message:
        hunt = self.hunt
        if not hunt.changes and not hunt.compiles:
            raise UsageError("The hunt has no changes. List some in changes=, or set compile=True.")
        execution.check_device(hunt.device)
        execution.as_dtype(hunt.dtype, "dtype")
        execution.as_dtype(None if isinstance(hunt.autocast, bool) else hunt.autocast, "autocast")
        reporter.phase("build")
        has_sites = any(isinstance(change, Replace) for change in hunt.changes)
        model = (
            execution.build_model(hunt, self.shared) if has_sites or (self.options.get("cure") and hunt.model) else None
        )
        backend = hunt.compile.get("backend", "inductor") if isinstance(hunt.compile, dict) else "inductor"
        on_gpu = torch.cuda.is_initialized()
        traits = {
            **self.traits,
            "children": _children(model) if self.options.get("cure") and hunt.compiles else {},
            "device": f"{hunt.device or 'cuda'} ({torch.cuda.get_device_name(hunt.device)})"
            if on_gpu and "cpu" not in str(hunt.device)
            else str(hunt.device or "cpu"),
            "compiles": hunt.compiles,
            "warms_up": hunt.compiles and backend == "inductor" and not on_gpu,
            "has_reference": hunt.model is not None,
            "calibrates": hunt.atol is None and hunt.rtol is None,
            "timeout": hunt.timeout,
            "atol": hunt.atol,
            "rtol": hunt.rtol,
            "slower_than": hunt.slower_than,
        }
        watched = [
            self.folder / path if (self.folder / path).exists() else Path(path).absolute() for path in hunt.watch
        ]
        for path in watched:
            if not path.exists():
                raise UsageError(f"watch= names {path}, which does not exist.")
        changes = [to_plain(info) for info in switches.describe(hunt.changes, model, self.folder)]
        return {"changes": changes, "traits": traits, "watch": [str(path) for path in watched]}

    def reference(self, job: Message, reporter: Reporter) -> Message:
        reporter.phase("build")
        subject = Subject.build(self.hunt, self.shared)
        reporter.phase("reference")
        observed = subject.observe(subject.model, lambda _: None)
        if not any(isinstance(leaf, torch.Tensor) or leaf != "None" for leaf in observed.leaves.values()):
            raise UsageError("There is nothing to judge: the model returns no value, or outputs= picks none.")
        Reference.save(Path(job["reference"]), observed)
        return {"device": subject.device_type}

    def calibrate(self, job: Message, reporter: Reporter) -> Message:
        reporter.phase("build")
        subject = Subject.build(self.hunt, self.shared)
        reporter.phase("reference")
        return {"failed": Reference(Path(job["reference"])).calibrate(subject.observe_in_float64(job["whole"]))}

    def trial(self, job: Message, reporter: Reporter) -> Message:
        board = switches.Switchboard(self.hunt.changes, job["on"])
        compiling.report_compile_phases(reporter)
        reporter.phase("build")
        verdict = self._try_test(board, reporter) if self.hunt.test else self._try_model(job, board, reporter)
        return {"verdict": to_plain(dataclasses.replace(verdict, idle=board.idle))}

    def _try_model(self, job: Message, board: switches.Switchboard, reporter: Reporter) -> Verdict:
        hunt = self.hunt
        reference = Reference(Path(job["reference"]))
        if hunt.compiles and reference.observed.random:
            # Otherwise Inductor draws other random numbers than eager does.
            resolve("torch._inductor.config.fallback_random").set(True)
        board.apply_before_build()
        if "fuzz" in self.options and job["on"]:
            reporter.phase("reference")  # a flag can break eager too, and that is another kind of bug
            eager = Subject.build(hunt, copy.deepcopy(self.shared))
            eager.observe(eager.model, lambda _: None)
            reporter.phase("build")
        subject = Subject.build(hunt, self.shared)
        board.apply_to(subject.model)
        is_eager = job.get("parts") == [] or not hunt.compiles
        if "parts" in job:
            compiling.compile_parts(subject.model, job["parts"], hunt.compile)
        call = subject.model if "parts" in job else compiling.compiled(subject.model, hunt.compile)
        observed = subject.observe(call, reporter.phase, board.undo_patches)
        reporter.phase("compare")
        unlike = _first_unlike(observed, reference.observed)
        if unlike and not board.acted_before_build:
            reason = (
                f"{unlike} differs from the reference's before the call. Seed whatever makes it, or make it in setup=."
            )
            return Verdict(Status.INVALID, reason, "invalid: unseeded build")
        fixed = None if hunt.atol is None and hunt.rtol is None else Fixed(hunt.atol or 0.0, hunt.rtol or 0.0)
        is_reference_again = is_eager and not job["on"]
        # Calibration cannot tell rounding from a difference between two runs, and would make room for both.
        verdict = reference.judge(observed, fixed, calibrated=not is_reference_again)
        if verdict.status.failed and is_reference_again:
            reason = f"The reference disagrees with itself from run to run: {verdict.detail}"
            return Verdict(Status.INVALID, reason, "invalid: unstable reference", mismatch=verdict.mismatch)
        if verdict.status.failed and unlike:
            verdict.detail += f". The changes also altered {unlike} before the call"
        return verdict

    def _try_test(self, board: switches.Switchboard, reporter: Reporter) -> Verdict:
        hunt = self.hunt
        assert hunt.test is not None
        board.apply_before_build()
        if hunt.device:
            torch.set_default_device(hunt.device)
        if hunt.dtype:
            torch.set_default_dtype(execution.as_dtype(hunt.dtype, "dtype"))  # type: ignore[arg-type]
        test = compiling.compiled(hunt.test, hunt.compile)
        cast = execution.as_dtype(None if isinstance(hunt.autocast, bool) else hunt.autocast, "autocast")

        def attempt(function: Callable[..., Any], phase: str) -> Verdict:
            execution.seed_everything(hunt.seed)
            reporter.phase(phase)
            with torch.autocast(torch.device(hunt.device or "cpu").type, cast) if hunt.autocast else nullcontext():
                answer = function(*self.shared)
            execution.wait_for_device()
            return _verdict_of_answer(answer)

        if "fuzz" not in self.options:
            return attempt(test, "run")
        # A fuzz always compares with eager, and never with a baseline that was itself compiled.
        resolve("torch._inductor.config.fallback_random").set(True)
        if (eager := attempt(hunt.test, "reference")).status != Status.PASS:
            return eager
        verdict = attempt(test, "run")
        if eager.values and verdict.values:
            verdict = spread.not_finite(verdict) or spread.judge(verdict, [eager.values] * 2, hunt.atol, hunt.rtol)
        return dataclasses.replace(verdict, values=None)


def _children(model: Any) -> dict[str, list[str]]:
    """For each module that has any, the parts that can be compiled alone. A mere container stands for what it holds."""

    def parts(prefix: str, module: torch.nn.Module) -> list[str]:
        found = []
        for name, child in module.named_children():
            is_container = type(child).forward is torch.nn.Module.forward
            found += parts(f"{prefix}{name}.", child) if is_container else [prefix + name]
        return found

    modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
    return {name: found for name, module in modules if (found := parts(f"{name}." if name else "", module))}


def _first_unlike(observed: Observed, reference: Observed) -> str | None:
    return next((name for name, value in reference.before.items() if observed.before.get(name) != value), None)


def _verdict_of_answer(answer: Any) -> Verdict:
    if answer is None:
        return Verdict(Status.PASS)

    def plain(item: Any) -> Any:
        return item.detach().tolist() if isinstance(item, torch.Tensor) else item

    try:
        array = np.asarray([plain(item) for item in answer] if isinstance(answer, list | tuple) else plain(answer))
    except ValueError:
        array = np.asarray(None)
    if array.size and array.dtype.kind == "b":
        return (
            Verdict(Status.PASS)
            if array.all()
            else Verdict(Status.WRONG_RESULT, "the test returned False", "wrong_result: false")
        )
    if array.size and array.dtype.kind in "fiu":
        return Verdict(Status.PASS, values=array.astype(float).ravel().tolist())
    reason = f"The test returned {answer!r:.60}. It must return None, a boolean, a float or a list of floats."
    return Verdict(Status.INVALID, reason, "invalid: unknown answer")
