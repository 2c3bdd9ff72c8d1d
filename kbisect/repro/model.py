"""A finding that is all flags and variables, as plain PyTorch on the hunt's own model."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from kbisect.execution.instance import as_dtype, build_model
from kbisect.model.declaration import Hunt
from kbisect.repro.script import Framing, Script, comparison, path_literal
from kbisect.repro.source import InexpressibleError, SourceWriter, module_of


def model_script(
    hunt: Hunt, shared: tuple[Any, ...], hunt_file: str, framing: Framing, cwd: str | None, atol: float
) -> Script | None:
    is_plain = hunt.is_one_call and not (hunt.later_inputs or hunt.outputs or hunt.judges_gradients or hunt.autocast)
    if not (hunt.inputs and is_plain):
        return None
    source = SourceWriter({}, "", stands_in=False)
    module = module_of(hunt_file)
    try:
        options = "" if hunt.compile in (True, False) else ", " + source.arguments((), hunt.compile)  # type: ignore[arg-type]
    except InexpressibleError:
        return None
    if module is None or source.tensors or source.rebuilds:
        return None
    dtype = as_dtype(hunt.dtype, "dtype=")
    device = str(hunt.device) if hunt.device else None
    placed = f".to({device!r}, {dtype})" if device or dtype else ""

    def made(keyword: str) -> str:
        sizes = getattr(getattr(hunt, keyword), "keywords", {})
        given = (["shared"] if hunt.setup else []) + [f"{name}={sizes[name]}" for name in hunt.sizes if name in sizes]
        return f"hunt.{keyword}({', '.join(given)})"

    inputs = hunt.inputs(*shared)
    spread = "**inputs" if isinstance(inputs, Mapping) else "*inputs" if isinstance(inputs, tuple | list) else "inputs"
    is_module = isinstance(build_model(hunt, shared), torch.nn.Module)
    run = [
        f"torch.manual_seed({hunt.seed})",
        f"model = {made('model')}",
        *([f"model{placed}"] if is_module and placed else []),
        *([f"model.train({hunt.train})"] if is_module else []),
        f"torch.manual_seed({hunt.seed + 1})",
        f"inputs = {made('inputs')}",
    ]
    if placed:
        moved = f"x{placed} if x.is_floating_point() else x.to({device!r})"
        run.append(f"inputs = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: {moved}, inputs)")
    called = f"(torch.compile(model{options}) if compiled else model)" if hunt.compiles else "model"
    run += [f"torch.manual_seed({hunt.seed + 2})", "with torch.no_grad():", f"    return {called}({spread})"]
    loading = [f"hunt = {source.module_name(module)}.hunt"]
    loading += [f"torch.manual_seed({hunt.seed})", "shared = hunt.setup()"] if hunt.setup else []
    judging = comparison("run(compiled=True)", f"atol={atol:.3g}, rtol={hunt.rtol or 0:.3g}")
    return Script(
        "the hunt file",
        before_torch=framing.before_torch,
        imports=list(source.imports),
        setup=[*([f"os.chdir({path_literal(cwd)})"] if cwd else []), *source.loading, *loading],
        definitions=["\n    ".join(["def run(compiled):", *run])],
        body=[
            "expected = run(compiled=False)",
            *framing.after_torch,
            *framing.before_call,
            *(judging if atol < math.inf else judging[:1]),
        ],
    )
