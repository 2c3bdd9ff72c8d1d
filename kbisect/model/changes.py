"""The kinds of change. These only describe; a worker applies them."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from enum import Enum
from typing import Any

from kbisect.errors import UsageError

_SHORT_FORMS = {
    "inductor.": "torch._inductor.config.",
    "dynamo.": "torch._dynamo.config.",
    "functorch.": "torch._functorch.config.",
}


def full_flag_name(name: str) -> str:
    for short, full in _SHORT_FORMS.items():
        if name.lstrip("_").startswith(short):
            return full + name.lstrip("_").removeprefix(short).removeprefix("config.")
    return name


def short_flag_name(name: str) -> str:
    for short, full in _SHORT_FORMS.items():
        if name.startswith(full):
            return short + name.removeprefix(full)
    return name


def kernel_name(change_id: str) -> str:
    """Returns the id of a kernel at one site, `name@site`, without the site."""
    return change_id.partition("@")[0]


def stable_repr(value: Any) -> str | None:
    """Returns a repr that is the same in every process, or None where there is none."""
    if isinstance(value, set | frozenset):
        parts = [stable_repr(item) for item in value]
        if None in parts:
            return None
        return "{" + ", ".join(sorted(map(str, parts))) + "}" if parts else "set()"
    text = repr(value)
    return None if " at 0x" in text and not isinstance(value, str | Enum) else text


def _require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def _require_name(name: object, kind: str) -> None:
    _require(name is None or (isinstance(name, str) and name), f"The name of a {kind} must be text, not {name!r}.")


def _require_dotted(dotted_name: object, kind: str, example: str) -> None:
    _require(
        isinstance(dotted_name, str) and "." in dotted_name.strip("."),
        f"{kind} takes a dotted name such as {example!r}, not {dotted_name!r}.",
    )


@dataclass(frozen=True)
class Replace:
    """`fn(module, *args, **kwargs)` stands in for `forward`. One change for each module that `target` matches."""

    target: type | str
    fn: Callable[..., Any]
    name: str | None = None

    def __post_init__(self) -> None:
        _require(
            isinstance(self.target, type | str),
            f"Replace takes a module class or a glob over module names, not {self.target!r}.",
        )
        _require(callable(self.fn), f"Replace takes a function fn(module, *args, **kwargs), not {self.fn!r}.")
        _require_name(self.name, "Replace")

    @property
    def kernel(self) -> str:
        name = self.name or getattr(self.fn, "__name__", "<unnamed>")
        if name in ("<lambda>", "<unnamed>") and not self.name:
            return self.target if isinstance(self.target, str) else self.target.__name__
        return name


@dataclass(frozen=True)
class Patch:
    """Rebinds an attribute of a module or class."""

    dotted_name: str
    value: Any
    name: str | None = None

    def __post_init__(self) -> None:
        _require_dotted(self.dotted_name, "Patch", "torch.nn.functional.gelu")
        _require_name(self.name, "Patch")

    @property
    def id(self) -> str:
        return self.name or self.dotted_name


@dataclass(frozen=True)
class Flag:
    """Sets an entry of any importable config object."""

    dotted_name: str
    value: Any
    name: str | None = None
    is_entry: bool = field(default=False, kw_only=True, repr=False)  # `value` is one key of a dict that was split

    def __post_init__(self) -> None:
        _require_dotted(self.dotted_name, "Flag", "torch._inductor.config.freezing")
        _require_name(self.name, "Flag")
        object.__setattr__(self, "dotted_name", full_flag_name(self.dotted_name))
        _require(
            self.name or stable_repr(self.value),
            f"The value of Flag({self.dotted_name!r}) prints differently in each process. Give the flag a name=.",
        )

    @property
    def id(self) -> str:
        if self.is_entry:
            ((key, value),) = self.value.items()
            return f"{self.name}[{key!r}]" if self.name else f"{self.dotted_name}[{key!r}]={stable_repr(value)}"
        return self.name or f"{self.dotted_name}={stable_repr(self.value)}"


@dataclass(frozen=True)
class Env:
    """Sets an environment variable before the trial's interpreter starts."""

    variable: str
    value: str | int | float
    name: str | None = None

    def __post_init__(self) -> None:
        _require(
            isinstance(self.variable, str) and self.variable and not {"=", "\0"} & set(self.variable),
            f"{self.variable!r} cannot be the name of an environment variable.",
        )
        _require(
            isinstance(self.value, str | int | float) and "\0" not in str(self.value),
            f"The value of Env({self.variable!r}) must be text or a number, not {self.value!r}.",
        )
        _require_name(self.name, "Env")

    @property
    def id(self) -> str:
        return self.name or f"{self.variable}={self.value}"


@dataclass(frozen=True)
class Toggle:
    """Calls `apply()` in the trial, before the model is built."""

    name: str
    apply: Callable[[], object]

    def __post_init__(self) -> None:
        _require_name(self.name or 0, "Toggle")
        _require(callable(self.apply), f"Toggle({self.name!r}) takes a function to call, not {self.apply!r}.")

    @property
    def id(self) -> str:
        return self.name


@dataclass(frozen=True)
class Patcher:
    """A third party's patch function. Each thing that it rebinds becomes a change."""

    fn: Callable[..., object]
    name: str | None = None

    def __post_init__(self) -> None:
        _require(callable(self.fn), f"Patcher takes the patch function itself, not {self.fn!r}. Do not call it.")
        _require_name(self.name, "Patcher")

    @property
    def id(self) -> str:
        name = self.name or getattr(getattr(self.fn, "func", self.fn), "__name__", "<lambda>")
        return "patcher" if name == "<lambda>" else name


Change = Replace | Patch | Flag | Env | Toggle | Patcher


@dataclass(frozen=True)
class ChangeInfo:
    """One thing that can be on or off, as plain values: all that the parent process knows of it."""

    id: str
    kind: str
    _: KW_ONLY
    kernel: str = ""  # shared by the sites of one Replace or Patcher
    target: str = ""  # the site, dotted name or variable
    value: str = ""
    default: str = ""
    defined_at: tuple[str, int] | None = None  # the code behind it: a path from the hunt's folder, and a line
    made_at: tuple[str, int] | None = None  # for a swap that was discovered: the line that put it in
    module_class: str = ""  # of the module at its site
    is_swap: bool = False  # one function in the place of another, so that single calls can be compared
    present: bool = True  # False once an edit has taken it out of the hunt


# The kinds of change that are a difference between a good and a bad command. `default` is the good one's value.
DIFFERENCE_KINDS = ("option", "variable", "key", "package")
STATIC_SHAPES = "torch.compile(dynamic=False)"  # a cure that is no flag
STATIC_SHAPES_LINES = [
    "usual_compile = torch.compile  # or give dynamic=False to each call of it",
    'torch.compile = lambda *args, **options: usual_compile(*args, **{**options, "dynamic": False})',
]


def settings_as_lines(changes: list[ChangeInfo]) -> list[str]:
    flags = [change for change in changes if change.kind == "flag"]
    modules = set()
    for flag in flags:
        package, is_config, _ = flag.target.partition(".config.")
        modules.add(f"{package}.config" if is_config else flag.target.partition(".")[0])
    variables = [f"os.environ[{change.target!r}] = {change.value!r}" for change in changes if change.kind == "env"]
    return [
        *(["import os", *variables] if variables else []),
        *(f"import {module}" for module in sorted(modules)),
        *(f"{flag.target} = {flag.value}" for flag in flags),
        *(["import torch", *STATIC_SHAPES_LINES] if any(change.id == STATIC_SHAPES for change in changes) else []),
    ]
