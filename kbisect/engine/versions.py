"""Which distribution an imported module belongs to, and its version."""

import importlib.metadata
import os
import re
from collections.abc import Iterable
from functools import cached_property, lru_cache

# In a RECORD: a module or a package, at the top or within a namespace.
_MODULE = re.compile(r"^(\w+)(?:/(\w+))?[./]", re.MULTILINE)


class Installed:
    """The distributions on one search path."""

    def __init__(self, path: Iterable[str]) -> None:
        self._distributions = list(importlib.metadata.distributions(path=list(path)))
        self._found: dict[str, dict[str, str]] = {}

    def versions(self, name: str) -> dict[str, str]:
        """From the name of each distribution that has this module to its version."""
        if name not in self._found:
            owners = self._owners.get(name.lower(), [])
            self._found[name] = {each.name.lower(): each.version for each in reversed(owners) if each.name}
        return self._found[name]

    def version(self, distribution: str) -> str | None:
        return self._by_name.get(distribution)

    @cached_property
    def _by_name(self) -> dict[str, str]:
        described = (each.metadata for each in reversed(self._distributions))
        return {each["Name"].lower(): each["Version"] for each in described if "Name" in each}

    @cached_property
    def _owners(self) -> dict[str, list[importlib.metadata.Distribution]]:
        """`packages_distributions` is ten times slower, and cannot look at another interpreter's path."""
        owners: dict[str, list[importlib.metadata.Distribution]] = {}
        for each in self._distributions:
            found = set(_MODULE.findall(each.read_text("RECORD") or ""))
            names = {top for top, _ in found} | {f"{top}.{inner}" for top, inner in found}
            for name in names or (each.read_text("top_level.txt") or "").split():
                owners.setdefault(name.lower(), []).append(each)
        return owners


def installed(path: Iterable[str]) -> Installed:
    """As they are now. An installation touches its folder."""
    folders = [entry for entry in path if os.path.isdir(entry)]
    return _installed(tuple((folder, os.stat(folder).st_mtime_ns) for folder in folders))


@lru_cache(maxsize=4)
def _installed(stamped: tuple[tuple[str, int], ...]) -> Installed:
    return Installed(folder for folder, _ in stamped)
