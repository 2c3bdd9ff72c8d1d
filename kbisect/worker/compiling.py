"""torch.compile inside a worker: private caches, the warm-up, and what was compiled."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kbisect.worker.imports import after_import

# A cached graph can hide a failure, since not every flag is in its key. Compiled objects are keyed by their source
# text and compiler options, and are safe to share.
_NO_GRAPH_CACHES = {"TORCHINDUCTOR_FX_GRAPH_CACHE": "0", "TORCHINDUCTOR_AUTOGRAD_CACHE": "0"}


def cache_environment(folder: Path) -> dict[str, str]:
    return {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "TRITON_CACHE_DIR": str(folder / "triton")}


def isolate_caches(folder: Path) -> None:
    """Nothing is read from the user's own caches, and nothing is left there."""
    os.environ.update(cache_environment(folder))
    for name, value in _NO_GRAPH_CACHES.items():
        os.environ.setdefault(name, value)
    for name in [name for name in os.environ if name.startswith("TORCH_BISECT_")]:
        del os.environ[name]

    def move_headers(codecache: Any) -> None:
        codecache._HEADER_DIR = str(folder / "headers")
        codecache._HEADER_LOCK_DIR = str(folder / "headers" / "locks")

    after_import("torch._inductor.codecache", move_headers)


def import_compiler() -> None:
    import torch._dynamo
    import torch._inductor.compile_fx  # noqa: F401


def warm_up() -> None:
    """One small compile fills the compiler's lazy tables and probes the C++ toolchain, once for all trials."""
    import torch

    with torch.no_grad():
        torch.compile(lambda x: (x @ x).relu() + 1)(torch.ones(4, 4, device="cpu"))
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()


def has_used_caches(folder: Path) -> bool:
    """Whether this process may have taken compiled code from the shared folder."""
    compiled = "torch._inductor.codecache" in sys.modules or "triton.compiler" in sys.modules
    return compiled and any(any(Path(path).glob("*")) for path in cache_environment(folder).values())


def report_compile_phases(enter: Callable[[str], None], current: Callable[[], str]) -> None:
    def hook(dynamo: Any) -> None:
        outer: list[str] = []

        def start(*_: Any) -> None:
            outer.append(current())
            enter("compile")

        def end(*_: Any) -> None:
            if outer:
                enter(outer.pop())

        dynamo.callback_handler.register_start_callback(start)
        dynamo.callback_handler.register_end_callback(end)

    after_import("torch._dynamo", hook)


def compiled(function: Callable[..., Any], arguments: bool | dict[str, Any]) -> Callable[..., Any]:
    import torch

    if arguments is False:
        return function
    return torch.compile(function, **({} if arguments is True else arguments))
