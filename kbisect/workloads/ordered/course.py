"""What an ordered hunt runs along."""

import os
from dataclasses import dataclass
from pathlib import Path

WORK_TREE = "the work tree"  # the user's files as they are now, in the place of a commit


@dataclass(frozen=True)
class Course:
    values: list[str]  # the good end first; of commits, only the two ends
    repository: str = ""
    build: str = ""

    @property
    def good(self) -> str:
        return self.values[0]

    def inside(self, path: str) -> Path | None:
        """The way to it from the root of the repository."""
        full = Path(os.path.realpath(os.path.dirname(os.path.abspath(path))), os.path.basename(os.path.abspath(path)))
        return full.relative_to(self.repository) if self.repository and full.is_relative_to(self.repository) else None
