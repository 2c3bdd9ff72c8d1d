"""Fingerprints: what a result depended on, and whether any of it has changed since."""

import hashlib
import json
import os
import platform
import re
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from kbisect.model.options import Options
from kbisect.model.places import content_hash, files_under
from kbisect.process.local import THIS_MACHINE

Fingerprint = dict[str, dict[str, str]]  # "files", "packages" and "settings", each from a name to its state

WORKERS = "the workers"
_TELLING_VARIABLES = re.compile(r"(TORCHINDUCTOR|TORCHDYNAMO|TORCH_COMPILE|TRITON|NVIDIA_TF32)_(?!.*(DIR|PATH|HOME)$)")
# A file written this recently may be written again within the same tick of the file system's clock.
_UNSETTLED_SECONDS = 0.05


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


class Fingerprinter:
    def __init__(self, root: Path, options: Options) -> None:
        self._root = root
        self._began = time.time()
        self._hashes: dict[str, tuple[object, str]] = {}
        self._installed: tuple[object, dict[str, str]] = (None, {})
        variables = {name: value for name, value in os.environ.items() if _TELLING_VARIABLES.match(name)}
        self._settings = {
            "--device": str(options.device),
            **{
                f"--{name}": str(getattr(options, name)) for name in ("seed", "oracle", "precision", "suites", "strict")
            },
            **({} if options.ray else {WORKERS: THIS_MACHINE}),
            "--memory-limit": str(options.memory_limit),
            "Python": platform.python_version(),
            "the compiler's environment variables": digest(variables),  # a digest, since a value may be a secret
        }
        self.loaded: Fingerprint = {}
        self.forget()

    def forget(self) -> None:
        """The workers are gone, and with them all that they had imported."""
        self.loaded = {"files": {}, "packages": {}, "settings": self._settings}

    def saw_machine(self, machine: str) -> None:
        self._settings[WORKERS] = machine

    def saw_file(self, path: str, content: str | None = None) -> None:
        if not self._is_generated(path):
            self.loaded["files"].setdefault(os.path.relpath(path, self._root), content or self._hash(path))

    def saw_modules(self, names: list[str]) -> None:
        versions = self._versions()
        for name in versions.keys() & map(str.lower, names):
            self.loaded["packages"].setdefault(name, versions[name])

    def present_state(self, fingerprint: Fingerprint) -> Fingerprint:
        """The same names, as they stand now."""
        versions = self._versions()
        return {
            "files": {name: self._hash(os.path.normpath(self._root / name)) for name in fingerprint["files"]},
            "packages": {name: versions.get(name, "none") for name in fingerprint["packages"]},
            "settings": {name: self._settings.get(name, old) for name, old in fingerprint["settings"].items()},
        }

    def differences(self, fingerprint: Fingerprint) -> list[str]:
        found = []
        for part, states in self.present_state(fingerprint).items():
            for name, now in states.items():
                if (before := fingerprint[part][name]) != now:
                    in_words = part == "packages" or name.startswith(("--", "Python", WORKERS))
                    found.append(f"{name} ({before} to {now})" if in_words else name)
        return found

    def _is_generated(self, path: str) -> bool:
        """Libraries write modules to temporary and cache folders as they run. Nobody edits those."""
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

    def _versions(self) -> dict[str, str]:
        """By import name, from the names of the metadata folders: importlib.metadata takes a hundred times as long."""
        folders = [Path(entry) for entry in sys.path if entry.endswith("-packages") and os.path.isdir(entry)]
        folders += [Path(entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if os.path.isdir(entry)]
        stamps = [folder.stat().st_mtime_ns for folder in folders]
        if stamps != self._installed[0]:
            versions: dict[str, str] = {}
            for info in (info for folder in folders for info in folder.glob("*.dist-info")):
                name, _, version = info.stem.partition("-")
                names = [name]
                with suppress(OSError):
                    names += (info / "top_level.txt").read_text().split()
                versions |= dict.fromkeys(map(str.lower, names), version)
            versions.pop("kbisect", None)
            self._installed = (stamps, versions)
        return self._installed[1]
