"""torch.compile inside a worker: private caches, the warm-up, and compiling a whole model or some of its parts."""

import fcntl
import importlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kbisect.instrument.compiler import NO_GRAPH_CACHES, around_each_compile
from kbisect.instrument.hooks import after_import
from kbisect.process.child.reporter import Reporter


def _cache_environment(folder: Path) -> dict[str, str]:
    return {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "TRITON_CACHE_DIR": str(folder / "triton")}


def isolate_caches(folder: Path) -> None:
    """Nothing is read from the user's own caches, and nothing is left there."""
    os.environ.update(_cache_environment(folder))
    for name, value in NO_GRAPH_CACHES.items():
        os.environ.setdefault(name, value)
    for name in [name for name in os.environ if name.startswith("TORCH_BISECT_")]:
        del os.environ[name]


def has_filled_caches(folder: Path) -> bool:
    return any(any(Path(path).glob("*")) for path in _cache_environment(folder).values())


def import_compiler() -> None:
    import torch._dynamo
    import torch._inductor.compile_fx  # noqa: F401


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


def report_compile_phases(reporter: Reporter) -> None:
    outer: list[str] = []

    def start() -> None:
        outer.append(reporter.current_phase)
        reporter.phase("compile")

    def end() -> None:
        if outer:
            reporter.phase(outer.pop())

    around_each_compile(start, end)


def compiled(function: Callable[..., Any], arguments: bool | dict[str, Any]) -> Callable[..., Any]:
    import torch

    if arguments is False:
        return function
    return torch.compile(function, **({} if arguments is True else arguments))


def compile_parts(model: Any, names: list[str], arguments: bool | dict[str, Any]) -> None:
    import torch

    # Every part enters through the same few lines of torch, and must not use up their recompiles.
    torch._dynamo.config.recompile_limit += len(names)
    torch._dynamo.config.accumulated_recompile_limit += len(names)
    for name in names:
        part = model.get_submodule(name)
        part.forward = compiled(_entry_to(part.forward), arguments)


def _entry_to(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo does not start tracing in a frame of torch.nn's own."""
    return lambda *args, **kwargs: forward(*args, **kwargs)


def compilable_parts(model: Any) -> dict[str, list[str]]:
    """For each module that has any, the parts that can be compiled alone. A mere container stands for what it holds."""
    import torch

    def parts(prefix: str, module: torch.nn.Module) -> list[str]:
        found = []
        for name, child in module.named_children():
            is_container = type(child).forward is torch.nn.Module.forward
            found += parts(f"{prefix}{name}.", child) if is_container else [prefix + name]
        return found

    modules = model.named_modules() if isinstance(model, torch.nn.Module) else ()
    return {name: found for name, module in modules if (found := parts(f"{name}." if name else "", module))}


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
