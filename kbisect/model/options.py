"""How a hunt is run. Each field is a command-line option and a keyword of `kbisect.run`."""

import dataclasses
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kbisect.errors import UsageError, did_you_mean

ORACLES = ("calibrated", "kernelbench", "autokernel", "loose")
PRECISIONS = ("tf32", "bf16", "fp16")
_MOST_CONFIGURATIONS = 100_000


@dataclass(frozen=True)
class Options:
    timeout: float | None = None
    jobs: int | None = None  # by default one, or every slot of a cluster
    ray: str | None = None
    memory_limit: int | None = None  # bytes; given as text such as 8G
    repeat: int = 3
    device: str | None = None
    seed: int | None = None
    manual: bool = False
    cure: bool = False
    flags: list[str] = field(default_factory=list)  # NAME=VALUE: more changes
    env: list[str] = field(default_factory=list)
    args: list[str] = field(default_factory=list)
    fail_regex: str | None = None
    metric: str | None = None
    reset: str | None = None
    gpus_per_trial: int | None = None
    oracle: str = "calibrated"
    precision: str | None = None
    suites: bool = False
    strict: bool = False
    profile: bool = False
    dtype: str | None = None
    allow_fallback: bool = False
    shadow: bool = True
    shrink: int | None = None  # steps for each finding
    diagnose: bool = False
    sanitize: bool = False
    fuzz: dict[str, Any] | None = None  # see fuzz_settings
    only: list[list[str]] = field(default_factory=list)  # exact sets of ids to run once, in place of a search
    max_trials: int | None = None
    time_limit: float | None = None
    keep_results: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "memory_limit", _bytes_in(self.memory_limit))
        object.__setattr__(self, "ray", None if self.ray == "off" else self.ray)
        for name, least in (
            ("jobs", 1),
            ("repeat", 1),
            ("max_trials", 0),
            ("shrink", 0),
            ("seed", 0),
            ("gpus_per_trial", 1),
        ):
            value = getattr(self, name)
            if value is not None and not (isinstance(value, int) and least <= value < 2**63):
                raise UsageError(f"--{name.replace('_', '-')} takes a whole number from {least} up, not {value!r}.")
        for option, seconds in (("--timeout", self.timeout), ("--time-limit", self.time_limit)):
            if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
                raise UsageError(f"{option} takes a positive number of seconds, not {seconds!r}.")
        for option, pattern in (("--fail-regex", self.fail_regex), ("--metric", self.metric)):
            try:
                re.compile(pattern or "")
            except re.error as error:
                raise UsageError(f"{option} is no regular expression: {error}.") from None
        for option, value, choices in (
            ("--oracle", self.oracle, ORACLES),
            ("--precision", self.precision, (None, *PRECISIONS)),
        ):
            if value not in choices:
                raise UsageError(f"{option} is one of {', '.join(filter(None, choices))}, not {value!r}.")
        for argument in self.args:
            try:
                shlex.split(argument)
            except ValueError as error:
                raise UsageError(f"--arg {argument!r} cannot be split into words: {error}.") from None
        object.__setattr__(self, "flags", as_words(self.flags))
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
        return dataclasses.replace(self, max_trials=None, time_limit=None, keep_results=False)


def _bytes_in(size: object) -> int | None:
    if size is None:
        return None
    found = re.fullmatch(r"(\d+\.?\d*) ?([KMGT]?)(?:I?B)?", str(size).strip().upper())
    if not found or (count := int(float(found[1]) * 1024 ** " KMGT".index(found[2] or " "))) < 1 << 20:
        raise UsageError(f"--memory-limit takes a size with its unit, such as 8G or 512M, not {size!r}.")
    return count


def fuzz_settings(
    config: Sequence[str] | str | None = None,
    include: Sequence[str] | str | None = None,
    exclude: Sequence[str] | str | None = None,
    override: Sequence[str] | Mapping[str, Any] | None = None,
    pin: Sequence[str] | Mapping[str, Any] | None = None,
    sampling: str | None = None,
    attempts: int | None = None,
    p: float | None = None,
    tuples: int | None = None,
    max_combinations: int | None = None,
) -> dict[str, Any]:
    """The options of `kbisect fuzz`, checked, as the value of `Options.fuzz`."""
    if sampling not in (None, "toggle", "random"):
        raise UsageError(f"--sampling is toggle or random, not {sampling!r}.")
    for option, count in (("--attempts", attempts), ("--tuples", tuples), ("--max-combinations", max_combinations)):
        if count is not None and not (isinstance(count, int) and 1 <= count <= _MOST_CONFIGURATIONS):
            raise UsageError(f"{option} takes a whole number from 1 to {_MOST_CONFIGURATIONS:,}, not {count!r}.")
    if p is not None and not 0 < p <= 1:
        raise UsageError(f"-p is a chance above 0 and up to 1, not {p!r}.")
    if (attempts or p) and (tuples or max_combinations):
        raise UsageError("Choose random configurations (--attempts, -p) or tuples (--tuples), not both.")
    lists = {"configs": config, "include": include, "exclude": exclude, "overrides": override, "pins": pin}
    settings: dict[str, Any] = {key: as_words(value) for key, value in lists.items() if value}
    if attempts or p:
        settings |= {"attempts": attempts or 100, "p": p or 0.5}
    if tuples or max_combinations:
        settings |= {"tuples": tuples or 2, "max_combinations": max_combinations or 1000}
    return settings | {"sampling": sampling or "toggle"}


def as_words(given: Sequence[str] | Mapping[str, Any] | str) -> list[str]:
    if isinstance(given, Mapping):
        return [f"{name}={value!r}" for name, value in given.items()]
    return [given] if isinstance(given, str) else list(given)
