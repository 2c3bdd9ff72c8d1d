"""The jobs that a loaded hunt file can do."""

import dataclasses
import importlib
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kbisect.changes import inventory
from kbisect.changes.declared import DeclaredChanges
from kbisect.changes.flags import resolve
from kbisect.errors import UsageError, name_some
from kbisect.execution.calls import outside_checkpoints
from kbisect.execution.instance import as_dtype, autocast_of, build_model, device_in_words, seed_everything
from kbisect.execution.observation import plain_call, run_program
from kbisect.execution.runner import SuiteRunner
from kbisect.execution.workload import SwapWorkload
from kbisect.instrument import internals
from kbisect.model.changes import Flag, Patcher, Replace
from kbisect.model.declaration import Hunt
from kbisect.model.options import Options
from kbisect.model.trial import Verdict
from kbisect.oracle.heads import StopRun
from kbisect.oracle.leaves import flatten
from kbisect.oracle.tolerance import Criteria
from kbisect.process.jobs import Calibrate, Calibration, Description, Interposed, RunTrial, Worker
from kbisect.process.messages import Note
from kbisect.repro.model import model_script
from kbisect.repro.script import Framing, Script
from kbisect.wire import Tagged
from kbisect.workloads.hunt_file.baseline_timer import Timeable
from kbisect.workloads.hunt_file.trial import Builder, HuntTrial, Run, compilable_parts


class LoadedHunt(Timeable, SwapWorkload):
    def __init__(self, hunt: Hunt, path: Path, options: Options) -> None:
        gathered = inventory.gather(list(hunt.changes), options)
        given: dict[str, Any] = {"device": options.device, "seed": options.seed, "dtype": options.dtype}
        given["compile"] = True if options.compile and not hunt.compiles else None
        given = {name: value for name, value in given.items() if value is not None}
        self.hunt = hunt = dataclasses.replace(hunt, changes=gathered.changes, **given).sized({})
        self.options, self.traits = options, gathered.traits
        self.hunt_file, self.folder = str(path), path.parent
        # Flags are checked before the slow setup, and torch's lazy parts are imported here once for all trials.
        for change in hunt.changes:
            if isinstance(change, Flag):
                resolve(change.dotted_name)
        if hunt.compiles:
            _ = internals.inductor
        if hunt.optimizer:
            importlib.import_module("torch._dynamo")  # which an optimizer imports
        if hunt.judges_gradients:
            importlib.import_module("torch.fx.experimental.symbolic_shapes")  # which a backward pass imports
        seed_everything(hunt.seed)
        self.shared = (hunt.setup(),) if hunt.setup else ()

    @property
    def _build(self) -> Builder:
        return Builder(self.hunt, self.shared, self.options)

    @property
    def criteria(self) -> Criteria:
        return SuiteRunner.of(Path(), self.options, self.hunt.atol, self.hunt.rtol, uses_suites=False).criteria

    @property
    def picks(self) -> dict[str, Callable[..., Any]]:
        picks = {name: pick for name in ("outputs", "loss") if (pick := getattr(self.hunt, name))}
        return picks if self.hunt.generate is None else {}

    @property
    def judges_gradients(self) -> bool:
        return self.hunt.judges_gradients

    def apply_settings(self, on: list[str]) -> None:
        DeclaredChanges(self.hunt.changes, on).apply_before_build()

    def adapt(self, worker: Worker) -> None:
        self.hunt = self.hunt.sized(worker.job.sizes)

    def describe(self, worker: Worker) -> Description:
        hunt, cures = self.hunt, self.options.cure
        if not (hunt.changes or hunt.compiles or self.options.may_lack_changes):
            raise UsageError("The hunt has no changes. List some in changes=, or set compile=True.")
        device_in_words(hunt.device)  # these three calls refuse a bad value before the slow build
        as_dtype(hunt.dtype, "dtype=")
        autocast_of(hunt, "cpu")
        worker.reporter.phase("build")
        has_sites = any(isinstance(change, Replace) for change in hunt.changes)
        model = build_model(hunt, self.shared) if has_sites or (cures and hunt.model) else None
        if hunt.model and any(isinstance(change, Patcher) for change in hunt.changes):
            model = self._build.model_instance().model  # on its device, which a patcher may go by
        backend = hunt.compile.get("backend", "inductor") if isinstance(hunt.compile, dict) else "inductor"
        traits = dataclasses.replace(
            self.traits,
            device=device_in_words(hunt.device),
            compiles=hunt.compiles,
            warms_up=hunt.compiles and backend == "inductor" and not torch.cuda.is_initialized(),
            children=compilable_parts(model) if cures and hunt.compiles else {},
            has_reference=hunt.model is not None,
            calibrates=self.criteria.is_calibrated,
            patchers=[change.id for change in hunt.changes if isinstance(change, Patcher)],
            sizes=dict(hunt.sizes),
            **{name: getattr(hunt, name) for name in ("timeout", "atol", "rtol", "slower_than")},
        )
        watched = [
            self.folder / path if (self.folder / path).exists() else Path(path).absolute() for path in hunt.watch
        ]
        for path in watched:
            if not path.exists():
                raise UsageError(f"watch= names {path}, which does not exist.")
        infos = inventory.describe(hunt.changes, model, self.folder)
        targets = Counter(info.target for info in infos)
        lone_flags = (each for each in infos if each.kind == "flag" and targets[each.target] == 1)
        same = [flag.id for flag in lone_flags if flag.value == flag.default]
        if same and not (cures or self.options.fuzz):
            worker.reporter.send(Note(f"{name_some(same)} changes nothing: the flag has that value anyway."))
        return Description(infos, Tagged(traits), list(map(str, watched)))

    def reference(self, worker: Worker) -> str:
        instance, suites = self._build.untouched_instance(worker.reporter), self._build.suites(worker)
        suites.record(instance)
        return "cuda" if torch.cuda.is_initialized() else instance.device_type

    def calibrate(self, job: Calibrate, worker: Worker) -> Calibration:
        with suppress(StopRun):  # a diff has seen enough
            build = self._build
            instance = build.untouched_instance(worker.reporter)
            return build.suites(worker).calibrate(instance, job.whole, job.flip, job.nudges)
        return Calibration()

    def trial(self, job: RunTrial, worker: Worker) -> Verdict:
        return HuntTrial(self._build, job, worker).run()

    def interposed(self, job: Interposed, worker: Worker) -> Verdict:
        hunt, interposition = self.hunt, job.interposition(worker)
        changes = DeclaredChanges(hunt.changes, job.on)
        changes.board.interposer = interposition.interpose
        worker.reporter.phase("build")
        changes.apply_before_build(has_model=hunt.model is not None)
        with changes.board.applied():
            instance = self._build.eager_instance()
        if hunt.model:
            changes.apply_to(instance.model)
        interposition.model, autocast = instance.model, partial(autocast_of, hunt, instance.device_type)
        worker.reporter.phase("run")
        with changes.board.applied(), interposition.running(changes.board.lifted, outside_checkpoints):
            instance.seed_call()
            if hunt.is_one_call:
                with torch.set_grad_enabled(hunt.judges_gradients), autocast():
                    flatten(instance.outputs_of(instance.model), "output", drains=True)
            else:
                run_program(instance, instance.model, autocast)
        return interposition.verdict

    def model_script(self, framing: Framing, cwd: str | None, atol: float) -> Script | None:
        return model_script(self.hunt, self.shared, self.hunt_file, framing, cwd, atol)

    def untouched(self) -> Run:
        if self.hunt.test:
            return self._build.prepared_test(self.hunt.compile)
        instance = self._build.model_instance()
        return plain_call(instance, self._build.compiled(instance.model))
