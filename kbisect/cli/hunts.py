"""The commands that start a hunt, a fuzz or a monitored job, or go on with one."""

import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option

from kbisect import hunts, monitoring
from kbisect.cli.options import WORKED, Dtype, Good, MovedHunt, Name, SessionName, Shared, Tui, flag, with_shared
from kbisect.cli.output import ProgressPrinter, ask_secrets, ask_verdict, can_ask, print_result, say
from kbisect.demos import find_demo
from kbisect.engine.parts import Workload
from kbisect.errors import UsageError
from kbisect.export.wording import alarm_line
from kbisect.model.assignments import read_configurations, read_flags
from kbisect.model.options import CHANGES, fuzz_settings
from kbisect.model.result import Outcome, Result
from kbisect.model.sections import Alarm
from kbisect.session.session import Session
from kbisect.session.store import is_session
from kbisect.workloads.hunt_file.parent import HuntFile
from kbisect.workloads.script.parent import Command

_WHAT, _HOW = "What to fuzz", "How to choose configurations (default: a covering array of all pairs)"


@with_shared
def run(
    shared: Shared,
    context: Context,
    target: Annotated[
        list[str] | None,
        Argument(
            metavar="HUNT | -- COMMAND...", help="A Python file with a module-level `hunt`, or any command after --."
        ),
    ] = None,
    name: Name = None,
    tui: Tui = False,
    flags_from: Annotated[list[Path] | None, flag("FILE", "Flags from a JSON, TOML or YAML file.", CHANGES)] = None,
    only: Annotated[list[str] | None, flag("ID...", "No search: run once with exactly these on.", CHANGES)] = None,
    replay: Annotated[Path | None, flag("FILE", "No search: run each saved configuration once.", CHANGES)] = None,
    good: Good = None,
    commits: Annotated[str | None, flag("GOOD..BAD", "Find the first bad commit of this repository.", WORKED)] = None,
    along: Annotated[
        str | None, flag("A,B,C", "Find the first bad of these values, which fill {value}.", WORKED)
    ] = None,
    build: Annotated[str | None, flag("CMD", "A shell command to run once for each commit or value.", WORKED)] = None,
) -> None:
    """Run a hunt, with progress on stderr and the result on stdout."""
    command, words = context.obj or [], target or []
    if not (command or words):
        raise UsageError("Give a hunt file, or a command after --, as in `kbisect run -- python train.py`.")
    # An option takes one word, so the further ids of --only arrive among the arguments.
    hunt, further = (None, words) if command else (words[0], words[1:])
    if further and not only:
        raise UsageError(
            f"Give one hunt file, or a command after --, as in `kbisect run -- {shlex.join(words + command)}`."
        )
    from_files = [each for path in flags_from or [] for each in read_flags(path)]
    shared.hunt_options["flags"] = from_files + shared.hunt_options.get("flags", [])
    sets = ([list(filter(None, only + further))] if only else []) + (read_configurations(replay) if replay else [])
    options: dict[str, Any] = {"only": sets, "good": good, "commits": commits, "along": along, "build": build}
    workload = HuntFile.at(hunt, shared.store) if hunt else Command(argv=command, cwd=os.getcwd())
    raise Exit(conduct(start(workload, shared, name, tui, **options), shared, tui).exit_code)


@with_shared
def monitor(
    shared: Shared,
    context: Context,
    words: Annotated[list[str] | None, Argument(metavar="-- COMMAND...", help="The job, as you always run it.")] = None,
    stop: Annotated[bool, Option("--stop", help="End the job at the first alarm, before its update.")] = False,
    name: Name = None,
) -> None:
    """Run the real job once, whole, and catch each step at which something goes wrong."""
    if words or not context.obj:
        raise UsageError("Give the job after --, as in `kbisect monitor -- python train.py`.")
    session = monitoring.start(context.obj, shared.hunt_options, shared.store, name)
    say((f"Watching. `kbisect tui {shlex.quote(session.name)}` shows it in another terminal.", "dim"), error=True)

    def tell(alarm: Alarm) -> None:
        say(("kbisect: ", "bold red"), alarm_line(alarm), error=True)

    result = monitoring.watch(session, stop, tell, output=2 if shared.json else None)
    with suppress(OSError):  # the terminal may have gone during a long job
        print_result(result, shared.json)
    raise Exit(monitoring.exit_code(result))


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
    session: SessionName = None,
    tui: Tui = False,
    salvage: Annotated[bool, Option("--salvage", help="Skip the damaged records of the journal.")] = False,
    hunt: MovedHunt = None,
    alarm: Annotated[int | None, flag("N", "Of a monitored job: hunt this alarm's step. Default: the first.")] = None,
) -> None:
    """Go on with a saved hunt: in the app on a terminal, plain otherwise."""
    if alarm is not None:
        session = str(monitoring.session_for(shared.store.find(session), alarm))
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


def is_terminal() -> bool:
    return bool(sys.stdin and sys.stdin.isatty() and sys.stdout.isatty())


def require_terminal() -> None:
    if not can_ask():
        raise UsageError("The app needs a terminal. Without one, use `kbisect run` or `kbisect resume`.")


def start(workload: Workload, shared: Shared, name: str | None, in_app: bool, **options: Any) -> Session:
    if in_app:
        require_terminal()
    session = hunts.start_session(workload, options | shared.hunt_options, shared.store, name)
    for note in session.history.notes:
        say(("note: ", "bold yellow"), note, error=True)
    return session


def reopen(
    reference: str | None, shared: Shared, may_follow: bool, salvage: bool = False, moved_to: Path | None = None
) -> Session:
    if reference and is_bundle(reference):
        from kbisect.export.bundle import unpack  # late: it imports jinja2, which most commands do not need

        folder = unpack(Path(reference))
        say(f"Unpacked into {folder.parent.parent}.", error=True)
    else:
        folder = shared.store.find(reference)
    ask_secrets(folder)
    return hunts.reopen(folder, shared.hunt_options | {"hunt": moved_to}, may_follow, salvage)


def conduct(session: Session, shared: Shared, in_app: bool) -> Result:
    """Runs the hunt, and prints how it ended."""
    result = conduct_quietly(session, shared, in_app)
    print_result(result, shared.json, session.folder)
    return result


def conduct_quietly(session: Session, shared: Shared, in_app: bool) -> Result:
    """Runs the hunt, and leaves it to the caller to print the result, unless the hunt is interrupted."""
    if in_app:
        return _show_app(session, shared, autostart=True) or hunts.current_result(session)
    progress = ProgressPrinter(session, shared.verbose or session.state.options.manual)
    try:
        return hunts.hunt_to_the_end(session, progress, lambda trial: ask_verdict(session, trial))
    except (KeyboardInterrupt, SystemExit):  # such as by `timeout`
        if session.folder.exists():
            print_result(hunts.current_result(Session(session.folder)), shared.json)
        raise


def _show_app(session: Session | None, shared: Shared, autostart: bool) -> Result | None:
    from kbisect.tui.app import show  # late: Textual takes longer to import than a plain command takes to run

    return show(shared.store, session, shared.hunt_options, autostart)


def is_hunt(target: str) -> bool:
    if is_bundle(target):
        return False
    return target.endswith(".py") or (Path(target).is_file() and not is_session(Path(target).parent))


def is_bundle(target: str) -> bool:
    return target.lower().endswith(".zip") and Path(target).is_file()


@with_shared
def fuzz(
    shared: Shared,
    hunt: Annotated[str, Argument(metavar="HUNT", help="A Python file with a module-level `hunt`.")],
    name: Name = None,
    tui: Tui = False,
    dtype: Dtype = None,
    config: Annotated[
        list[str] | None,
        flag("MODULE", "inductor (the default), dynamo, functorch, or any torch config module.", _WHAT),
    ] = None,
    include: Annotated[list[str] | None, flag("GLOB", "Only these flags.", _WHAT)] = None,
    exclude: Annotated[list[str] | None, flag("GLOB", "Never these flags.", _WHAT)] = None,
    override: Annotated[list[str] | None, flag("NAME=VALUE", "Try this value, not sampled ones.", _WHAT)] = None,
    pin: Annotated[list[str] | None, flag("NAME=VALUE", "Hold this in every trial.", _WHAT)] = None,
    sampling: Annotated[str | None, flag("toggle|random", "How values are chosen. Default: toggle.", _WHAT)] = None,
    attempts: Annotated[int | None, flag("N", "N random configurations.", _HOW)] = None,
    p: Annotated[
        float | None,
        Option(
            "-p", "--probability", help="The chance of each flag in a random one. Default: 0.5.", rich_help_panel=_HOW
        ),
    ] = None,
    tuples: Annotated[int | None, flag("N", "Every choice of N flags.", _HOW)] = None,
    max_combinations: Annotated[int | None, flag("N", "At most N tuples. Default: 1000.", _HOW)] = None,
) -> None:
    """Look for combinations of torch.compile flags that fail, and minimise each."""
    settings = fuzz_settings(config, include, exclude, override, pin, sampling, attempts, p, tuples, max_combinations)
    session = start(HuntFile.at(hunt, shared.store), shared, name, tui, fuzz=settings, dtype=dtype)
    raise Exit(conduct(session, shared, tui).exit_code)
