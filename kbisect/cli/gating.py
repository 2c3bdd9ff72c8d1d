"""The commands for raw CUDA kernels."""

import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from kbisect.cli.hunting import conduct, start
from kbisect.cli.options import Name, Shared, Tui, with_shared
from kbisect.errors import UsageError
from kbisect.workloads.cuda.parent import CudaKernels

Targets = Annotated[
    list[str] | None,
    Argument(metavar="[PROBLEM or FILE]...", help="A shipped problem, or a file of CudaKernels. Default: all nine."),
]
Trials = Annotated[int, Option(metavar="N", min=1, max=1000, help="Seeds for each suite.")]
_MOST_JOBS = 4


@with_shared
def validate(
    shared: Shared,
    targets: Targets = None,
    trials: Trials = 2,
    compile_only: Annotated[bool, Option("--compile-only", help="Compile, and check the launches. No GPU.")] = False,
    only: Annotated[list[str] | None, Option(metavar="NAME", help="Run this kernel, and no others.")] = None,
    name: Name = None,
    tui: Tui = False,
) -> None:
    """The gate: run CUDA kernels on every suite against PyTorch. Any failure exits 1."""
    _run(shared, "validate", targets, name, tui, only, trials=trials, compile_only=compile_only, mutates=False)


@with_shared
def mutate(
    shared: Shared,
    targets: Targets = None,
    trials: Trials = 2,
    only: Annotated[list[str] | None, Option(metavar="ID", help="Run this mutant, and no others.")] = None,
    name: Name = None,
    tui: Tui = False,
) -> None:
    """Break kernels that pass the gate in many small ways, and see how many of those their suites notice."""
    _run(shared, "mutate", targets, name, tui, only, trials=trials, compile_only=False, mutates=True)


def _run(
    shared: Shared, command: str, targets: list[str] | None, name: str | None, tui: bool, only: Any, **more: Any
) -> None:
    kernels = CudaKernels(name=command, targets=list(map(_resolved, targets or [])), cwd=os.getcwd(), **more)
    # The kernels are small, and most of a trial's time goes on starting CUDA.
    jobs = max(1, min(_MOST_JOBS, (os.cpu_count() or 1) // 2))
    session = start(
        kernels, shared, name, tui, jobs=None if shared.hunt_options.get("ray") else jobs, only=only and [only]
    )
    raise Exit(conduct(session, shared, tui).exit_code)


def _resolved(target: str) -> str:
    if target.isidentifier():
        return target
    if not Path(target).is_file():
        raise UsageError(f"{target} is no file, and no name of a shipped problem.")
    return str(Path(target).absolute())
