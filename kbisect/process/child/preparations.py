"""The jobs that make a template: what they import ahead, and the compiler's caches, which they keep private."""

import fcntl
import importlib
import importlib.util
import os
import pickle
import random
import sys
import threading
import warnings
from abc import abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.machinery import ExtensionFileLoader, ModuleSpec, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from kbisect.instrument import internals
from kbisect.instrument.patches import after_import, patch
from kbisect.instrument.steering.caches import NO_GRAPH_CACHES
from kbisect.model.places import is_local_file
from kbisect.process.child import fork_safety
from kbisect.process.jobs import Job, Worker

_FOLDERS = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}
# A .pyc knows its source by size and whole seconds, so it cannot be trusted across an edit this close to it.
_PYC_BLIND_SECONDS = 2.0

_get_code, _create_extension = SourceFileLoader.get_code, ExtensionFileLoader.create_module


@dataclass
class Prepared:
    unsafe: str = ""  # why this process cannot be a template. Another may then import `modules` under `variables`
    modules: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    library: str = ""  # the one whose import made it unsafe, if that is known


class _UnsafeImportError(Exception):
    """Holds the name of a library whose import has made a fork unsafe."""


@dataclass(kw_only=True)
class Preparation(Job[Prepared]):
    @abstractmethod
    def prepare(self, worker: Worker) -> None: ...

    def perform(self, worker: Worker) -> Prepared:
        fork_safety.safety.impose()
        library = ""
        try:
            self.prepare(worker)
        except _UnsafeImportError as error:
            library = str(error)
        if reason := fork_safety.why_fork_is_unsafe():
            return Prepared(reason, installed_modules(), fork_safety.safety.environment_at_torch_import, library)
        return Prepared()


class Load(Preparation):
    def prepare(self, worker: Worker) -> None:
        worker.load()


@dataclass(kw_only=True)
class ImportLibraries(Preparation):
    modules: list[str]
    variables: dict[str, str]

    def prepare(self, worker: Worker) -> None:
        os.environ.update(self.variables)
        import_ahead(self.modules)


@dataclass(kw_only=True)
class ImportModelsLibraries(Preparation):
    modules: list[str]

    def prepare(self, worker: Worker) -> None:
        import_without_drawing(self.modules)


class ImportAlong(Preparation):
    def prepare(self, worker: Worker) -> None:
        worker.load().import_along(worker)


@dataclass(kw_only=True)
class WarmUp(Preparation):
    only_compiler: bool
    stops_before: str = ""  # this one of a script's libraries, whose import would make a fork unsafe

    def prepare(self, worker: Worker) -> None:
        if self.only_compiler or not worker.load().warm_up(worker):
            warm_up()


def isolate(folder: Path) -> None:
    """Moves the compiler's caches into `folder`, so that the user's own are neither read nor written."""
    os.environ.update({name: str(folder / own) for name, own in _FOLDERS.items()})
    for name, value in NO_GRAPH_CACHES.items():
        os.environ.setdefault(name, value)


def are_filled(folder: Path) -> bool:
    return any(any((folder / own).glob("*")) for own in _FOLDERS.values())


def warm_up() -> None:
    """Runs one small compile, to fill the compiler's lazy tables and probe the C++ toolchain once for all trials."""
    import torch

    # Tracing a module, unlike a function, imports much of torch.distributed. Simplifying an index imports the units.
    importlib.import_module("sympy.physics.units")
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        layer = torch.nn.Linear(4, 4, device="cpu")
        torch.compile(lambda x: layer(x).relu() + 1)(torch.ones(4, 4, device="cpu"))
    torch.compiler.reset()
    internals.counters.clear()


def import_without_drawing(libraries: list[str]) -> None:
    """Imports libraries, and raises if that draws random numbers: each trial must then import them once seeded."""
    import numpy as np
    import torch

    def states() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))

    before = states()
    import_ahead(libraries)
    if states() != before:
        raise RuntimeError("Importing the model's libraries draws random numbers.")


def make_build_locks_die_with_their_holder() -> None:
    """Has `load_inline` lock a build with flock. Its own lock file outlives a kill, and hangs every later build."""

    def replace(module: Any) -> None:
        def try_acquire(baton: Any) -> bool:
            baton.fd = os.open(f"{baton.lock_file_path}.flock", os.O_CREAT | os.O_RDWR, 0o666)
            fcntl.flock(baton.fd, fcntl.LOCK_EX)  # waits its turn, and then lets ninja see what is left to do
            return True

        patch(module.FileBaton, "try_acquire", try_acquire)
        patch(module.FileBaton, "release", lambda baton: os.close(baton.fd))

    after_import("torch.utils.file_baton", replace)


def watch_local_sources(report: Callable[[str], object]) -> None:
    """Has `report(path)` called just before each of the user's own files is imported."""

    def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
        if not is_local_file(loader.path):
            return _get_code(loader, name)
        report(loader.path)
        with suppress(OSError):
            cached = importlib.util.cache_from_source(loader.path)
            if os.path.getmtime(cached) - os.path.getmtime(loader.path) > _PYC_BLIND_SECONDS:
                return _get_code(loader, name)
        return compile(loader.get_data(loader.path), loader.path, "exec", dont_inherit=True)

    def create_extension(loader: ExtensionFileLoader, spec: ModuleSpec) -> ModuleType:
        if is_local_file(loader.path) and "torch_extensions" not in loader.path:
            report(loader.path)
        return _create_extension(loader, spec)

    patch(SourceFileLoader, "get_code", get_code)
    patch(ExtensionFileLoader, "create_module", create_extension)


def import_ahead(names: list[str]) -> None:
    """Imports these modules quietly. One that fails is left to the trial that needs it."""
    with warnings.catch_warnings(action="ignore"):
        for name in names:
            with suppress(Exception):
                importlib.import_module(name)


def import_while_safe(names: Iterable[str]) -> None:
    """Imports these modules quietly, and ends the preparation at the first that makes a fork unsafe."""
    for name in names:
        import_ahead([name])
        if (fork_safety.cuda_has_started() or threading.active_count() > 1) and fork_safety.why_fork_is_unsafe():
            raise _UnsafeImportError(name)


def installed_modules() -> list[str]:
    """Returns the names of the modules that have been imported from libraries, in the order of import."""
    files = ((name, getattr(module, "__dict__", {}).get("__file__")) for name, module in list(sys.modules.items()))
    return [
        name
        for name, file in files
        if isinstance(file, str) and (name.partition(".")[0] == "torch" or not is_local_file(file))
        if name.partition(".")[0] != "kbisect" and not name.startswith("__")
    ]
