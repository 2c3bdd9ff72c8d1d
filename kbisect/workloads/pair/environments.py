"""Two Python environments: the packages in which they differ, and a folder of links that mixes them."""

import functools
import importlib.metadata
import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from kbisect.errors import UsageError

_ABOUT = "import json, sys; print(json.dumps([sys.version_info[:2], sys.path]))"


def python_of(program: str) -> str | None:
    """Returns the Python that a program is, or that its first line names. None if it is neither."""
    if (path := shutil.which(program)) is None:
        return None
    if os.path.basename(path).startswith("python"):
        return os.path.abspath(path)
    with open(path, "rb") as file:
        first = os.fsdecode(file.readline(1000)).strip()
    return first[2:] if first.startswith("#!/") and os.path.basename(first).startswith("python") else None


@dataclass
class Package:
    distribution: importlib.metadata.Distribution

    @functools.cached_property
    def version(self) -> str:
        return self.distribution.version

    @property
    def entries(self) -> set[str]:
        """The files and folders that it has put at the top of its site folder."""
        return {each.parts[0] for each in self.distribution.files or []} - {"..", "__pycache__"}

    @property
    def modules(self) -> set[str]:
        return {each.partition(".")[0] for each in self.entries if not each.endswith(("-info", ".pth"))}

    @property
    def can_be_linked(self) -> bool:
        """Whether its files lie in its site folder, as those of an editable one do not."""
        return bool(self.modules) and not any(each.startswith("__editable__") for each in self.entries)

    def requirements(self) -> Iterator[Requirement]:
        for text in self.distribution.requires or []:
            try:
                requirement = Requirement(text)
            except InvalidRequirement:
                continue
            if requirement.marker is None or requirement.marker.evaluate({"extra": ""}):
                yield requirement


class Environment:
    def __init__(self, python: str) -> None:
        try:
            done = subprocess.run([python, "-E", "-B", "-c", _ABOUT], capture_output=True, check=True, timeout=60)
            self.python, path = json.loads(done.stdout.splitlines()[-1])
        except (OSError, subprocess.SubprocessError, ValueError, IndexError) as error:
            raise UsageError(f"{python} cannot be asked for its packages: {error}.") from None
        found = reversed(list(importlib.metadata.distributions(path=list(filter(None, path)))))
        self.packages: dict[str, Package] = {canonicalize_name(each.name): Package(each) for each in found if each.name}

    def version(self, name: str) -> str | None:
        return self.packages[name].version if name in self.packages else None


class EnvironmentPair:
    def __init__(self, good: Environment, bad: Environment) -> None:
        self.good, self.bad = good, bad
        self.differing = sorted(
            name for name in good.packages | bad.packages if good.version(name) != bad.version(name)
        )
        # Those that a trial can take from the bad one. Compiled code ties a package to its Python and its torch.
        is_alike = good.python == bad.python and good.version("torch") == bad.version("torch")
        sides = {
            name: [each.packages[name] for each in (bad, good) if name in each.packages] for name in self.differing
        }
        self.mixable = [
            name
            for name in self.differing
            if is_alike and name in bad.packages and all(each.can_be_linked for each in sides[name])
        ]

    def with_needs(self, taken: set[str]) -> set[str]:
        """Returns these packages of the bad one's, and those that must come with them for all requirements to hold."""
        taken = set(taken)
        while more := {then for first, then in self._ties if first in taken} - taken:
            taken |= more
        return taken

    def leaders(self, imported: set[str]) -> list[str]:
        """Returns the packages that are changes: one for each group that only loads together, if a run imports it."""
        used = [name for name in self.mixable if self.bad.packages[name].modules & imported]
        needed = {canonicalize_name(each.name) for name in used for each in self.bad.packages[name].requirements()}
        groups: dict[frozenset[str], str] = {}
        for name in sorted(used, key=lambda each: each in needed):
            groups.setdefault(frozenset(self.with_needs({name})), name)
        return sorted(groups.values())

    def link(self, side: Environment, names: set[str], folder: Path) -> None:
        """Makes a folder that gives these packages of one side when it comes first on the path."""
        folder.mkdir(parents=True)
        for package in (side.packages[name] for name in sorted(names) if name in side.packages):
            for entry in (each for each in package.entries if not os.path.lexists(folder / each)):
                (folder / entry).symlink_to(str(package.distribution.locate_file(entry)))

    @functools.cached_property
    def _ties(self) -> set[tuple[str, str]]:
        """Pairs of packages, of which the second must be the bad one's if the first is."""
        ties = set[tuple[str, str]]()
        for name in self.mixable:
            for own, other in ((self.bad, self.good), (self.good, self.bad)):
                for requirement in own.packages[name].requirements() if name in own.packages else ():
                    needed = canonicalize_name(requirement.name)
                    if needed in self.mixable and _holds(requirement, own) and not _holds(requirement, other):
                        ties.add((name, needed) if own is self.bad else (needed, name))
        return ties


def _holds(requirement: Requirement, environment: Environment) -> bool:
    version = environment.version(canonicalize_name(requirement.name))
    return version is not None and requirement.specifier.contains(version, prereleases=True)
