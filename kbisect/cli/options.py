"""Options that several commands share, declared once."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from kbisect.session.store import Store

Json = Annotated[bool, Option("--json", help="Print one JSON document on stdout, and nothing else.")]
Sessions = Annotated[
    Path | None,
    Option("--sessions", metavar="DIR", help="Where sessions are kept. Default: $KBISECT_SESSIONS, or ./sessions."),
]
Name = Annotated[str | None, Option("--name", help="A name for the new session.")]
Tui = Annotated[bool, Option("--tui", help="Open the hunt in the app.")]
_PANEL, _JUDGING = "Running", "Judging"


@dataclass
class Shared:
    """A command that takes `shared: Shared` gets all of these as options."""

    json: Json = False
    sessions: Sessions = None
    verbose: Annotated[bool, Option("--verbose", "-v", help="Show the trials' own output as it comes.")] = False
    timeout: Annotated[
        float | None,
        Option(metavar="SECONDS", help="For each trial. Default: derived from the first ones.", rich_help_panel=_PANEL),
    ] = None
    jobs: Annotated[
        int | None, Option("--jobs", "-j", metavar="N", help="Trials side by side.", rich_help_panel=_PANEL)
    ] = None
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run the trials on this Ray cluster.", rich_help_panel=_PANEL)
    ] = None
    memory_limit: Annotated[
        str | None, Option(metavar="SIZE", help="Such as 8G. A trial over it is out of memory.", rich_help_panel=_PANEL)
    ] = None
    max_trials: Annotated[int | None, Option(metavar="N", help="Stop after N more trials.", rich_help_panel=_PANEL)] = (
        None
    )
    time_limit: Annotated[
        float | None, Option(metavar="SECONDS", help="Start no trial after this long.", rich_help_panel=_PANEL)
    ] = None
    allow_fallback: Annotated[
        bool,
        Option("--allow-fallback", help="Let a pass count although some of it ran eagerly.", rich_help_panel=_PANEL),
    ] = False
    repeat: Annotated[
        int | None,
        Option(metavar="N", help="Passes of all-on that mean no failure. Default: 3.", rich_help_panel=_PANEL),
    ] = None
    device: Annotated[str | None, Option(help="Such as cpu or cuda. Overrides the hunt's.", rich_help_panel=_PANEL)] = (
        None
    )
    seed: Annotated[int | None, Option(help="Overrides the hunt's.", rich_help_panel=_PANEL)] = None
    manual: Annotated[bool, Option("--manual", help="Ask me for each verdict.", rich_help_panel=_PANEL)] = False
    oracle: Annotated[
        str | None,
        Option(
            metavar="RULE", help="calibrated (the default), kernelbench, autokernel or loose.", rich_help_panel=_JUDGING
        ),
    ] = None
    precision: Annotated[
        str | None, Option(metavar="tf32|bf16|fp16", help="Allow that much rounding error.", rich_help_panel=_JUDGING)
    ] = None
    suites: Annotated[
        bool, Option("--suites", help="Try other seeds, values and parameters too.", rich_help_panel=_JUDGING)
    ] = False
    strict: Annotated[
        bool, Option("--strict", help="Fail on odd shapes and strides as well.", rich_help_panel=_JUDGING)
    ] = False
    shadow: Annotated[
        bool | None,
        Option(
            "--shadow/--no-shadow", help="Judge each site by itself in one run. Default: on.", rich_help_panel=_JUDGING
        ),
    ] = None
    shrink: Annotated[
        int | None,
        Option(metavar="N", help="Steps to shrink each finding with; 0 for none.", rich_help_panel=_PANEL),
    ] = None
    diagnose: Annotated[bool, Option("--diagnose", help="Try each kernel alone as well.", rich_help_panel=_JUDGING)] = (
        False
    )
    sanitize: Annotated[
        bool, Option("--sanitize", help="Rerun each finding under compute-sanitizer.", rich_help_panel=_JUDGING)
    ] = False
    keep_results: Annotated[
        bool, Option("--keep-results", help="Let old results count although sources changed.", rich_help_panel=_PANEL)
    ] = False

    @property
    def store(self) -> Store:
        return Store(self.sessions)

    @property
    def hunt_options(self) -> dict[str, Any]:
        """Those that were given, and that belong to the hunt and not to this view of it."""
        given = {option.name: getattr(self, option.name) for option in fields(self)}
        return {
            name: value
            for name, value in given.items()
            if name not in ("json", "sessions", "verbose") and (value is not False or name == "shadow")
        }


def with_shared(command: Callable[..., None]) -> Callable[..., None]:
    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "shared"]
    common = list(inspect.signature(Shared).parameters.values())

    @functools.wraps(command)
    def expanded(**given: Any) -> None:
        command(Shared(**{parameter.name: given.pop(parameter.name) for parameter in common}), **given)

    expanded.__signature__ = inspect.Signature(own + common)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in own + common}
    return expanded
