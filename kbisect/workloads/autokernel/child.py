"""An AutoKernel workspace as a workload. Its changes are known only once the model has run."""

import dataclasses
from pathlib import Path

import torch

from kbisect.changes.configs import resolve
from kbisect.errors import UsageError
from kbisect.execution.instance import ModelInstance, as_dtype
from kbisect.execution.observing import plain_call
from kbisect.instrument.errors import chain_of
from kbisect.model.changes import Change, ChangeInfo, Patch, Replace, Toggle
from kbisect.model.declaration import Hunt
from kbisect.model.failures import verdict_of
from kbisect.model.options import Options
from kbisect.oracle.rules import Criteria
from kbisect.process.jobs import Describe, Description, Worker
from kbisect.workloads.autokernel.forms import FORMS
from kbisect.workloads.autokernel.kernel_file import KernelFile
from kbisect.workloads.autokernel.matching import Adapted, mark_sites, matches
from kbisect.workloads.autokernel.model import load_model, make_inputs
from kbisect.workloads.autokernel.traits import ModelSpec, WorkspaceKernel, WorkspaceTraits
from kbisect.workloads.autokernel.workspace import STATE_FILE, entries_of
from kbisect.workloads.hunt_file.child import LoadedHunt


class LoadedWorkspace(LoadedHunt):
    def __init__(self, workspace: Path, given: ModelSpec, options: Options) -> None:
        entries = entries_of(workspace)
        self.entries = {entry.name: entry for entry in entries if entry.path.is_file()}
        dtype = as_dtype(options.dtype or "float16", "--dtype")
        assert dtype is not None
        usual = Criteria("autokernel").fixed_rule(torch.empty(0, dtype=dtype))
        is_fixed = "atol" in given or "rtol" in given
        shape = [int(size) for size in given["input_shape"].split(",")]
        hunt = Hunt(
            setup=lambda: mark_sites(load_model(given, dtype)),
            model=lambda model: model,
            inputs=lambda model: make_inputs(model, shape),
            device=options.device or ("cuda" if torch.cuda.is_available() else "cpu"),
            dtype=dtype,
            atol=given.get("atol", usual.atol) if is_fixed else None,
            rtol=given.get("rtol", usual.rtol) if is_fixed else None,
            watch=[each for each in (workspace / STATE_FILE, *(entry.path for entry in entries)) if each.is_file()],
        )
        self.missing = [entry.name for entry in entries if entry.name not in self.entries]
        super().__init__(hunt, workspace / "*", dataclasses.replace(options, only=[]))

    def adapt(self, worker: Worker) -> None:
        if not isinstance(worker.job, Describe):
            self._use(worker.traits_as(WorkspaceTraits).plans)

    def _use(self, plans: dict[str, dict[str, str]]) -> None:
        changes: list[Change] = []
        for name, places in plans.items():
            kernel = KernelFile(self.entries[name].path, self.folder.parent)
            changes += [] if places else [Toggle(f"{name}@nothing", kernel.load)]  # it must at least load
            for place, form in ((place, FORMS[form]) for place, form in places.items()):
                replacement = Adapted(form, kernel, None if form.fits else resolve(place).get()).around(kernel)
                changes.append(
                    Replace(place, replacement, name) if form.fits else Patch(place, replacement, f"{name}@{place}")
                )
        self.hunt = dataclasses.replace(self.hunt, changes=changes)

    def describe(self, worker: Worker) -> Description:
        worker.reporter.phase("build")
        instance = ModelInstance.build(self.hunt, self.shared)
        try:
            types = {entry.kernel_type for entry in self.entries.values()}
            found = matches(instance.model, plain_call(instance, instance.model), types)
        except Exception as error:
            detail = verdict_of(chain_of(error)).detail
            raise UsageError(f"The untouched model fails: {detail}\nCheck --input-shape and --dtype.") from None
        if not found:
            raise UsageError(
                f"No kernel matches anything in this model: {', '.join(self.entries)}. Check --class-name."
            )
        # Of two kernels of one type, the later change wins, and that should be the better rank.
        plans = {
            name: {place: form for (kind, place), form in found.items() if kind == entry.kernel_type}
            for name, entry in reversed(self.entries.items())
        }
        self._use(plans)
        kernels = [
            WorkspaceKernel(
                kernel_type=entry.kernel_type,
                rank=entry.rank,
                path=str(entry.path),
                speedup=entry.speedup,
                name=name,
                sites=len(plans[name]),
            )
            for name, entry in self.entries.items()
        ]
        self.traits = WorkspaceTraits(plans=plans, kernels=kernels, missing=self.missing)
        description = super().describe(worker)
        return dataclasses.replace(description, changes=list(map(self._as_site, description.changes)))

    def _as_site(self, change: ChangeInfo) -> ChangeInfo:
        name, _, place = change.id.partition("@")
        path = str(self.entries[name].path)
        return dataclasses.replace(change, kind="replace", kernel=name, target=place, value=path, defined_at=(path, 1))
