"""Results on stdout and progress on stderr, for people and for programs."""

import getpass
import json
import os
import shlex
import sys
import textwrap
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from kbisect.engine.events import Event, Finished, Planned
from kbisect.errors import UsageError, name_some
from kbisect.export import divergence as diff_wording
from kbisect.export import wording
from kbisect.export.text import duration, one_line, printable, times, with_class
from kbisect.model import secrets
from kbisect.model.result import SCHEMA_VERSION, Outcome, Result, strict_json
from kbisect.model.trial import Status, Trial
from kbisect.process.messages import Note, Output, Preparing
from kbisect.session import logs
from kbisect.session.history import VERDICTS
from kbisect.session.session import Session
from kbisect.session.state import read_state

_OUTCOME_STYLES = {Outcome.FOUND: "bold red", Outcome.NO_FAILURE: "bold green"}
_MOST_LISTED = 12


def say(*parts: str | tuple[str, str], error: bool = False) -> None:
    """Prints a line from parts, each of which is text, or text and a style. None of it is read as markup."""
    pairs = [(part, "") if isinstance(part, str) else part for part in parts]
    Console(stderr=error, soft_wrap=True).print(Text.assemble(*((printable(text), style) for text, style in pairs)))


def print_json(fields: dict[str, Any]) -> None:
    document = secrets.hidden(strict_json({"schema_version": SCHEMA_VERSION, **fields}))
    print(json.dumps(document, indent=2, allow_nan=False), flush=True)


def print_result(result: Result, as_json: bool, folder: Path | None = None) -> None:
    if as_json:
        print_json(result.to_json())
    elif result.evaluations:
        _print_evaluations(result)
    elif result.validation:
        _print_gate(result)
    else:
        _print_hunt(result, folder)


def _print_headline(result: Result, style: str) -> None:
    say((wording.headline(result), style), (f"  (session {result.session})", "dim"))


def _print_hunt(result: Result, folder: Path | None) -> None:
    _print_headline(result, _OUTCOME_STYLES.get(result.outcome, "bold yellow"))
    for line in wording.diagnosis(result):
        say(line)
    for finding in (finding for finding in result.findings if result.recheck or not finding.like):
        say()
        say((wording.finding_title(finding), "bold green" if finding.now == "fixed" else "bold"))
        for change in finding.changes[:_MOST_LISTED]:
            say(
                (f"    {one_line(change)}", "bold cyan"), (one_line(with_class("", finding.classes.get(change))), "dim")
            )
        if finding.changes[_MOST_LISTED:]:
            say(f"    and {len(finding.changes) - _MOST_LISTED} more")
        for fact in wording.finding_facts(finding)[: 1 if result.recheck else None]:
            say(f"  {fact}")
        if not result.recheck and (alike := [each for each in result.findings if each.like == finding.changes]):
            say("  Each of these is a culprit too, and fails alike:")
            for other in alike:
                say((f"    {name_some(other.changes)}", "cyan"))
        if finding.lines:
            where = "round the op's call" if finding.check else "before torch.compile runs"
            say(f"\nTo paste, {where}:\n", ("\n".join(finding.lines), "bold green"))
    if result.earlier_findings:
        say(("\nFound before an edit:", "bold"), *(f"\n  {line}" for line in wording.earlier_lines(result)))
    if location := result.location:
        say(("\nInside the compiler: ", "bold"), one_line(location["detail"]))
        for line in wording.location_lines(location):
            say((f"  {line}", "bold cyan" if line.startswith("decision") else ""))
        for title, text in wording.location_listings(location).items():
            say(f"\n{title}:\n", (textwrap.indent(text, "    "), "green"))
        if location["complete"]:
            say(f"\n`kbisect repro {shlex.quote(result.session)} --format markdown` writes a repro and a bug report.")
    if result.divergence:
        say()
        print_divergence(result, folder)
    if result.missing_tools:
        say(("\nNot bugs: these fail because this machine lacks a tool", "bold"))
        for finding in result.missing_tools:
            say(f"    {name_some(finding.changes)}: ", (one_line(finding.detail, 100), "dim"))
    for label, changes in (("Pinned on", result.pinned), ("Excluded", result.excluded)):
        if changes:
            say(f"{label}: {name_some(changes)}")
    if result.reason:
        say("\n" if result.failures else "", result.reason)


def print_divergence(result: Result, folder: Path | None) -> None:
    first, divergence = result.first_divergence, result.divergence
    if divergence is None:
        return
    is_wrong = first or divergence["not_finite"]
    style = "bold red" if is_wrong else "bold green" if divergence["compared"] else "bold yellow"
    about = f"  (session {result.session}; {diff_wording.changes_in_words(divergence)})"
    say((one_line(diff_wording.headline(first, divergence)), style), (one_line(about), "dim"))
    for fact in diff_wording.facts(first, divergence):
        say(f"  {one_line(fact, 1000)}")
    if rows := diff_wording.telling_rows(first, divergence):
        numbers = (Column(name, justify="right") for name in ("own", "inherited"))
        table = Table("", "pass", Column("module", overflow="fold"), *numbers, box=None, pad_edge=False)
        for row in rows:
            cells = [
                row["pass"],
                one_line(diff_wording.module_name(row["site"], divergence)),
                *map(times, (row["own"], row["inherited"])),
            ]
            is_first = diff_wording.is_at(row, first)
            table.add_row(">" if is_first else "", *map(Text, cells), style="bold red" if is_first else "")
        say(
            (f"\nEach module's error in step {rows[0]['step']} over its limit: its own, and that of its inputs:", "dim")
        )
        print_table(table)
    if texts := divergence["texts"]:
        say(f"\n{diff_wording.texts_title(texts)}:")
        for name, side in diff_wording.sides(texts).items():
            mark = f"[{one_line(side.first)}]" if side.first else ""
            say((f"  {name:<10}", "dim"), one_line(side.shared[-50:]), (mark, "bold red"), one_line(side.rest, 40))
    for title, lines, is_amiss in diff_wording.ran_lines(divergence["ran"]):
        if is_amiss:
            say(("\n" + one_line(title), "yellow"), *(f"\n  {one_line(line)}" for line in lines))
    for kept in first["kept"] if first else []:
        path = os.path.relpath(folder / kept["file"]) if folder else kept["file"]
        say((one_line(f"For torch.load, {kept['name']}: {path}"), "dim"))


def _print_gate(result: Result) -> None:
    styles = {"PASS": "green", "FAIL": "bold red", "-": "red", "+": "green"}
    for line in "\n".join(wording.gate_lines(result)).split("\n"):
        opening = next((each for each in styles if line.startswith(each)), "")
        say((opening, styles.get(opening, "")), line.removeprefix(opening))
    for finding in result.findings:
        if finding.sanitizer:
            say((f"{finding.changes[0]}, under the sanitizer: ", "bold"), finding.sanitizer["detail"])
    _print_headline(result, "bold")
    if result.outcome == Outcome.STOPPED:
        say(result.reason)


def _print_evaluations(result: Result) -> None:
    headings = ("status", "speed-up", "max diff", "remark")
    table = Table(Column("solution", overflow="fold"), *headings, box=None, pad_edge=False)
    for row in result.evaluations:
        style = {"pass": "green", "slow": "yellow"}.get(row["status"], "red")
        numbers = [
            "" if row[key] is None else format(row[key], form)
            for key, form in (("speedup", ".2f"), ("max_diff", ".2g"))
        ]
        warned = ", ".join(suite["suite"] for suite in row["suites"] if suite["status"] == "warning")
        remark = (row["error"] or (f"warning: fails on {warned}" if warned else "")).partition("\n")[0]
        table.add_row(
            Text(one_line(Path(row["code_path"]).name)),
            Text(row["status"].replace("_", " "), style),
            *numbers,
            Text(one_line(remark, 120)),
        )
    print_table(table)
    _print_headline(result, "bold")
    for line in wording.score_lines(result):
        say(line)
    if result.outcome == Outcome.STOPPED:
        say(result.reason)


def print_table(table: Table) -> None:
    """Prints a table. In a pipe, each row stays on one line."""
    Console(width=None if Console().is_terminal else 1000).print(table)


def print_trial(session: Session, trial: Trial, error: bool = False) -> None:
    status = trial.verdict.status
    style = (
        "dim"
        if trial.set_aside or trial.purpose == "diff"
        else "green"
        if status == Status.PASS
        else "red"
        if status.failed
        else "yellow"
    )
    what = f"{wording.purpose(trial):<10}" + ("" if trial.at else f"{trial.on.bit_count():>5} on")
    if trial.on.bit_count() == 1 and (change := session.state.changes[trial.on.bit_length() - 1]).kind == "solution":
        what = f"{one_line(change.id, 60):<40}"
    say(
        (f"{trial.number:>4}  {what}  ", "dim"),
        (f"{wording.status_words(trial):<15}", style),
        (f"{duration(trial.seconds):>6}  ", "dim"),
        wording.remarks(session.history, trial) + one_line(trial.verdict.detail, 100),
        error=error,
    )


def print_written(session: Session, trial: Trial, error: bool = False) -> None:
    """Lists the files that a trial wrote, and says where they can be looked at."""
    for line in wording.written_lines(trial.verdict):
        say((one_line(line), "dim"), error=error)
    if folder := logs.unpacked(session.folder, trial.number):
        say(f"Its files are in {folder}", error=error)


class ProgressPrinter:
    """A listener that prints the engine's events on stderr."""

    def __init__(self, session: Session, verbose: bool) -> None:
        self.session, self.verbose = session, verbose
        self._findings: list[set[str]] = []
        self._said: set[str] = set()

    def __call__(self, event: Event) -> None:
        match event:
            case Note(text):
                say(("note: ", "bold yellow"), text, error=True)
            case Preparing(text) if text:
                say((f"{text}...", "dim"), error=True)
            case Output(_, data) if self.verbose:
                sys.stderr.buffer.write(data)
                sys.stderr.flush()
            case Finished(trial):
                print_trial(self.session, trial, error=True)
            case Planned(plan, result):
                if plan.request:
                    self._print_news(result)
                self._findings = [set(each.changes) for each in result.findings]

    def _print_news(self, result: Result) -> None:
        if not (result.validation or result.recheck or result.evaluations):
            self._print_findings(result)
        descent = wording.location_lines(result.location)[:3] if result.location else []
        news = [(line, "bold") for line in descent if not line.endswith(("...", " left"))]
        news += [(fact, "dim") for each in result.findings for fact in wording.shrunk_facts(each.shrunk or {})[:1]]
        for line, style in news:
            if line not in self._said:
                self._said.add(line)
                say((f"      {line}", style), error=True)

    def _print_findings(self, result: Result) -> None:
        """Announces each new finding, and each that later trials have made smaller."""
        now = [set(each.changes) for each in result.findings]
        gone = [earlier for earlier in self._findings if earlier not in now]
        for finding, changes in zip(result.findings, now, strict=True):
            if changes not in self._findings:
                news = "narrowed to: " if any(changes < earlier for earlier in gone) else "found: "
                say((news, "bold"), name_some(finding.changes), error=True)


def can_ask() -> bool:
    """Tells whether stdin and stderr are a terminal, as a question and the app both need."""
    return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())


def ask_secrets(folder: Path) -> None:
    """Asks, on a terminal, for each secret that a session lacks. No answer leaves it lacking."""
    if can_ask():
        with suppress(UsageError, EOFError):  # a damaged session is reported as it is opened
            for name in read_state(folder).lacking_secrets:
                if value := getpass.getpass(printable(f"The hunt needs its secret {name}, which was not saved: ")):
                    secrets.give(name, value)


def ask_verdict(session: Session, trial: Trial) -> str | None:
    say(f"On in trial {trial.number}: {name_some(session.ids(trial.on)) or 'nothing'}", error=True)
    print_written(session, trial, error=True)
    while True:
        print(f"Is trial {trial.number} good, bad or to be skipped? [g/b/s] ", end="", file=sys.stderr, flush=True)
        answer = sys.stdin.readline() if sys.stdin else ""
        if not answer:
            command = f"kbisect mark {shlex.quote(session.name)} {trial.number} good|bad|skip"
            say(f"\nAnswer with `{command}`, then resume.", error=True)
            return None
        for verdict in VERDICTS:
            if answer.strip() and verdict.startswith(answer.strip().lower()):
                return verdict
