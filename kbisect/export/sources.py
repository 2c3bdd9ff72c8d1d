"""The source behind a finding: its kernel beside the original, its commit's diff, or its setting's two values."""

import inspect
import linecache
import re
import shutil
import subprocess
import textwrap
import tokenize
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kbisect import hunts
from kbisect.model import secrets
from kbisect.model.changes import DIFFERENCE_KINDS, ChangeInfo
from kbisect.model.result import Finding, FindingKind
from kbisect.session.session import Session
from kbisect.workloads.ordered.parent import Ordered

_MOST_LINES = 400
_TWO_SIDED = (*DIFFERENCE_KINDS, "flag", "env")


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
    folder = (workload := hunts.located(session)).folder
    changes = [each for each in session.state.changes if each.id in finding.changes]
    if finding.commits and isinstance(workload, Ordered):
        return _commit(Path(workload.course.repository or folder), finding.commits[-1]["hash"], len(finding.commits))
    kernels = {"{}:{}".format(*each.defined_at): None for each in changes if each.defined_at}
    places = [
        (
            "Its backward pass" if finding.is_in_backward else "The kernel",
            finding.defined_at or next(iter(kernels), None),
        )
    ]
    places += [("The other kernel", each) for each in list(kernels)[1:]] + [("The original", finding.original_at)]
    found = [each for title, place in places if place and (each := _definition(title, folder, place))]
    if settings := [each for each in changes if each.kind in _TWO_SIDED]:
        is_cure = finding.kind == FindingKind.CURE
        found += [
            _values("Fails with", settings, folder, is_on=not is_cure),
            _values("Works with", settings, folder, is_on=is_cure),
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


def _commit(repository: Path, commit: str, suspects: int) -> list[SourceListing]:
    if not re.fullmatch(r"[0-9a-f]+", commit) or not shutil.which("git"):
        return []
    plain = ("--no-ext-diff", "--no-textconv", "--no-color", "--diff-merges=first-parent", "--dst-prefix=b/")
    shown = subprocess.run(
        ["git", "-C", repository, "show", *plain, commit], capture_output=True, errors="replace", check=False
    )
    if not (diff := shown.stdout):
        return []
    title = f"Commit {commit[:10]}" + (f", the last of {suspects} suspects" if suspects > 1 else "")
    listing = SourceListing(title, secrets.hidden("\n".join(diff.splitlines()[: 10 * _MOST_LINES])), "diff")
    if first := re.search(r"^\+\+\+ b/([^\t\n]*)\t?\n@@ -\S+ \+(\d+)", diff, re.MULTILINE):
        listing.file, listing.line = str(repository / first[1]), int(first[2])
    return [listing]


def _values(title: str, changes: list[ChangeInfo], folder: Path, is_on: bool) -> SourceListing:
    lines = [f"{each.target} = {each.value if is_on else each.default or '(not set)'}" for each in changes]
    listing = SourceListing(title, "\n".join(lines), "ini")
    for name, _, key in (each.target.rpartition(":") for each in changes[:1] if is_on and each.kind == "key"):
        listing.file, listing.line = str(folder / name), 1
        linecache.checkcache(listing.file)
        text = linecache.getlines(listing.file)
        for part in key.split("."):  # each key of the path comes after the one before it
            following = enumerate(text[listing.line - 1 :], listing.line)
            listing.line = next(
                (number for number, each in following if re.search(rf"\b{re.escape(part)}\b", each)), listing.line
            )
    return listing
