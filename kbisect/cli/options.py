"""Options that several commands share, declared once."""

import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from inspect import Parameter
from pathlib import Path
from typing import Annotated, Any, get_type_hints

from typer import Option

from kbisect.model.options import Options, options_of
from kbisect.registry import ANALYSES
from kbisect.session.store import Store

Json = Annotated[bool, Option("--json", help="Print one JSON document on stdout, and nothing else.")]
Sessions = Annotated[
    Path | None,
    Option("--sessions", metavar="DIR", help="Where sessions are kept. Default: $KBISECT_SESSIONS, or ./sessions."),
]
Name = Annotated[str | None, Option("--name", help="A name for the new session.")]
Tui = Annotated[bool, Option("--tui", help="Open the hunt in the app.")]
MovedHunt = Annotated[
    Path | None, Option("--hunt", metavar="PATH", help="Where the hunt file or the command's folder is now.")
]
Dtype = Annotated[str | None, Option(help="Such as bfloat16. Overrides the hunt's.")]


@dataclass
class Shared:
    """A command that takes `shared: Shared` gets these as options, with those of every hunt and analysis."""

    json: Json = False
    sessions: Sessions = None
    verbose: Annotated[bool, Option("--verbose", "-v", help="Show the trials' own output as it comes.")] = False
    hunt_options: dict[str, Any] = field(default_factory=dict)  # those that were given

    @property
    def store(self) -> Store:
        return Store(self.sessions)


def _hunt_options() -> Iterator[Parameter]:
    for holder in (Options, *ANALYSES):
        types = get_type_hints(holder)
        for name, how in options_of(holder).items():
            # A size comes with its unit, and a switch that is on by default needs a way to turn it off.
            kind = str if how.metavar == "SIZE" else types[name]
            flags = [f"{how.flags[0]}/--no-{how.flags[0][2:]}"] if getattr(holder, name, None) is True else how.flags
            if how.help:
                declared = Option(*flags, metavar=how.metavar, help=how.help, rich_help_panel=how.panel)
                yield Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, declared])


def with_shared(command: Callable[..., None]) -> Callable[..., None]:
    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "shared"]
    views, of_the_hunt = list(inspect.signature(Shared).parameters.values())[:-1], list(_hunt_options())
    common = views + of_the_hunt

    @functools.wraps(command)
    def expanded(**given: Any) -> None:
        options = {each.name: value for each in of_the_hunt if (value := given.pop(each.name)) is not None}
        command(Shared(**{each.name: given.pop(each.name) for each in views}, hunt_options=options), **given)

    expanded.__signature__ = inspect.Signature(own + common)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in own + common}
    return expanded
