"""Reading the user's git repository. Nothing here writes to it."""

import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from kbisect.errors import UsageError
from kbisect.model.failures import first_line
from kbisect.session.state import STATE_FILE

# A hook or an outer git command may have pointed git at the user's index.
_POINTERS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR", "GIT_OBJECT_DIRECTORY")
_FOR_FETCHING = ("remote.", "url.", "http.", "credential.", "core.sshcommand", "extensions.partialclone")


class Commit(NamedTuple):
    hash: str
    parents: str
    author: str
    date: str
    subject: str
    is_suspect: bool


def without_pointers() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _POINTERS}


def git(folder: Path | str, *words: str) -> str:
    command = ["git", "--no-optional-locks", "-c", "core.hooksPath=/dev/null", "-C", str(folder), *words]
    try:
        done = subprocess.run(command, capture_output=True, env=without_pointers(), stdin=subprocess.DEVNULL)
    except FileNotFoundError:
        raise UsageError("--commits needs git, which was not found.") from None
    if done.returncode:
        raise UsageError(f"git {words[0]} failed in {folder}: {first_line(os.fsdecode(done.stderr))}")
    return os.fsdecode(done.stdout)


def root_of(folder: str) -> str:
    return git(folder, "rev-parse", "--show-toplevel").removesuffix("\n")


def ends_of(root: str, typed: str) -> list[str]:
    """Returns the hashes of the good end and the bad one of GOOD..BAD."""
    good, dots, bad = typed.partition("..")
    if not (good and dots) or bad.startswith("."):
        raise UsageError(f"--commits takes GOOD..BAD, such as v1.2..HEAD, not {typed!r}.")
    ends = []
    for name in (good, bad or "HEAD"):
        try:
            ends.append(git(root, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}").strip())
        except UsageError:
            is_shallow = git(root, "rev-parse", "--is-shallow-repository").strip() == "true"
            advice = " It is a shallow clone: `git fetch --unshallow` gets the rest." if is_shallow else ""
            raise UsageError(f"The repository {root} has no commit {name!r}.{advice}") from None
    if not git(root, "rev-list", "-1", "..".join(ends)):
        raise UsageError(f"{bad or 'HEAD'} has no commit that {good} lacks. Give the older one first.")
    return ends


def commits_between(root: str, good: str, bad: str) -> list[Commit]:
    """Returns the commits of a range, parents first, after the parents that they have outside the range."""
    form = "--format=%m%x00%H%x00%P%x00%an%x00%as%x00%s"
    options = ("--topo-order", "--reverse", "--boundary", "--no-commit-header", form)
    commits = []
    for line in filter(None, git(root, "rev-list", *options, f"{good}..{bad}").split("\n")):
        mark, hash, parents, author, date, subject = line.split("\0")
        commits.append(Commit(hash, parents, author, date, subject, is_suspect=mark != "-"))
    return sorted((each for each in commits if each.hash != good), key=lambda each: each.is_suspect)


def tracked(root: str) -> list[str]:
    return git(root, "ls-files", "-z", "--recurse-submodules").split("\0")[:-1]


def untracked(root: str) -> list[str]:
    """Returns the untracked files that are neither ignored, nor in a session or a virtual environment."""
    names = git(root, "ls-files", "-z", "--others", "--exclude-standard").split("\0")[:-1]
    aside = tuple(name.rpartition("/")[0] + "/" for name in names if name.endswith((STATE_FILE, "pyvenv.cfg")))
    return [name for name in names if not name.startswith(aside)]


def edited(root: str) -> list[str]:
    """Returns the tracked files that differ from the commit that is checked out."""
    rows = git(root, "status", "--porcelain", "-z", "--no-renames", "--untracked-files=no").split("\0")[:-1]
    return [row[3:] for row in rows]


def settings_to_fetch_with(folder: Path | str) -> list[tuple[str, str]]:
    """Returns the repository's own settings that a copy of a partial clone needs to fetch what it lacks."""
    rows = (row.partition("\n") for row in git(folder, "config", "--local", "--list", "-z").split("\0"))
    return [(name, value) for name, _, value in rows if name.startswith(_FOR_FETCHING)]


def submodules(checkout: Path) -> dict[str, str]:
    """Returns the commit of each submodule, by its path."""
    rows = (row.partition("\t") for row in git(checkout, "ls-files", "-z", "--stage").split("\0"))
    return {path: about.split()[1] for about, _, path in rows if about.startswith("160000 ")}
