"""The command that checks an AutoKernel workspace against its model."""

import math
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Exit, Option

from kbisect import wire
from kbisect.cli.hunting import conduct, start
from kbisect.cli.options import Name, Shared, Tui, with_shared
from kbisect.errors import UsageError
from kbisect.workloads.autokernel.parent import Workspace
from kbisect.workloads.autokernel.traits import ModelSpec

_MODEL = "The model"


@with_shared
def verify(
    shared: Shared,
    class_name: Annotated[str, Option(metavar="CLASS", help="The model's class.", rich_help_panel=_MODEL)],
    workspace: Annotated[Path, Option(metavar="DIR", help="AutoKernel's workspace.")] = Path("workspace"),
    model: Annotated[
        Path | None, Option(metavar="FILE", help="A file that defines it.", rich_help_panel=_MODEL)
    ] = None,
    module: Annotated[str | None, Option(help="Or a module, such as transformers.", rich_help_panel=_MODEL)] = None,
    pretrained: Annotated[
        str | None, Option(metavar="NAME", help="For from_pretrained.", rich_help_panel=_MODEL)
    ] = None,
    input_shape: Annotated[str, Option(metavar="N,N", help="Of its input.", rich_help_panel=_MODEL)] = "1,2048",
    dtype: Annotated[str, Option(help="float16, bfloat16 or float32.", rich_help_panel=_MODEL)] = "float16",
    atol: Annotated[float | None, Option(help="A fixed rule, in place of the calibrated one.")] = None,
    rtol: Annotated[float | None, Option(help="Likewise.")] = None,
    only: Annotated[list[str] | None, Option(metavar="ID", help="No search: run once with exactly these on.")] = None,
    name: Name = None,
    tui: Tui = False,
) -> None:
    """Put an AutoKernel workspace's kernels into the model: is it right, how much faster, and if wrong, where?"""
    if not workspace.is_dir():
        raise UsageError(f"The workspace {workspace} is no folder. Name AutoKernel's with --workspace.")
    if (model is None) == (module is None):
        raise UsageError("Give either --model FILE or --module NAME.")
    if model and not model.is_file():
        raise UsageError(f"--model names {model}, which is no file.")
    sizes = re.split(r"[\s,x×]+", input_shape.strip("()[], "))
    if not all(size.isdecimal() and int(size) for size in sizes):
        raise UsageError(f"--input-shape takes positive whole numbers, such as 1,2048, not {input_shape!r}.")
    for option, value in (("--atol", atol), ("--rtol", rtol)):
        if value is not None and not 0 <= value < math.inf:
            raise UsageError(f"{option} takes a positive number, not {value}.")
    given: dict[str, Any] = {"model": model and str(model.absolute()), "module": module, "class_name": class_name}
    given |= {"pretrained": pretrained, "input_shape": ",".join(sizes), "atol": atol, "rtol": rtol}
    spec = wire.convert({key: value for key, value in given.items() if value is not None}, ModelSpec)
    workload = Workspace(path=str(workspace.resolve()), model=spec, cwd=str(Path.cwd()))
    session = start(workload, shared, name, tui, dtype=dtype, only=[list(filter(None, only))] if only else None)
    raise Exit(conduct(session, shared, tui).exit_code)
