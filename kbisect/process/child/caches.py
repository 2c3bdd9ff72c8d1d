"""The compiler's caches in a worker: kept private, warmed up, and safe from a build that was killed."""

import fcntl
import importlib
import os
import pickle
import random
from pathlib import Path
from typing import Any

from kbisect.instrument.hooks import after_import
from kbisect.instrument.steering.caches import NO_GRAPH_CACHES
from kbisect.process.child.imports import import_ahead

_FOLDERS = {"TORCHINDUCTOR_CACHE_DIR": "inductor", "TRITON_CACHE_DIR": "triton"}


def isolate(folder: Path) -> None:
    """Nothing is read from the user's own caches, and nothing is left there."""
    os.environ.update({name: str(folder / own) for name, own in _FOLDERS.items()})
    for name, value in NO_GRAPH_CACHES.items():
        os.environ.setdefault(name, value)


def are_filled(folder: Path) -> bool:
    return any(any((folder / own).glob("*")) for own in _FOLDERS.values())


def warm_up() -> None:
    """One small compile fills the compiler's lazy tables and probes the C++ toolchain, once for all trials."""
    import torch

    # Tracing a module, unlike a function, imports much of torch.distributed. Simplifying an index imports the units.
    importlib.import_module("sympy.physics.units")
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        layer = torch.nn.Linear(4, 4, device="cpu")
        torch.compile(lambda x: layer(x).relu() + 1)(torch.ones(4, 4, device="cpu"))
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()


def import_without_drawing(libraries: list[str]) -> None:
    """The reference imported them once it was seeded. If that draws random numbers, each trial must do the same."""
    import numpy as np
    import torch

    def states() -> bytes:
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))

    before = states()
    import_ahead(libraries)
    if states() != before:
        raise RuntimeError("Importing the model's libraries draws random numbers.")


def make_build_locks_die_with_their_holder() -> None:
    """`load_inline` locks a build by creating a file, so one that is killed hangs every later one. flock does not."""

    def replace(module: Any) -> None:
        def try_acquire(baton: Any) -> bool:
            baton.fd = os.open(f"{baton.lock_file_path}.flock", os.O_CREAT | os.O_RDWR, 0o666)
            fcntl.flock(baton.fd, fcntl.LOCK_EX)  # waits its turn, and then lets ninja see what is left to do
            return True

        module.FileBaton.try_acquire = try_acquire
        module.FileBaton.release = lambda baton: os.close(baton.fd)

    after_import("torch.utils.file_baton", replace)
