"""The commands for kernels in other people's formats: eval, verify, validate and mutate."""

import json
import math
import os
import re
from pathlib import Path
from typing import Annotated, Any

from rich.table import Column, Table
from rich.text import Text
from typer import Argument, Exit, Option

from kbisect import wire
from kbisect.cli.hunts import conduct, conduct_quietly, start
from kbisect.cli.options import Name, Shared, Tui, flag, with_shared
from kbisect.cli.output import print_json, print_result, print_table, say
from kbisect.errors import UsageError
from kbisect.export.text import one_line, write_export
from kbisect.model.result import SCHEMA_VERSION, Result
from kbisect.workloads.autokernel.parent import Workspace
from kbisect.workloads.autokernel.workspace import ModelSpec
from kbisect.workloads.cuda.parent import CudaKernels
from kbisect.workloads.kernelbench.parent import Solutions

_MOST_KERNELS, _MOST_JOBS = 12, 4
_MODEL = "The model"
Targets = Annotated[
    list[str] | None,
    Argument(metavar="[PROBLEM or FILE]...", help="A shipped problem, or a file of CudaKernels. Default: all nine."),
]
Trials = Annotated[int, Option(metavar="N", min=1, max=1000, help="Seeds for each suite.")]


@with_shared
def eval(
    shared: Shared,
    problem: Annotated[Path, flag("P.py", "Defines Model and get_inputs; or a folder of such files.")],
    code: Annotated[Path, flag("C.py", "Defines ModelNew; or a folder of such files.")],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="R.json", help="Write the result here too.")
    ] = None,
    profile: Annotated[bool, Option("--profile", help="List the kernels that ran, with hints.")] = False,
    dtype: Annotated[str | None, Option(help="Cast the inputs, and so the models, to this type.")] = None,
    format: Annotated[str, flag("kbisect|hipkittens", "The shape of the JSON.")] = "kbisect",
    backend: Annotated[str, flag("hip|triton", "Only noted, with --format hipkittens.")] = "hip",
    name: Name = None,
    tui: Tui = False,
) -> None:
    """Judge and time KernelBench solutions. Exit 0: right and as fast; 1: right but slower; 2: anything else."""
    if format not in ("kbisect", "hipkittens"):
        raise UsageError(f"--format is kbisect or hipkittens, not {format!r}.")

    def shaped(row: dict[str, Any]) -> dict[str, Any]:
        return _as_hipkittens(row, backend) if format == "hipkittens" else row

    if output and output.resolve() in (problem.resolve(), code.resolve()):
        raise UsageError(f"--output would overwrite {output}. Name another file.")
    paths = {"problem": str(problem), "code_path": str(code)}
    try:
        session = start(Solutions.at(problem, code), shared, name, tui, profile=profile, dtype=dtype)
        result = conduct_quietly(session, shared, tui)
    except UsageError as error:
        # A result left from an earlier run must not pass for this one's.
        _save(output, shaped({**paths, "compile_success": False, "accuracy_pass": False, "error": str(error)}))
        raise
    document = result.to_json()
    if not code.is_dir() and result.evaluations:
        document = {"session": result.session, **document["evaluations"][0], **paths}
        document["notes"] += result.notes
    if "evaluations" in document:
        saved = document | {"evaluations": list(map(shaped, document["evaluations"]))}
    else:
        saved = shaped(document)
    _save(output, saved)
    if shared.json:
        print_json(saved)
    elif code.is_dir() or not result.evaluations:
        print_result(result, as_json=False)
    else:
        _print_one(document)
    raise Exit(result.exit_code if result.evaluations else 2)


def _as_hipkittens(row: dict[str, Any], backend: str) -> dict[str, Any]:
    """Returns a row in HipKittens' shape: 0 for what was not measured, and the metrics of the slowest kernel."""
    zeros = {name: row.get(name) or 0.0 for name in ("ref_time_ms", "new_time_ms", "speedup")}
    shaped = row | zeros | {"problem": Path(row["problem"]).stem, "backend": backend}
    shaped["perf_analysis"] = row.get("perf_analysis") or ""
    if kernel := next(iter(row.get("kernels", [])), None):
        shaped["rocprof_metrics"] = {
            "kernel_name": kernel["name"],
            "duration_ms": kernel["time_ms"],
            "l2_cache_hit_rate": 0,
            "mfma_utilization_pct": 0,
            "optimization_hints": row["hints"],
            "raw_metrics": row["rocprof_metrics"][0]["raw_metrics"] if row.get("rocprof_metrics") else kernel,
        }
    return shaped


def _save(path: Path | None, document: dict[str, Any]) -> None:
    if path:
        write_export(path, json.dumps({"schema_version": SCHEMA_VERSION, **document}, indent=2, allow_nan=False) + "\n")


def _print_one(row: dict[str, Any]) -> None:
    words = {"pass": ("Right, and at least as fast", "bold green"), "slow": ("Right, but slower", "bold yellow")}
    verdict = words.get(row["status"], (row["status"].replace("_", " ").capitalize(), "bold red"))
    say(verdict, (f"  (session {row['session']})", "dim"))
    say(row["error"] or row["perf_analysis"].partition(" Hint: ")[0])
    for suite in row["suites"]:
        margin = f"{suite['margin']:.2g} of the limit" if suite["status"] == "pass" else one_line(suite["detail"], 90)
        style = {"pass": "green", "dropped": "dim", "warning": "yellow"}.get(suite["status"], "red")
        say(f"  {suite['suite']:<22} ", (f"{suite['status'].replace('_', ' '):<14}", style), (margin, "dim"))
    if row.get("kernels"):
        headings = ("calls", "ms", "share", "grid", "block", "shared", "registers")
        table = Table(Column("kernel", max_width=44, no_wrap=True), *headings, box=None)
        for kernel in row["kernels"][:_MOST_KERNELS]:
            shapes = ["x".join(map(str, kernel[key] or [])) for key in ("grid", "block")]
            sizes = ["" if kernel[key] is None else str(kernel[key]) for key in ("shared_memory_bytes", "registers")]
            timing = [f"{kernel['calls']:g}", f"{kernel['time_ms']:.3g}", f"{kernel['share']:.0%}"]
            table.add_row(Text(one_line(kernel["name"])), *timing, *shapes, *sizes)
        print_table(table)
    for label, lines in (("hint", row.get("hints", [])), ("note", row["notes"])):
        for line in lines:
            say((f"{label}: ", "bold yellow"), line)


@with_shared
def verify(
    shared: Shared,
    class_name: Annotated[str, flag("CLASS", "The model's class.", _MODEL)],
    workspace: Annotated[Path, flag("DIR", "AutoKernel's workspace.")] = Path("workspace"),
    model: Annotated[Path | None, flag("FILE", "A file that defines it.", _MODEL)] = None,
    module: Annotated[str | None, Option(help="Or a module, such as transformers.", rich_help_panel=_MODEL)] = None,
    pretrained: Annotated[str | None, flag("NAME", "For from_pretrained.", _MODEL)] = None,
    input_shape: Annotated[str, flag("N,N", "Of its input.", _MODEL)] = "1,2048",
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
    only: Annotated[list[str] | None, flag("ID", "No search: run once with exactly these on.")] = None,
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
    sets = [list(filter(None, only))] if only else None
    session = start(workload, shared, name, tui, warmup=warmup, timed=timed, dtype=dtype, only=sets)
    result = conduct(session, shared, tui)
    if report:
        about = {"model": pretrained or class_name, "input_shape": ",".join(sizes), "dtype": dtype}
        document = _as_autokernel_writes_it(result, about | {"gpu": session.state.traits.get("device")})
        write_export(report[0], json.dumps(document, indent=2) + "\n")
    raise Exit(result.exit_code)


def _as_autokernel_writes_it(result: Result, about: dict[str, Any]) -> dict[str, Any]:
    """Returns the result's JSON, with the keys of AutoKernel's report added."""
    document = result.to_json()
    found = document["verification"] or {}
    before, after = found.get("ref_time_ms"), found.get("new_time_ms")
    kernels = [
        {"type": each["kernel_type"], "rank": each["rank"], "speedup": each["speedup"], "path": each["path"]}
        for each in found.get("kernels", [])
        if each["sites"]
    ]
    summary = {"original_latency_ms": before, "optimized_latency_ms": after, "kernels_replaced": len(kernels)}
    return {
        **document,
        **about,
        "reference": {"latency_ms": before},
        "optimized": {"latency_ms": after, "kernels_replaced": kernels},
        "summary": summary | {"end_to_end_speedup": found.get("end_to_end_speedup")},
    }


@with_shared
def validate(
    shared: Shared,
    targets: Targets = None,
    trials: Trials = 2,
    compile_only: Annotated[bool, Option("--compile-only", help="Compile, and check the launches. No GPU.")] = False,
    only: Annotated[list[str] | None, flag("NAME", "Run this kernel, and no others.")] = None,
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
    only: Annotated[list[str] | None, flag("ID", "Run this mutant, and no others.")] = None,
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
    jobs = None if shared.hunt_options.get("ray") else max(1, min(_MOST_JOBS, (os.cpu_count() or 1) // 2))
    session = start(kernels, shared, name, tui, jobs=jobs, only=only and [only])
    raise Exit(conduct(session, shared, tui).exit_code)


def _resolved(target: str) -> str:
    if target.isidentifier():
        return target
    if not Path(target).is_file():
        raise UsageError(f"{target} is no file, and no name of a shipped problem.")
    return str(Path(target).absolute())
