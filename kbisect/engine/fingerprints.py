"""Fingerprints: what a result depended on, and whether any of it has changed since."""

import hashlib
import importlib.metadata
import json
import os
import platform
import re
import sys
import tempfile
import time
from collections.abc import Iterable
from functools import cached_property, lru_cache
from pathlib import Path

from kbisect.model.options import Options
from kbisect.model.places import content_hash, files_under
from kbisect.process.messages import Imported
from kbisect.process.runner import THIS_MACHINE

# "files", "packages" and "settings", each from a name to its state; and "interpreter", if that is not kbisect's.
Fingerprint = dict[str, dict[str, str]]

WORKERS = "the workers"
_LISTS, _NONE = ("--reference",), "none"  # options that a fingerprint lacks while they are empty
_TELLING_VARIABLES = re.compile(r"(TORCHINDUCTOR|TORCHDYNAMO|TORCH_COMPILE|TRITON|NVIDIA_TF32)_(?!.*(DIR|PATH|HOME)$)")
# A file written this recently may be written again within the same tick of the file system's clock.
_UNSETTLED_SECONDS = 0.05
# In a RECORD: a module or a package, at the top or within a namespace.
_MODULE = re.compile(r"^(\w+)(?:/(\w+))?[./]", re.MULTILINE)


class Installed:
    """The distributions on one search path."""

    def __init__(self, path: Iterable[str]) -> None:
        self._distributions = list(importlib.metadata.distributions(path=list(path)))
        self._found: dict[str, dict[str, str]] = {}

    def versions(self, name: str) -> dict[str, str]:
        """Returns the version of each distribution that has this module, by the distribution's name."""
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
        """Each module's distributions. `packages_distributions` is ten times slower, and reads only our own path."""
        owners: dict[str, list[importlib.metadata.Distribution]] = {}
        for each in self._distributions:
            found = set(_MODULE.findall(each.read_text("RECORD") or ""))
            names = {top for top, _ in found} | {f"{top}.{inner}" for top, inner in found}
            for name in names or (each.read_text("top_level.txt") or "").split():
                owners.setdefault(name.lower(), []).append(each)
        return owners


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


class Fingerprinter:
    """Keeps the fingerprint of what the workers have loaded, and compares any other with the present."""

    def __init__(self, root: Path, options: Options, settings: dict[str, str]) -> None:
        self._root = root
        self._began = time.time()
        self._hashes: dict[str, tuple[object, str]] = {}
        variables = {name: value for name, value in os.environ.items() if _TELLING_VARIABLES.match(name)}
        self._settings = {
            **settings,
            **options.deciding,
            **({} if options.ray else {WORKERS: THIS_MACHINE}),
            "Python": platform.python_version(),
            "the compiler's environment variables": digest(variables),  # a digest, since a value may be a secret
        }
        self.forget()

    def forget(self) -> None:
        """Forgets all that the workers had imported, once they are gone."""
        self.loaded: Fingerprint = {"files": {}, "packages": {}, "settings": self._settings}

    def saw_machine(self, machine: str) -> None:
        self._settings[WORKERS] = machine

    def saw_file(self, path: str, content: str | None = None) -> None:
        if not self._is_generated(path):
            self.loaded["files"].setdefault(os.path.relpath(path, self._root), content or self._hash(path))

    def saw(self, imported: Imported) -> None:
        for path, content in imported.files.items():
            self.saw_file(path, content)
        if python := imported.interpreter:
            is_first = "interpreter" not in self.loaded
            self.loaded["interpreter"] = {"version": python.version, "path": os.pathsep.join(python.path)}
            if is_first:  # the versions so far are those of kbisect's own environment
                libraries = _libraries(self.loaded)
                versions = {name: libraries.version(name) for name in self.loaded["packages"]}
                self.loaded["packages"] = {name: version for name, version in versions.items() if version}
        if imported.modules:
            libraries = _libraries(self.loaded)
            for module in imported.modules:
                self.loaded["packages"] = libraries.versions(module) | self.loaded["packages"]

    def present_state(self, fingerprint: Fingerprint) -> Fingerprint:
        """Returns the fingerprint's files, packages and settings as they stand now."""
        libraries = _libraries(fingerprint)

        def version(name: str, old: str) -> str:
            # Format 1 named a package by its module, which several distributions may share.
            now = [libraries.version(name), *libraries.versions(name).values()]
            return old if old in now else next(filter(None, now), "none")

        return {
            "files": {name: self._hash(os.path.normpath(self._root / name)) for name in fingerprint["files"]},
            "packages": {name: version(name, old) for name, old in fingerprint["packages"].items()},
            "settings": {name: self._settings.get(name, old) for name, old in fingerprint["settings"].items()}
            | {
                name: self._settings.get(name, _NONE)
                for name in _LISTS
                if name in self._settings | fingerprint["settings"]
            },
        }

    def differences(self, fingerprint: Fingerprint) -> list[str]:
        found = []
        for part, states in self.present_state(fingerprint).items():
            for name, now in states.items():
                if (before := fingerprint[part].get(name, _NONE)) != now:
                    in_words = part == "packages" or name.startswith(("--", "Python", WORKERS))
                    found.append(f"{name} ({before} to {now})" if in_words else name)
        return found

    def _is_generated(self, path: str) -> bool:
        """Returns whether a library wrote this module to a temporary or cache folder as it ran. Nobody edits those."""
        if Path(path).is_relative_to(self._root) or not (path.startswith(tempfile.gettempdir()) or "/.cache/" in path):
            return False
        return not os.path.exists(path) or os.path.getctime(path) > self._began

    def _hash(self, path: str) -> str:
        try:
            stamps = [(stat.st_ctime, stat.st_size, stat.st_ino) for stat in map(os.stat, files_under(path))]
        except OSError:
            return "missing"
        known_stamps, known = self._hashes.get(path, (None, ""))
        if stamps == known_stamps:
            return known
        settled = all(time.time() - changed > _UNSETTLED_SECONDS for changed, _, _ in stamps)
        self._hashes[path] = (stamps if settled else None, content_hash(path))
        return self._hashes[path][1]


def _libraries(fingerprint: Fingerprint) -> Installed:
    other = fingerprint.get("interpreter")
    path = other["path"].split(os.pathsep) if other else sys.path
    given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return installed(entry for entry in path if entry.endswith("-packages") or entry in given)


def installed(path: Iterable[str]) -> Installed:
    """Returns the distributions on this path. They are cached until an installation touches one of its folders."""
    folders = [entry for entry in path if os.path.isdir(entry)]
    return _installed(tuple((folder, os.stat(folder).st_mtime_ns) for folder in folders))


@lru_cache(maxsize=4)
def _installed(stamped: tuple[tuple[str, int], ...]) -> Installed:
    return Installed(folder for folder, _ in stamped)
