"""The command that checks an AutoKernel workspace against its model."""

import json
import math
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from kbisect import wire
from kbisect.cli.hunting import conduct, start
from kbisect.cli.options import Name, Shared, Tui, with_shared
from kbisect.errors import UsageError
from kbisect.export.files import write_export
from kbisect.model.result import Result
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
    warmup: Annotated[int | None, Option(metavar="N", min=0, help="Calls before it is timed.")] = None,
    timed: Annotated[
        int | None, Option(metavar="N", min=1, help="Turns of timing. Default: until it is clear.")
    ] = None,
    report: Annotated[
        list[Path] | None, Argument(metavar="[PATH]", help="After --json: write AutoKernel's report there.")
    ] = None,
    only: Annotated[list[str] | None, Option(metavar="ID", help="No search: run once with exactly these on.")] = None,
    name: Name = None,
    tui: Tui = False,
) -> None:
    """Put an AutoKernel workspace's kernels into the model: is it right, how much faster, and if wrong, where?"""
    if report and (report[1:] or not shared.json):
        raise UsageError(f"verify takes no {str(report[-1])!r}. A path goes after --json.")
    if report and report[0].suffix == ".py":
        raise UsageError(f"--json would overwrite {report[0]}. Name another file.")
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
    shared.json &= not report  # the usual text is printed then, as AutoKernel does
    session = start(
        workload,
        shared,
        name,
        tui,
        warmup=warmup,
        timed=timed,
        dtype=dtype,
        only=[list(filter(None, only))] if only else None,
    )
    result = conduct(session, shared, tui)
    if report:
        about = {"model": pretrained or class_name, "input_shape": ",".join(sizes), "dtype": dtype}
        document = _as_autokernel_writes_it(result, about | {"gpu": session.state.traits.get("device")})
        write_export(report[0], json.dumps(document, indent=2) + "\n")
    raise Exit(result.exit_code)


def _as_autokernel_writes_it(result: Result, about: dict[str, Any]) -> dict[str, Any]:
    """Its keys, beside our own."""
    document = result.to_json()
    found = document["verification"] or {}
    before, after = found.get("ref_time_ms"), found.get("new_time_ms")
    kernels = [
        {"type": each["kernel_type"], "rank": each["rank"], "speedup": each["speedup"], "path": each["path"]}
        for each in found.get("kernels", [])
        if each["sites"]
    ]
    summary = {"original_latency_ms": before, "optimized_latency_ms": after, "kernels_replaced": len(kernels)}
    return (
        document
        | about
        | {
            "reference": {"latency_ms": before},
            "optimized": {"latency_ms": after, "kernels_replaced": kernels},
            "summary": summary | {"end_to_end_speedup": found.get("end_to_end_speedup")},
        }
    )
