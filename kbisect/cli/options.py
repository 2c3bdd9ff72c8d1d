"""Options that several commands share, declared once."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from typer import Argument, Option

from kbisect.model.options import Options, options_of
from kbisect.registry import ANALYSES
from kbisect.session.store import Store
from kbisect.workloads.script.parent import Command

Json = Annotated[bool, Option("--json", help="Print one JSON document on stdout, and nothing else.")]
Sessions = Annotated[
    Path | None,
    Option("--sessions", metavar="DIR", help="Where sessions are kept. Default: $KBISECT_SESSIONS, or ./sessions."),
]
Name = Annotated[str | None, Option("--name", help="A name for the new session.")]
Tui = Annotated[bool, Option("--tui", help="Open the hunt in the app.")]
MovedHunt = Annotated[Path | None, Option("--hunt", metavar="PATH", help="Where the hunt or its folder is now.")]
SessionName = Annotated[str | None, Argument(metavar="[SESSION]", help="A name or a path. Default: the latest.")]
WORKED = "It worked before"
Good = Annotated[
    str | None,
    Option(
        metavar="COMMAND", help="A command that works. Each difference from it is a change.", rich_help_panel=WORKED
    ),
]
Dtype = Annotated[str | None, Option(help="Such as bfloat16. Overrides the hunt's.")]


@dataclass
class Shared:
    """The options that `with_shared` gives a command: these, and those of every hunt and analysis."""

    json: Json = False
    sessions: Sessions = None
    verbose: Annotated[bool, Option("--verbose", "-v", help="Show the trials' own output as it comes.")] = False
    hunt_options: dict[str, Any] = field(default_factory=dict)  # those that were given

    @property
    def store(self) -> Store:
        return Store(self.sessions)


def _hunt_options(is_run: bool) -> Iterator[Parameter]:
    for holder in (Options, Command, *ANALYSES):
        types = get_type_hints(holder)
        for name, how in options_of(holder).items():
            # A size comes with its unit, and a switch that may be on by default needs a way to turn it off.
            kind = str if how.metavar == "SIZE" else types[name]
            has_off = getattr(holder, name, None) is True or kind == bool | None
            flags = [f"{how.flags[0]}/--no-{how.flags[0][2:]}"] if has_off else how.flags
            if how.help and (is_run or not how.at_start):
                declared = Option(*flags, metavar=how.metavar, help=how.help, rich_help_panel=how.panel)
                yield Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, declared])


def with_shared(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's parameter `shared` with the options that it stands for, in the signature Typer reads."""
    own = [each for each in inspect.signature(command).parameters.values() if each.name != "shared"]
    views = [each for each in inspect.signature(Shared).parameters.values() if each.name != "hunt_options"]
    of_the_hunt = list(_hunt_options(command.__name__ == "run"))
    parameters = own + views + of_the_hunt

    @functools.wraps(command)
    def expanded(**given: Any) -> None:
        options = {each.name: value for each in of_the_hunt if (value := given.pop(each.name)) is not None}
        command(Shared(**{each.name: given.pop(each.name) for each in views}, hunt_options=options), **given)

    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded


def flag(metavar: str, help: str, panel: str | None = None) -> Any:
    """Declares an option of one command, which takes a value."""
    return Option(metavar=metavar, help=help, rich_help_panel=panel)
