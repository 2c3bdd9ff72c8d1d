"""What one run of a diff looks at."""

from dataclasses import dataclass, field
from typing import Literal

# free: errors flow on, as in any trial.
# own: each module is handed the reference's tensors, so that an error is its own.
# compiled: no module is hooked.
# finite: each op of one step is watched for NaN and Inf.
FOLDER = "divergence"  # within a session, for the tensors that a diff keeps
Mode = Literal["free", "own", "compiled", "finite"]


@dataclass(frozen=True, kw_only=True)
class Focus:
    suite: str
    steps: list[int]  # in which each module is compared. A few, so that the disk holds no more for a longer run
    mode: Mode = "free"
    agreeing: list[str] = field(default_factory=list)  # the calls whose results were right in the free run
    watched_step: int = 0
    keep_in: str = ""  # the session's folder
    keep_as: str = ""
