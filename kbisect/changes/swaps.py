"""Code that a running script has put in the place of other code."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from kbisect.changes.applying import Function


@dataclass(eq=False)
class Swap:
    kernel: str
    what: str
    original: Function | None  # a module's takes the module first
    replacement: Any
    put: Callable[[Function], None]
    key: str  # the name that was assigned to
    watched: list[str] = field(default_factory=list)  # the libraries' modules that show it
    why_stuck: str = ""
    is_site: bool = False  # a module's forward
    is_single_call: bool = True  # the original can be run beside it, on a copy of its arguments
    switch: Function | None = None  # what stands in its place while it is on

    @property
    def id(self) -> str:
        return f"{self.kernel}@{self.what}"


class ClassSwap(NamedTuple):
    """A class that is no module, in the place of a library's. It cannot be turned off."""

    kernel: str
    what: str
    home: str  # the library's module that shows it
    methods: list[CodeType]  # those that the old class lacks
