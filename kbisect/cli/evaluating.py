"""The command that judges and times KernelBench-format solutions."""

import json
from pathlib import Path
from typing import Annotated, Any

from rich.table import Column, Table
from rich.text import Text
from typer import Exit, Option

from kbisect.cli.hunting import conduct_quietly, start
from kbisect.cli.options import Name, Shared, Tui, with_shared
from kbisect.cli.printing import print_json, print_result, print_table, say
from kbisect.errors import UsageError
from kbisect.export.files import write_export
from kbisect.export.text import one_line
from kbisect.model.result import SCHEMA_VERSION
from kbisect.workloads.kernelbench.parent import Solutions

_MOST_KERNELS = 12


@with_shared
def eval(
    shared: Shared,
    problem: Annotated[Path, Option(metavar="P.py", help="Defines Model and get_inputs; or a folder of such files.")],
    code: Annotated[Path, Option(metavar="C.py", help="Defines ModelNew; or a folder of such files.")],
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="R.json", help="Write the result here too.")
    ] = None,
    profile: Annotated[bool, Option("--profile", help="List the kernels that ran, with hints.")] = False,
    dtype: Annotated[str | None, Option(help="Cast the inputs, and so the models, to this type.")] = None,
    format: Annotated[str, Option(metavar="kbisect|hipkittens", help="The shape of the JSON.")] = "kbisect",
    backend: Annotated[str, Option(metavar="hip|triton", help="Only noted, with --format hipkittens.")] = "hip",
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
    try:
        session = start(Solutions.at(problem, code), shared, name, tui, profile=profile, dtype=dtype)
        result = conduct_quietly(session, shared, tui)
    except UsageError as error:
        # A result left from an earlier run must not pass for this one's.
        failed = {"compile_success": False, "accuracy_pass": False, "error": str(error)}
        _save(output, shaped({"problem": str(problem), "code_path": str(code), **failed}))
        raise
    document = result.to_json()
    if not code.is_dir() and result.evaluations:
        document = {
            "session": result.session,
            **document["evaluations"][0],
            "problem": str(problem),
            "code_path": str(code),
        }
        document["notes"] += result.notes
    saved = (
        document | {"evaluations": list(map(shaped, document["evaluations"]))}
        if "evaluations" in document
        else shaped(document)
    )
    _save(output, saved)
    if shared.json:
        print_json({"schema_version": SCHEMA_VERSION, **saved})
    elif code.is_dir() or not result.evaluations:
        print_result(result, as_json=False)
    else:
        _print_one(document)
    raise Exit(result.exit_code if result.evaluations else 2)


def _as_hipkittens(row: dict[str, Any], backend: str) -> dict[str, Any]:
    """What was not measured is 0 there, and the metrics are those of the kernel that takes longest."""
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
    say(
        words.get(row["status"], (row["status"].replace("_", " ").capitalize(), "bold red")),
        (f"  (session {row['session']})", "dim"),
    )
    say(row["error"] or row["perf_analysis"].partition(" Hint: ")[0])
    for suite in row["suites"]:
        margin = f"{suite['margin']:.2g} of the limit" if suite["status"] == "pass" else one_line(suite["detail"], 90)
        style = {"pass": "green", "dropped": "dim", "warning": "yellow"}.get(suite["status"], "red")
        say(f"  {suite['suite']:<22} ", (f"{suite['status'].replace('_', ' '):<14}", style), (margin, "dim"))
    if row.get("kernels"):
        table = Table(
            Column("kernel", max_width=44, no_wrap=True),
            "calls",
            "ms",
            "share",
            "grid",
            "block",
            "shared",
            "registers",
            box=None,
        )
        for kernel in row["kernels"][:_MOST_KERNELS]:
            shapes = ["x".join(map(str, kernel[key] or [])) for key in ("grid", "block")]
            sizes = ["" if kernel[key] is None else str(kernel[key]) for key in ("shared_memory_bytes", "registers")]
            table.add_row(
                Text(one_line(kernel["name"])),
                f"{kernel['calls']:g}",
                f"{kernel['time_ms']:.3g}",
                f"{kernel['share']:.0%}",
                *shapes,
                *sizes,
            )
        print_table(table)
    for label, lines in (("hint", row.get("hints", [])), ("note", row["notes"])):
        for line in lines:
            say((f"{label}: ", "bold yellow"), line)
