"""An AutoKernel workspace in a worker, where the model is run once to learn which changes there are."""

import dataclasses
import importlib
import inspect
import os
import sys
from pathlib import Path
from typing import Any

import torch

from kbisect.changes.flags import resolve
from kbisect.errors import UsageError, did_you_mean
from kbisect.execution.instance import ModelInstance, as_dtype
from kbisect.execution.loader import import_file
from kbisect.execution.observation import plain_call
from kbisect.instrument.errors import chain_of
from kbisect.model.changes import Change, ChangeInfo, Patch, Replace, Toggle
from kbisect.model.declaration import Hunt
from kbisect.model.failures import verdict_of
from kbisect.model.options import Options
from kbisect.oracle.parts import modules_of, own_parameters_of
from kbisect.oracle.tolerance import Criteria
from kbisect.process.jobs import Describe, Description, Worker
from kbisect.workloads.autokernel.forms import FORMS
from kbisect.workloads.autokernel.matches import Adapted, KernelFile, mark_sites, matches
from kbisect.workloads.autokernel.workspace import STATE_FILE, ModelSpec, WorkspaceKernel, WorkspaceTraits, entries_of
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
            if not places:  # a kernel that matches nothing must at least load
                changes.append(Toggle(f"{name}@nothing", kernel.load))
            for place, form_name in places.items():
                if (form := FORMS[form_name]).fits:
                    changes.append(Replace(place, Adapted(form, kernel, None).around(kernel), name))
                else:
                    replacement = Adapted(form, kernel, resolve(place).get()).around(kernel)
                    changes.append(Patch(place, replacement, f"{name}@{place}"))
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
            names = ", ".join(self.entries)
            raise UsageError(f"No kernel matches anything in this model: {names}. Check --class-name.")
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


def load_model(given: ModelSpec, dtype: torch.dtype) -> torch.nn.Module:
    sys.path.append(os.getcwd())
    try:
        module = import_file(Path(given["model"])) if "model" in given else importlib.import_module(given["module"])
    except ModuleNotFoundError as error:
        raise UsageError(f"Cannot import the model: {error}. Install it, or check the name.") from None
    name, where = given["class_name"], given.get("model") or given["module"]
    if (kind := getattr(module, name, None)) is None:
        raise UsageError(f"{where} has no class {name!r}.{did_you_mean(name, dir(module))}")
    if "pretrained" not in given:
        model = kind()
    elif not hasattr(kind, "from_pretrained"):
        raise UsageError(f"{name} has no from_pretrained, so --pretrained cannot be used with it.")
    elif kind.__module__.startswith("transformers."):
        # transformers may put in kernels of its own, and the reference must have none.
        model = kind.from_pretrained(given["pretrained"], dtype=dtype, use_kernels=False)
    else:
        model = kind.from_pretrained(given["pretrained"])
    if not isinstance(model, torch.nn.Module):
        raise UsageError(f"{name}() is a {type(model).__name__}, not a torch.nn.Module.")
    return model


def make_inputs(model: Any, shape: list[int]) -> Any:
    """Returns random tokens for a model that starts with an embedding, and normal values for any other."""
    first = next((part for part in modules_of(model) if own_parameters_of(part)), None)
    takes_ids = "input_ids" in inspect.signature(model.forward).parameters
    table = next((part for part in modules_of(model) if isinstance(part, torch.nn.Embedding)), None)
    if table is None or not (takes_ids or first is table):
        return torch.randn(shape)
    tokens = torch.randint(table.num_embeddings, shape)
    if takes_ids and getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        return {"input_ids": tokens, "decoder_input_ids": tokens}
    return {"input_ids": tokens} if takes_ids else tokens
