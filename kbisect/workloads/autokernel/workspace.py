"""Which kernels an AutoKernel workspace holds, and what `kbisect verify` is told of its model."""

import re
from dataclasses import dataclass, field
from pathlib import Path, PureWindowsPath
from typing import Any, Required, TypedDict

from kbisect.errors import UsageError
from kbisect.model.assignments import read_document
from kbisect.model.traits import Traits

STATE_FILE = "orchestration_state.json"
_FILE_NAME = re.compile(r"kernel_(.+?)(?:_(\d+))?_optimized\.py")


class ModelSpec(TypedDict, total=False):
    """What `kbisect verify` is told of the model, under the names of its options."""

    model: str
    module: str
    class_name: Required[str]
    pretrained: str
    input_shape: Required[str]
    atol: float
    rtol: float


class WorkspaceKernel(TypedDict):
    kernel_type: str
    rank: int
    path: str
    speedup: float | None  # as AutoKernel measured it, by itself
    name: str
    sites: int


@dataclass(kw_only=True)
class WorkspaceTraits(Traits):
    plans: dict[str, dict[str, str]] = field(default_factory=dict)  # by kernel: each place, and its form there
    kernels: list[WorkspaceKernel] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)  # listed, but with no file yet


@dataclass
class Entry:
    kernel_type: str
    rank: int
    path: Path
    speedup: float | None = None  # as AutoKernel measured it, by itself

    @property
    def name(self) -> str:
        return f"{self.kernel_type}_{self.rank}"


def entries_of(workspace: Path) -> list[Entry]:
    """Returns a workspace's kernels by rank, with those that its state lists but whose file is not written yet."""
    state = read_document(workspace / STATE_FILE) if (workspace / STATE_FILE).exists() else {}
    listed = state.get("kernels") or [] if isinstance(state, dict) else None
    if not isinstance(listed, list) or not all(isinstance(item, dict) for item in listed):
        raise UsageError(f'{workspace / STATE_FILE} must hold {{"kernels": [{{"rank": 1, "op_type": ...}}]}}.')
    entries = [_listed(workspace, item, place) for place, item in enumerate(listed, 1)]
    known = {entry.path.resolve() for entry in entries}
    for path in sorted(workspace.glob("kernel_*_optimized.py")):
        if path.resolve() not in known and (named := _FILE_NAME.fullmatch(path.name)):
            entry = Entry(named[1], int(named[2] or 0), path)
            if not any(other.name == entry.name and other.path.is_file() for other in entries):
                entries.append(entry)
    found = [entry.name for entry in entries if entry.path.is_file()]
    if not found:
        raise UsageError(f"{workspace} holds no optimised kernel: no file is named like kernel_matmul_1_optimized.py.")
    for name in {name for name in found if found.count(name) > 1}:
        raise UsageError(f"{workspace / STATE_FILE} lists {name} twice. Give each kernel its own rank.")
    kept = (entry for entry in entries if entry.path.is_file() or entry.name not in found)
    return sorted(kept, key=lambda entry: entry.rank)


def _listed(workspace: Path, item: dict[str, Any], place: int) -> Entry:
    kind = str(item.get("op_type") or item.get("type") or "").strip().lower()
    rank = str(item.get("rank", place)).strip().removesuffix(".0")
    if not kind or not rank.isdecimal():
        raise UsageError(f"Kernel {place} in {workspace / STATE_FILE} needs an op_type and a whole number as its rank.")
    if given := item.get("optimized_path"):
        # It may be absolute, from the project's root, or from another machine.
        places = [workspace.parent / str(given), workspace / str(given), workspace / PureWindowsPath(str(given)).name]
        path = next(filter(Path.is_file, places), places[-1])
    else:
        stem = PureWindowsPath(str(item.get("file") or f"kernel_{kind}_{rank}")).stem
        path = workspace / f"{stem}_optimized.py"
    speedup = item.get("speedup")
    return Entry(kind, int(rank), path, float(speedup) if isinstance(speedup, int | float) else None)
