"""The commands that start a hunt or go on with one."""

import os
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from kbisect import hunts
from kbisect.cli.options import Dtype, MovedHunt, Name, Shared, Tui, with_shared
from kbisect.cli.printing import Progress, ask_secrets, ask_verdict, print_result, say
from kbisect.demos import find_demo
from kbisect.engine.parts import Workload
from kbisect.errors import UsageError
from kbisect.hunts import current_result
from kbisect.model.flag_files import read_configurations, read_flags
from kbisect.model.result import Outcome, Result
from kbisect.session.session import Session
from kbisect.session.store import is_session
from kbisect.workloads.hunt_file.parent import HuntFile
from kbisect.workloads.script.parent import Command

_CHANGES, _COMMAND, _ORDER = "Changes", "For a command", "It worked before"


@with_shared
def run(
    shared: Shared,
    target: Annotated[
        list[str],
        Argument(
            metavar="HUNT | -- COMMAND...", help="A Python file with a module-level `hunt`, or any command after --."
        ),
    ],
    name: Name = None,
    tui: Tui = False,
    cure: Annotated[
        bool, Option("--cure", help="It fails on the stock config: find the flags that make it pass.")
    ] = False,
    compile: Annotated[bool, Option("--compile", help="Use torch.compile, although the hunt does not.")] = False,
    dtype: Dtype = None,
    flag: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="A config flag, such as inductor.freezing=true.", rich_help_panel=_CHANGES),
    ] = None,
    flags_from: Annotated[
        list[Path] | None, Option(metavar="FILE", help="Flags from a JSON or TOML file.", rich_help_panel=_CHANGES)
    ] = None,
    env: Annotated[
        list[str] | None, Option(metavar="NAME=VALUE", help="An environment variable.", rich_help_panel=_CHANGES)
    ] = None,
    arg: Annotated[
        list[str] | None, Option(metavar="WORDS", help="Added to the end of the command.", rich_help_panel=_CHANGES)
    ] = None,
    only: Annotated[
        list[str] | None,
        Option(metavar="ID...", help="No search: run once with exactly these on.", rich_help_panel=_CHANGES),
    ] = None,
    replay: Annotated[
        Path | None,
        Option(metavar="FILE", help="No search: run each saved configuration once.", rich_help_panel=_CHANGES),
    ] = None,
    commits: Annotated[
        str | None,
        Option(metavar="GOOD..BAD", help="Find the first bad commit of this repository.", rich_help_panel=_ORDER),
    ] = None,
    along: Annotated[
        str | None,
        Option(metavar="A,B,C", help="Find the first bad of these values, which fill {value}.", rich_help_panel=_ORDER),
    ] = None,
    build: Annotated[
        str | None,
        Option(metavar="CMD", help="A shell command to run once for each commit or value.", rich_help_panel=_ORDER),
    ] = None,
    fail_regex: Annotated[
        str | None, Option(metavar="REGEX", help="Only output that matches is the failure.", rich_help_panel=_COMMAND)
    ] = None,
    metric: Annotated[
        str | None,
        Option(
            metavar="REGEX", help="Judge the numbers that it captures against the baseline's.", rich_help_panel=_COMMAND
        ),
    ] = None,
    reset: Annotated[
        str | None, Option(metavar="CMD", help="A shell command to run before each trial.", rich_help_panel=_COMMAND)
    ] = None,
    compare: Annotated[
        bool | None,
        Option(
            help="Compare its tensors with the reference's. Default: if nothing else is given.",
            show_default=False,
            rich_help_panel=_COMMAND,
        ),
    ] = None,
    steps: Annotated[
        int | None,
        Option(
            metavar="N", help="End each trial after N steps. Default: 10, when comparing.", rich_help_panel=_COMMAND
        ),
    ] = None,
    gpus_per_trial: Annotated[
        int | None, Option(metavar="N", help="GPUs that each trial sees.", rich_help_panel=_COMMAND)
    ] = None,
) -> None:
    """Run a hunt, with progress on stderr and the result on stdout."""
    command, words = split_command(target)
    # An option takes one word, so the further ids of --only arrive among the arguments.
    hunt, further = (None, words) if command else (words[0], words[1:])
    if further and not only:
        raise UsageError(f"Give one hunt file, or a command after --, as in `kbisect run -- {shlex.join(target)}`.")
    options: dict[str, Any] = {
        "cure": cure,
        "compile": compile,
        "dtype": dtype,
        "flags": [*(each for path in flags_from or [] for each in read_flags(path)), *(flag or [])],
        "env": env,
        "args": arg,
        "only": ([list(filter(None, only + further))] if only else [])
        + (read_configurations(replay) if replay else []),
        "commits": commits,
        "along": along,
        "build": build,
        "fail_regex": fail_regex,
        "metric": metric,
        "reset": reset,
        "compare": compare,
        "steps": steps,
        "gpus_per_trial": gpus_per_trial,
    }
    workload = HuntFile.at(hunt, shared.store) if hunt else Command(argv=command, cwd=os.getcwd())
    raise Exit(conduct(start(workload, shared, name, tui, **options), shared, tui).exit_code)


@with_shared
def tui(
    shared: Shared,
    target: Annotated[
        str | None, Argument(metavar="[HUNT | SESSION | BUNDLE.zip]", help="Default: pick from a list.")
    ] = None,
    name: Name = None,
) -> None:
    """Open the terminal app. It starts paused: `a` runs the search, `q` quits."""
    require_terminal()
    store = shared.store
    if target is None:
        session = None
    elif is_session(store.root / target) or not is_hunt(target):
        session = reopen(target, shared, may_follow=True)
    else:
        session = start(HuntFile.at(target, store), shared, name, True)
    result = _show_app(session, shared, autostart=False)
    if result and (result.trials or shared.json):
        print_result(result, shared.json)


@with_shared
def resume(
    shared: Shared,
    session: Annotated[str | None, Argument(metavar="[SESSION]", help="A name or a path. Default: the latest.")] = None,
    tui: Tui = False,
    salvage: Annotated[bool, Option("--salvage", help="Skip the damaged records of the journal.")] = False,
    hunt: MovedHunt = None,
) -> None:
    """Go on with a saved hunt: in the app on a terminal, plain otherwise."""
    if tui:
        require_terminal()
    in_app = tui or (is_terminal() and not shared.json)
    raise Exit(conduct(reopen(session, shared, in_app, salvage, hunt), shared, in_app).exit_code)


@with_shared
def demo(
    shared: Shared,
    which: Annotated[str, Argument(metavar="[NAME]", help="kernels, script, compile or triton.")] = "kernels",
    name: Name = None,
    tui: Tui = False,
) -> None:
    """Run a bundled hunt: in the app on a terminal, plain otherwise."""
    chosen = find_demo(which)
    in_app = tui or (is_terminal() and not shared.json)
    session = start(hunts.demo_workload(which), shared, name, in_app)
    if not in_app:
        say(f"{chosen.summary}.", error=True)
    result = conduct(session, shared, in_app)
    if result.outcome == Outcome.NO_FAILURE and chosen.if_mended:
        say(chosen.if_mended, error=True)
    if chosen.ended_as_it_should(result):
        return
    if result.outcome != Outcome.STOPPED:
        say(f"The demo should have named {' and '.join(sorted(chosen.culprit))}.", error=True)
    raise Exit(result.exit_code or 3)


def split_command(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Those after --, and those before it."""
    command = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    return command, arguments[: len(arguments) - len(command)]


def is_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty() and sys.stdout.isatty())


def require_terminal() -> None:
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        raise UsageError("The app needs a terminal. Without one, use `kbisect run` or `kbisect resume`.")


def start(workload: Workload, shared: Shared, name: str | None, in_app: bool, **options: Any) -> Session:
    if in_app:
        require_terminal()
    return hunts.start_session(workload, options | shared.hunt_options, shared.store, name)


def reopen(
    reference: str | None, shared: Shared, may_follow: bool, salvage: bool = False, moved_to: Path | None = None
) -> Session:
    if reference and is_bundle(reference):
        from kbisect.export.bundle import unpack  # late: no other command needs jinja2

        folder = unpack(Path(reference))
        say(f"Unpacked into {folder.parent.parent}.", error=True)
    else:
        folder = shared.store.find(reference)
    ask_secrets(folder)
    return hunts.reopen(folder, shared.hunt_options | {"hunt": moved_to}, may_follow, salvage)


def conduct(session: Session, shared: Shared, in_app: bool) -> Result:
    """Run the hunt, and print how it ended."""
    result = conduct_quietly(session, shared, in_app)
    print_result(result, shared.json, session.folder)
    return result


def conduct_quietly(session: Session, shared: Shared, in_app: bool) -> Result:
    if in_app:
        result = _show_app(session, shared, autostart=True) or current_result(session)
    else:
        progress = Progress(session, shared.verbose or session.state.options.manual)
        try:
            result = hunts.hunt_to_the_end(session, progress, lambda trial: ask_verdict(session, trial))
        except (KeyboardInterrupt, SystemExit):  # such as by `timeout`
            if session.folder.exists():
                print_result(current_result(Session(session.folder)), shared.json)
            raise
    return result


def _show_app(session: Session | None, shared: Shared, autostart: bool) -> Result | None:
    from kbisect.tui.app import show  # late: Textual takes longer to import than a plain command takes to run

    return show(shared.store, session, shared.hunt_options, autostart)


def is_hunt(target: str) -> bool:
    if is_bundle(target):
        return False
    return target.endswith(".py") or (Path(target).is_file() and not is_session(Path(target).parent))


def is_bundle(target: str) -> bool:
    return target.lower().endswith(".zip") and Path(target).is_file()
