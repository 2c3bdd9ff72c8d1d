"""Which kernels a workspace holds."""

import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

from kbisect.errors import UsageError
from kbisect.model.flag_files import read_document

STATE_FILE = "orchestration_state.json"
_FILE_NAME = re.compile(r"kernel_(.+?)(?:_(\d+))?_optimized\.py")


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
    """By rank. The state may list some whose file has not been written yet."""
    state = read_document(workspace / STATE_FILE) if (workspace / STATE_FILE).exists() else {}
    listed = state.get("kernels") or [] if isinstance(state, dict) else None
    if not isinstance(listed, list) or not all(isinstance(item, dict) for item in listed):
        raise UsageError(f'{workspace / STATE_FILE} must hold {{"kernels": [{{"rank": 1, "op_type": ...}}]}}.')
    entries = [_listed(workspace, item, place) for place, item in enumerate(listed, 1)]
    known = {entry.path.resolve() for entry in entries}
    for path in sorted(workspace.glob("kernel_*_optimized.py")):
        if path.resolve() not in known and (named := _FILE_NAME.fullmatch(path.name)):
            entry = Entry(named[1], int(named[2] or 0), path)
            entries += [] if any(other.name == entry.name and other.path.is_file() for other in entries) else [entry]
    found = [entry.name for entry in entries if entry.path.is_file()]
    if not found:
        raise UsageError(f"{workspace} holds no optimised kernel: no file is named like kernel_matmul_1_optimized.py.")
    for name in {name for name in found if found.count(name) > 1}:
        raise UsageError(f"{workspace / STATE_FILE} lists {name} twice. Give each kernel its own rank.")
    return sorted(
        (entry for entry in entries if entry.path.is_file() or entry.name not in found), key=lambda each: each.rank
    )


def _listed(workspace: Path, item: dict[str, Any], place: int) -> Entry:
    kind, rank = (
        str(item.get("op_type") or item.get("type") or "").strip().lower(),
        str(item.get("rank", place)).strip().removesuffix(".0"),
    )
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
