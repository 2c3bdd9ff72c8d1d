"""Which problem each solution is for."""

import re
from pathlib import Path

from kbisect.errors import UsageError

RUN_FILE = re.compile(r"level_(\d+)_problem_(\d+)_sample_\d+")
IN_FLOAT32 = "#float32"  # after a problem's path: with its inputs cast, as KernelBench does by default


def in_natural_order(path: Path) -> list[str]:
    return [part.zfill(12) for part in re.split(r"(\d+)", str(path))]


def problem_of(solution: Path, problems: list[Path], folder: Path) -> Path:
    if run := RUN_FILE.match(solution.name):
        level, number = map(int, run.groups())
        found = [path for path in problems if re.match(rf"0*{number}(_|\.py$)", path.name)]
        levelled = [path for path in found if re.fullmatch(r"level_?\d+", path.parent.name)]
        found = [path for path in found if path not in levelled or re.fullmatch(rf"level_?{level}", path.parent.name)]
    else:
        found = [path for path in problems if solution.stem == path.stem or solution.stem.startswith(f"{path.stem}_")]
        found = [path for path in found if len(path.stem) == max(len(each.stem) for each in found)]
    if len(found) != 1:
        many = f"matches both {found[0]} and {found[1]}" if found else f"matches no problem in {folder}"
        raise UsageError(
            f"{solution.name} {many}. Name it level_L_problem_P_sample_S_kernel.py, or after its problem's file."
        )
    return found[0]
