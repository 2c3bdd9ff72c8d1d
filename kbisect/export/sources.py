"""The source behind a finding: its kernel beside the original, its commit's diff, or its setting's two values."""

import inspect
import linecache
import re
import subprocess
import textwrap
import tokenize
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kbisect import hunts
from kbisect.model import secrets
from kbisect.model.changes import ChangeInfo
from kbisect.model.result import Finding
from kbisect.session.session import Session

_MOST_LINES = 400
_TWO_SIDED = ("option", "variable", "key", "package", "flag")


@dataclass
class SourceListing:
    title: str
    text: str
    language: str = "python"
    file: str | None = None  # that an editor can open
    first_line: int = 0  # the number of its first line there, or 0 if it is no part of that file
    line: int = 0  # the one that matters


def listings(session: Session, finding: Finding) -> list[SourceListing]:
    """Returns what there is to read for a finding, the suspect first. Files are read as they are now."""
    folder = hunts.located(session).folder
    changes = [each for each in session.state.changes if each.id in finding.changes]
    if finding.commits:
        return _commit(folder, finding.commits[-1]["hash"])
    own = finding.defined_at or next(
        (f"{each.defined_at[0]}:{each.defined_at[1]}" for each in changes if each.defined_at), None
    )
    places = {"Its backward pass" if finding.is_in_backward else "The kernel": own, "The original": finding.original_at}
    found = [each for title, place in places.items() if place and (each := _definition(title, folder, place))]
    if settings := [each for each in changes if each.kind in _TWO_SIDED]:
        found += [
            _values("Fails with", settings, folder, is_bad=True),
            _values("Works with", settings, folder, is_bad=False),
        ]
    return found


def _definition(title: str, folder: Path, place: str) -> SourceListing | None:
    name, _, number = place.rpartition(":")
    path, line = str(folder / name), int(number)
    linecache.checkcache(path)
    if not (lines := linecache.getlines(path)[line - 1 :][:_MOST_LINES]):
        return None
    with suppress(tokenize.TokenError, SyntaxError):  # the file may have been edited since
        lines = inspect.getblock(lines)
    shown = name.rpartition("-packages/")[2]
    return SourceListing(f"{title}, {shown}:{line}", textwrap.dedent("".join(lines)), "python", path, line, line)


def _commit(folder: Path, commit: str) -> list[SourceListing]:
    def git(*words: str) -> str:
        return subprocess.run(["git", "-C", folder, *words], capture_output=True, errors="replace", check=False).stdout

    if not re.fullmatch(r"[0-9a-f]+", commit) or not (
        diff := git("show", "--no-ext-diff", "--no-textconv", "--no-color", commit)
    ):
        return []
    listing = SourceListing(
        f"Commit {commit[:10]}", secrets.hidden("\n".join(diff.splitlines()[: 10 * _MOST_LINES])), "diff"
    )
    if first := re.search(r"^\+\+\+ b/(.*)\n@@ -\S+ \+(\d+)", diff, re.MULTILINE):
        listing.file, listing.line = str(Path(git("rev-parse", "--show-toplevel").strip(), first[1])), int(first[2])
    return [listing]


def _values(title: str, changes: list[ChangeInfo], folder: Path, is_bad: bool) -> SourceListing:
    lines = [f"{each.target} = {each.value if is_bad else each.default}" for each in changes]
    listing = SourceListing(title, "\n".join(lines), "ini")
    for name, _, key in (each.target.rpartition(":") for each in changes[:1] if is_bad and each.kind == "key"):
        listing.file, listing.line = str(folder / name), 1
        linecache.checkcache(listing.file)
        text = linecache.getlines(listing.file)
        for part in key.split("."):  # each key of the path comes after the one before it
            following = enumerate(text[listing.line - 1 :], listing.line)
            listing.line = next(
                (number for number, each in following if re.search(rf"\b{re.escape(part)}\b", each)), listing.line
            )
    return listing
