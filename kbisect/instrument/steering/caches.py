"""The caches of whole graphs. Not every flag is in their keys, so no trial may meet another's graphs unasked."""

from __future__ import annotations

import os
from typing import Any, NamedTuple

from ..patches import after_import, patch
from .decisions import Steering


class Cache(NamedTuple):
    home: str
    config: str
    key: str
    variable: str


CACHES = {
    "AOTAutogradCache": Cache(
        "torch._functorch._aot_autograd.autograd_cache",
        "torch._functorch.config",
        "enable_autograd_cache",
        "TORCHINDUCTOR_AUTOGRAD_CACHE",
    ),
    "FxGraphCache": Cache(
        "torch._inductor.codecache", "torch._inductor.config", "fx_graph_cache", "TORCHINDUCTOR_FX_GRAPH_CACHE"
    ),
}
# Compiled objects are keyed by their source text and compiler options, and are safe to share.
NO_GRAPH_CACHES = {cache.variable: "0" for cache in CACHES.values()}


def keep_graphs_in(folder: str) -> None:
    for name, cache in CACHES.items():

        def move(module: Any, name: str = name) -> None:
            patch(getattr(module, name), "_get_tmp_dir", staticmethod(lambda: os.path.join(folder, name)))

        after_import(cache.home, move)


def set_graph_caches(steering: Steering) -> None:
    """Turns the caches on or off. The variable that forces each becomes a default, which a workload can overrule."""
    for name, cache in CACHES.items():

        def set_default(module: Any, name: str = name) -> None:
            entry = module._config[CACHES[name].key]
            unset = type(entry).env_value_force
            if steering.steers:
                entry.env_value_force = False
            elif entry.env_value_force is not unset and (steering.lines or steering.caches):
                entry.env_value_default = name in steering.caches or entry.env_value_force
                entry.env_value_force = unset

        after_import(cache.config, set_default)
