"""torch.compile inside a worker: compiling a whole model or some of its parts."""

from collections.abc import Callable
from typing import Any

from kbisect.instrument.compiler import around_each_compile
from kbisect.process.reporter import Reporter


def import_compiler() -> None:
    import torch._dynamo
    import torch._inductor.compile_fx  # noqa: F401


def has_made_a_graph() -> bool:
    import torch

    return bool(torch._dynamo.utils.counters["stats"]["unique_graphs"])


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
