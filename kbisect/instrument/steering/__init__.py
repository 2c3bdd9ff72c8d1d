"""Listing the compiler's decisions as it makes them, and turning any of them off."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from .. import internals
from ..patches import after_import
from . import caches, hooks
from .capture import Capture
from .decisions import Decider, Decision, Steering


def steer(steering: Steering, own_folder: str, tell: Callable[[Decision], object], note: Callable[[str], Any]) -> None:
    """Installs the hooks that a job's steering asks for. `own_folder` is the job's, in the scratch folder."""
    scratch = os.path.dirname(own_folder)
    graphs = os.path.join(scratch, steering.cache_folder) if steering.cache_folder else own_folder
    os.makedirs(graphs, exist_ok=True)
    caches.keep_graphs_in(graphs)
    if steering == Steering():
        return
    caches.set_graph_caches(steering)
    if steering.lines:
        after_import("torch", lambda torch: exec("\n".join(steering.lines), {"torch": torch}))
    if steering.lists or steering.steers:
        hooks.install(Decider(steering, tell), note)
    if steering.recompiles:
        hooks.distrust_guards()
    if steering.captures:
        path = os.path.join(scratch, steering.capture_file)
        open(path, "ab").close()  # empty, should the graph never run
        internals.intercept("backend_is_called", Capture(steering.captures, path).compile)
