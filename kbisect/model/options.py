"""How a hunt is run. Each option is a keyword of `kbisect.run` too. Workloads and analyses declare their own alike."""

import dataclasses
import fnmatch
import functools
import math
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypedDict, cast

from kbisect.errors import UsageError
from kbisect.model.changes import kernel_name

ORACLES = ("calibrated", "kernelbench", "autokernel", "loose")
PRECISIONS = ("tf32", "bf16", "fp16")
BUNDLE_MEGABYTES = 50  # the most that a bundle holds by default
_MOST_CONFIGURATIONS = 100_000
JUDGING, SAFETY, CHANGES = "Judging", "What a trial may touch", "Changes"


class Flagged(NamedTuple):
    """How an option is spelt on the command line. With `help`, each command that runs trials takes it."""

    help: str = ""
    metavar: str | None = None
    panel: str = "Running"
    flags: tuple[str, ...] = ()  # where they are not the field's name
    in_repro: bool = False  # a repro must give it again
    keeps_trials: bool = False  # although it is in a repro, trials that ran under another value still count
    at_start: bool = False  # only `kbisect run` takes it
    only_for: str = ""  # the workloads that take it, in words, for the error when another is given it


def option(default: Any, *args: Any, **kwargs: Any) -> Any:
    """Returns a dataclass field that is an option. The arguments after the default are those of `Flagged`."""
    metadata = {Flagged: Flagged(*args, **kwargs)}
    if default == []:
        return field(default_factory=list, metadata=metadata)
    return field(default=default, metadata=metadata)


_of_run = functools.partial(option, in_repro=True, at_start=True)
_of_safety = functools.partial(option, panel=SAFETY, in_repro=True)
_of_judging = functools.partial(option, panel=JUDGING, in_repro=True)


def options_of(holder: Any) -> dict[str, Flagged]:
    """Returns the options that a dataclass declares, by the field's name, each with its flags filled in."""
    given = {each.name: each.metadata[Flagged] for each in dataclasses.fields(holder) if Flagged in each.metadata}
    return {name: how._replace(flags=how.flags or (f"--{name.replace('_', '-')}",)) for name, how in given.items()}


def require_count(flag: str, value: object, least: int) -> None:
    if value is not None and not (isinstance(value, int) and least <= value < 2**63):
        raise UsageError(f"{flag} takes a whole number from {least} up, not {value!r}.")


class FuzzSettings(TypedDict, total=False):
    configs: list[str]
    include: list[str]
    exclude: list[str]
    overrides: list[str]
    pins: list[str]
    sampling: str
    attempts: int
    p: float
    tuples: int
    max_combinations: int


@dataclass(frozen=True)
class Options:
    """The options that hold for every workload."""

    timeout: float | None = option(
        None, "For each trial. Default: derived from the first ones.", "SECONDS", in_repro=True, keeps_trials=True
    )
    jobs: int | None = option(None, "Trials side by side. Default: as idle cores allow.", "N", flags=("--jobs", "-j"))
    ray: str | None = option(None, "Run the trials on this Ray cluster.", "ADDRESS")
    memory_limit: int | None = option(None, "Such as 8G. A trial over it is out of memory.", "SIZE", in_repro=True)
    max_trials: int | None = option(None, "Stop after N more trials.", "N")
    time_limit: float | None = option(None, "Stop after this long, giving up the trials in flight.", "SECONDS")
    allow_fallback: bool = option(
        False, "Let a pass count although some of it ran eagerly.", in_repro=True, keeps_trials=True
    )
    repeat: int = option(3, "Passes of all-on that mean no failure. Default: 3.", "N")
    device: str | None = option(None, "Such as cpu or cuda. Overrides the hunt's.", in_repro=True)
    seed: int | None = option(None, "Overrides the hunt's.", in_repro=True)
    manual: bool = option(False, "Ask me for each verdict.")
    allow_writes: list[str] = _of_safety(
        [], "Let a command's writes there reach your real files. Can be repeated.", "PATH", keeps_trials=True
    )
    allow_uploads: bool = _of_safety(False, "Leave trackers and uploads to the Hub on.")
    keep_results: bool = option(False, "Let old results count although sources changed.")
    oracle: str = _of_judging("calibrated", "calibrated (the default), kernelbench, autokernel or loose.", "RULE")
    precision: str | None = _of_judging(None, "Allow that much rounding error.", "tf32|bf16|fp16")
    suites: bool = _of_judging(False, "Try other seeds, values and parameters too.")
    strict: bool = _of_judging(False, "Fail on odd shapes and strides as well.")
    second_call: bool = _of_judging(True, "Judge a second call, with other values. Default: on.")
    trust: list[str] = _of_judging([], "Let this kernel go unjudged. Can be repeated.", "KERNEL", keeps_trials=True)
    reference: list[str] = _of_judging(
        [], "Judge a kernel against this function or optimizer class. Can be repeated.", "KERNEL=DOTTED.NAME"
    )
    dtype: str | None = _of_run(None, "Such as bfloat16. Overrides the hunt's.")
    compile: bool = _of_run(False, "Use torch.compile, although the hunt does not.")
    gpus_per_trial: int | None = _of_run(None, "GPUs that each trial sees.", "N")
    flags: list[str] = _of_run(
        [], "Such as inductor.freezing=true.", "NAME=VALUE", CHANGES, ("--flag",), keeps_trials=True
    )
    env: list[str] = _of_run([], "An environment variable.", "NAME=VALUE", CHANGES, keeps_trials=True)
    cure: bool = option(False, "It fails on the stock config: find the flags that make it pass.", at_start=True)
    may_lack_changes: bool = False  # the session was not begun for a search
    project_references: list[str] = field(default_factory=list)  # those of `reference` that pyproject.toml gave
    fuzz: FuzzSettings | None = None
    only: list[list[str]] = field(default_factory=list)  # exact sets of ids to run once, in place of a search

    def __post_init__(self) -> None:
        object.__setattr__(self, "memory_limit", _bytes_in(self.memory_limit))
        object.__setattr__(self, "ray", None if self.ray == "off" else self.ray)
        for name, least in (("jobs", 1), ("repeat", 1), ("max_trials", 0), ("seed", 0), ("gpus_per_trial", 1)):
            require_count(f"--{name.replace('_', '-')}", getattr(self, name), least)
        for flag, seconds in (("--timeout", self.timeout), ("--time-limit", self.time_limit)):
            if seconds is not None and not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
                raise UsageError(f"{flag} takes a positive number of seconds, not {seconds!r}.")
        if self.oracle not in ORACLES:
            raise UsageError(f"--oracle is one of {', '.join(ORACLES)}, not {self.oracle!r}.")
        if self.precision not in (None, *PRECISIONS):
            raise UsageError(f"--precision is one of {', '.join(PRECISIONS)}, not {self.precision!r}.")
        # From Python, each may come in another form than it is saved in.
        tidied: dict[str, object] = {
            "flags": as_words(self.flags),
            "env": as_words(self.env),
            "trust": as_words(self.trust),
            "reference": _references_in(self.reference),
            "allow_writes": _paths_in(self.allow_writes),
            "compile": self.compile or self.fuzz is not None,
        }
        tidied |= {name: str(value) for name in ("device", "dtype") if (value := getattr(self, name)) is not None}
        sets = [self.only] if self.only and isinstance(self.only[0], str) else self.only
        for name, tidy in (tidied | {"only": [as_words(each) for each in sets]}).items():
            object.__setattr__(self, name, tidy)

    @property
    def deciding(self) -> dict[str, str]:
        """The options on which a trial's result depends, by their flags."""
        flags = {name: how.flags[0] for name, how in options_of(self).items() if how.in_repro and not how.keeps_trials}
        return {flag: str(value) for name, flag in flags.items() if (value := getattr(self, name)) != []}

    @property
    def references(self) -> dict[str, str]:
        """The dotted name of each kernel's reference."""
        return {kernel: dotted for kernel, _, dotted in (each.partition("=") for each in self.reference)}

    def trusts(self, kernel: str) -> bool:
        """Whether `--trust` names this id, its name or a pattern that it matches."""
        names = (kernel, kernel_name(kernel))
        return any(name == each or fnmatch.fnmatchcase(name, each) for each in self.trust for name in names)

    def lasting(self) -> "Options":
        """Returns a copy without the options that hold for one command only."""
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
) -> FuzzSettings:
    """Checks the options of `kbisect fuzz`, and returns them as the value of `Options.fuzz`."""
    if sampling not in (None, "toggle", "random"):
        raise UsageError(f"--sampling is toggle or random, not {sampling!r}.")
    for flag, count in (("--attempts", attempts), ("--tuples", tuples), ("--max-combinations", max_combinations)):
        if count is not None and not (isinstance(count, int) and 1 <= count <= _MOST_CONFIGURATIONS):
            raise UsageError(f"{flag} takes a whole number from 1 to {_MOST_CONFIGURATIONS:,}, not {count!r}.")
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
    return cast(FuzzSettings, settings | {"sampling": sampling or "toggle"})


def _references_in(given: Sequence[str] | Mapping[str, str] | str) -> list[str]:
    words = [f"{name}={value}" for name, value in given.items()] if isinstance(given, Mapping) else as_words(given)
    for each in words:
        if not re.fullmatch(r"[^=]+=\w+(?:[.:]\w+)+", each):
            raise UsageError(f"--reference takes KERNEL=DOTTED.NAME, such as FusedAdam=torch.optim.Adam, not {each!r}.")
    return words


def _paths_in(given: Any) -> list[str]:
    paths = [os.fspath(each) for each in ([given] if isinstance(given, str | os.PathLike) else given)]
    if "" in paths:  # as an unset variable gives, which must not come to mean the working folder
        raise UsageError("--allow-writes takes a path, and was given an empty one.")
    return [os.path.abspath(os.path.expanduser(each)) for each in paths]


def as_words(given: Sequence[str] | Mapping[str, Any] | str) -> list[str]:
    if isinstance(given, Mapping):
        return [f"{name}={value!r}" for name, value in given.items()]
    return [given] if isinstance(given, str) else list(given)
