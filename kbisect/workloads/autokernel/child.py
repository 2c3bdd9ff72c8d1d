"""An AutoKernel workspace as a workload. Its changes are known only once the model has run."""

import dataclasses
from pathlib import Path

import torch

from kbisect.changes.configs import resolve
from kbisect.changes.gathering import gather
from kbisect.errors import UsageError
from kbisect.execution.instance import ModelInstance, as_dtype
from kbisect.execution.observing import plain_call
from kbisect.instrument.errors import chain_of
from kbisect.model.changes import Change, Patch, Replace, Toggle
from kbisect.model.declaration import Hunt
from kbisect.model.failures import verdict_of
from kbisect.oracle.rules import Criteria
from kbisect.process.child.reporter import Reporter
from kbisect.wire import Message
from kbisect.workloads.autokernel.forms import FORMS
from kbisect.workloads.autokernel.kernel_file import KernelFile
from kbisect.workloads.autokernel.matching import Adapted, mark_sites, matches
from kbisect.workloads.autokernel.model import load_model, make_inputs
from kbisect.workloads.autokernel.workspace import STATE_FILE, entries_of
from kbisect.workloads.hunt_file.child import HuntWorkload


class WorkspaceWorkload(HuntWorkload):
    def __init__(self, source: Message, options: Message) -> None:
        workspace, given = Path(source["path"]).parent, source["model"]
        entries = entries_of(workspace)
        self.entries = {entry.name: entry for entry in entries if entry.path.is_file()}
        dtype = as_dtype(options.get("dtype", "float16"), "--dtype")
        assert dtype is not None
        usual = Criteria("autokernel").fixed_rule(torch.empty(0, dtype=dtype))
        is_fixed = "atol" in given or "rtol" in given
        shape = [int(size) for size in given["input_shape"].split(",")]
        hunt = Hunt(
            setup=lambda: mark_sites(load_model(given, dtype)),
            model=lambda model: model,
            inputs=lambda model: make_inputs(model, shape),
            device=options.get("device") or ("cuda" if torch.cuda.is_available() else "cpu"),
            dtype=dtype,
            seed=options.get("seed", 0),
            atol=given.get("atol", usual.atol) if is_fixed else None,
            rtol=given.get("rtol", usual.rtol) if is_fixed else None,
            watch=[each for each in (workspace / STATE_FILE, *(entry.path for entry in entries)) if each.is_file()],
        )
        traits: Message = gather([], options).traits | {"kernels": []}
        traits["missing"] = [entry.name for entry in entries if entry.name not in self.entries]
        super().__init__(hunt, Path(source["path"]), options, traits)

    def adapt(self, job: Message) -> None:
        changes: list[Change] = []
        for name, places in job.get("plans", {}).items() if job["do"] != "describe" else ():
            kernel = KernelFile(self.entries[name].path, self.folder.parent)
            changes += [] if places else [Toggle(f"{name}@nothing", kernel.load)]  # it must at least load
            for place, form in ((place, FORMS[form]) for place, form in places.items()):
                replacement = Adapted(form, kernel, None if form.fits else resolve(place).get()).around(kernel)
                changes.append(
                    Replace(place, replacement, name) if form.fits else Patch(place, replacement, f"{name}@{place}")
                )
        self.hunt = dataclasses.replace(self.hunt, changes=changes)

    def describe(self, job: Message, reporter: Reporter) -> Message:
        reporter.phase("build")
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
        self.adapt({"do": "trial", "plans": plans})
        self.traits["plans"] = plans
        self.traits["kernels"] = [
            {**dataclasses.asdict(entry), "name": name, "path": str(entry.path), "sites": len(plans[name])}
            for name, entry in self.entries.items()
        ]
        answer = super().describe(job, reporter)
        for change in answer["changes"]:
            name, _, place = change["id"].partition("@")
            path = str(self.entries[name].path)
            change |= {"kind": "replace", "kernel": name, "target": place, "value": path, "defined_at": (path, 1)}
        return answer
