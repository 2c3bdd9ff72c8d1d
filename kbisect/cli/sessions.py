"""The commands that read saved sessions, or add a verdict to one."""

import textwrap
from dataclasses import asdict
from datetime import datetime
from typing import Annotated

from rich.table import Column, Table
from rich.text import Text
from typer import Argument, Option

from kbisect.cli.options import Json, SessionName, Sessions, flag
from kbisect.cli.output import print_json, print_result, print_table, print_trial, print_written, say
from kbisect.errors import resume_command
from kbisect.export.listing import Listing, list_sessions
from kbisect.export.repro import trial_command
from kbisect.export.sources import listings
from kbisect.export.text import age, one_line
from kbisect.hunts import current_result
from kbisect.model.ranks import output_of
from kbisect.model.trial import Trial
from kbisect.session import logs
from kbisect.session.session import Session
from kbisect.session.store import Store


def sessions(json: Json = False, sessions: Sessions = None) -> None:
    """List the saved sessions, the latest first."""
    store = Store(sessions)
    saved = list_sessions(store)
    if json:
        print_json({"sessions": [_listing_json(each) for each in saved]})
    elif not saved:
        say(f"There is no session in {store.root}. Try `kbisect demo`.")
    else:
        headings = ("hunt", "state", "trials", "changed", "findings")
        table = Table(Column("session", overflow="fold"), *headings, box=None, pad_edge=False)
        for each in saved:
            cells = (each.name, each.hunt, each.state, str(each.trials), age(each.changed), each.summary)
            table.add_row(*(Text(one_line(cell)) for cell in cells))
        print_table(table)


def show(
    session: SessionName = None,
    trials: Annotated[bool, Option("--trials", help="List every trial too.")] = False,
    trial: Annotated[int | None, flag("N", "Print one trial: its changes, output, traceback and files.")] = None,
    rank: Annotated[int | None, flag("N", "With --trial: print only this rank's output.")] = None,
    source: Annotated[bool, Option("--source", help="Print the source behind each finding too.")] = False,
    json: Json = False,
    sessions: Sessions = None,
) -> None:
    """Print a session's result. Runs nothing."""
    opened = Session(Store(sessions).find(session))
    if trial is not None:
        _show_trial(opened, trial, rank, json)
        return
    result = current_result(opened)
    listed = sorted(opened.history.trials.values(), key=lambda each: each.number) if trials else []
    sources = [each for finding in result.findings if source and not finding.like for each in listings(opened, finding)]
    if json:
        history = {"history": [_trial_json(opened, each) for each in listed]} if trials else {}
        print_json(result.to_json() | history | ({"sources": list(map(asdict, sources))} if source else {}))
        return
    for each in listed:
        print_trial(opened, each)
    for note in result.notes:
        say(("note: ", "bold yellow"), note)
    print_result(result, False, opened.folder)
    for listing in sources:
        say((f"\n{one_line(listing.title)}:\n", "bold"), textwrap.indent(listing.text.rstrip(), "    "))


def mark(
    session: Annotated[str, Argument(metavar="SESSION", help="A name or a path.")],
    trial: Annotated[int, Argument(metavar="TRIAL", help="Its number.")],
    verdict: Annotated[str, Argument(metavar="good|bad|skip", help="With skip it counts as neither.")],
    json: Json = False,
    sessions: Sessions = None,
) -> None:
    """Give your own verdict on a trial. The search uses it from then on."""
    with Session(Store(sessions).find(session), write=True) as opened:
        opened.mark(trial, verdict)
        if json:
            print_json(current_result(opened).to_json())
        else:
            say(f"Trial {trial} is marked {verdict}. Go on with {resume_command(opened.name)}.")


def _show_trial(session: Session, number: int, rank: int | None, as_json: bool) -> None:
    trial = session.trial(number)
    output = output_of(logs.read_log(session.log_path(number)), rank).decode(errors="backslashreplace")
    if as_json:
        folder = logs.unpacked(session.folder, number)
        print_json(
            {
                **_trial_json(session, trial),
                "command": trial_command(session, trial),
                "output": output,
                "files": str(folder) if folder else None,
            }
        )
        return
    print_trial(session, trial)
    for change in session.ids(trial.on):
        say(f"    {one_line(change)}")
    say(output.rstrip() if trial.verdict.traceback in output else f"{output}\n{trial.verdict.traceback}".strip())
    say(trial.verdict.detail)
    print_written(session, trial)
    if command := trial_command(session, trial):
        say(("To run it again: ", "dim"), command)


def _trial_json(session: Session, trial: Trial) -> dict[str, object]:
    verdict = trial.verdict
    return {
        "trial": trial.number,
        "changes": session.ids(trial.on),
        "status": verdict.status,
        "phase": trial.phase,
        "detail": verdict.detail,
        "signature": verdict.signature,
        "traceback": verdict.traceback,
        "margin": verdict.margin,
        "never_ran": verdict.idle,
        "sites": verdict.sites or None,
        "compile": verdict.compile or None,
        "wrote": verdict.wrote,
        "seconds": trial.seconds,
        "purpose": trial.purpose,
        "mark": session.history.marks.get(trial.number),
        "outdated": session.history.is_outdated(trial),
        "set_aside": trial.set_aside or None,
    }


def _listing_json(listing: Listing) -> dict[str, object]:
    return {
        "session": listing.name,
        "path": str(listing.folder),
        "hunt": listing.hunt,
        "state": listing.state,
        "outcome": listing.result and listing.result.outcome,
        "trials": listing.trials,
        "findings": listing.result.to_json()["findings"] if listing.result else [],
        "changed": datetime.fromtimestamp(listing.changed).astimezone().isoformat(timespec="seconds"),
        "error": listing.error or None,
    }
