"""How a hunt is run. Each field is a command-line option and a keyword of `kbisect.run`."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import Any

from kbisect.errors import UsageError, did_you_mean


@dataclass(frozen=True)
class Options:
    timeout: float | None = None
    jobs: int = 1
    repeat: int = 3
    device: str | None = None
    seed: int | None = None
    manual: bool = False
    cure: bool = False
    flags: list[str] = field(default_factory=list)  # NAME=VALUE: more changes
    env: list[str] = field(default_factory=list)
    only: list[list[str]] = field(default_factory=list)  # exact sets of ids to run once, in place of a search
    max_trials: int | None = None
    keep_results: bool = False

    def __post_init__(self) -> None:
        for name, least in (("jobs", 1), ("repeat", 1), ("max_trials", 0), ("seed", 0)):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and least <= value < 2**63):
                raise UsageError(f"--{name.replace('_', '-')} takes a whole number from {least} up, not {value!r}.")
        if self.timeout is not None and not (isinstance(self.timeout, int | float) and 0 < self.timeout < math.inf):
            raise UsageError(f"--timeout takes a positive number of seconds, not {self.timeout!r}.")
        if self.only and isinstance(self.only[0], str):
            object.__setattr__(self, "only", [[self.only] if isinstance(self.only, str) else list(self.only)])
        if self.device is not None:
            object.__setattr__(self, "device", str(self.device))

    def updated(self, **given: Any) -> "Options":
        """A copy with every given option that is not None."""
        known = [option.name for option in dataclasses.fields(self)]
        for name in given.keys() - known:
            raise UsageError(f"There is no option {name!r}.{did_you_mean(name, known)}")
        return dataclasses.replace(self, **{name: value for name, value in given.items() if value is not None})

    def lasting(self) -> "Options":
        """Without the options that hold for one command only."""
        return dataclasses.replace(self, max_trials=None, keep_results=False)
