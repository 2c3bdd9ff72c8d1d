"""A finding that is all flags and variables, as plain PyTorch on the hunt's own model."""

from collections.abc import Mapping
from typing import Any

import torch

from kbisect.execution.instance import as_dtype, build_model
from kbisect.execution.python_source import InexpressibleError, Source, module_of
from kbisect.model.declaration import Hunt
from kbisect.model.scripts import Framing

_SCRIPT = """\
{imports}

{loading}

hunt = {module}.hunt
{setup}

def run(compiled):
{run}


expected = run(compiled=False)
{flags}{judging}
"""


def model_script(
    hunt: Hunt, shared: tuple[Any, ...], hunt_file: str, framing: Framing, cwd: str | None, atol: float
) -> str | None:
    is_plain = hunt.is_one_call and not (hunt.later_inputs or hunt.outputs or hunt.judges_gradients or hunt.autocast)
    if not (hunt.inputs and is_plain):
        return None
    source = Source({}, "", stands_in=False)
    module = module_of(hunt_file)
    try:
        options = "" if hunt.compile in (True, False) else ", " + source.arguments((), hunt.compile)  # type: ignore[arg-type]
    except InexpressibleError:
        return None
    if module is None or source.tensors or source.rebuilds:
        return None
    dtype = as_dtype(hunt.dtype, "dtype=")
    placed = f".to({str(hunt.device) if hunt.device else None!r}, {dtype})" if hunt.device or dtype else ""

    def made(keyword: str) -> str:
        sizes = getattr(getattr(hunt, keyword), "keywords", {})
        given = [*["shared"] * bool(hunt.setup), *(f"{name}={sizes[name]}" for name in hunt.sizes if name in sizes)]
        return f"hunt.{keyword}({', '.join(given)})"

    inputs = hunt.inputs(*shared)
    spread = "**inputs" if isinstance(inputs, Mapping) else "*inputs" if isinstance(inputs, tuple | list) else "inputs"
    is_module = isinstance(build_model(hunt, shared), torch.nn.Module)
    run = [
        f"torch.manual_seed({hunt.seed})",
        f"model = {made('model')}" + (f"{placed}.train({hunt.train})" if is_module else ""),
        f"torch.manual_seed({hunt.seed + 1})",
        f"inputs = {made('inputs')}",
    ]
    if placed:
        moved = f"x{placed} if x.is_floating_point() else x.to({str(hunt.device) if hunt.device else None!r})"
        run.append(f"inputs = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: {moved}, inputs)")
    called = f"(torch.compile(model{options}) if compiled else model)" if hunt.compiles else "model"
    run += [f"torch.manual_seed({hunt.seed + 2})", "with torch.no_grad():", f"    return {called}({spread})"]
    name = source.module_name(module)
    tolerance = f"atol={atol:.3g}, rtol={hunt.rtol or 0:.3g}, equal_nan=True"
    judging = [
        "actual = run(compiled=True)",
        "try:",
        f"    torch.testing.assert_close(actual, expected, {tolerance})",
        "except AssertionError as error:",
        '    sys.exit(f"Wrong: {error}")',
    ]
    return _SCRIPT.format(
        imports="\n".join(sorted({"import sys", *(["import os"] if cwd else []), *source.imports}))
        + "\n\n"
        + "\n".join([*framing.before_torch, "import torch"]),
        loading="\n".join(
            [
                *([f"os.chdir({cwd!r})"] if cwd else []),
                *(f"sys.path.insert(0, {folder!r})" for folder in source.folders),
                *source.local_imports,
            ]
        ),
        module=name,
        setup=f"torch.manual_seed({hunt.seed})\nshared = hunt.setup()\n" if hunt.setup else "",
        run="\n".join(f"    {line}" for line in run),
        flags="".join(f"{line}\n" for line in framing.after_torch + framing.before_call),
        judging="\n".join(judging if atol < float("inf") else judging[:1]),
    )
