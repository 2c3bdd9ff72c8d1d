"""A project's defaults for new hunts, which stand under `[tool.kbisect]` in its pyproject.toml."""

import os
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from kbisect.errors import UsageError


class ProjectDefaults(msgspec.Struct, rename="kebab", forbid_unknown_fields=True):
    reference: dict[str, str] = {}
    trust: list[str] = []
    allow_writes: list[str] = []  # from the project's folder
    steps: int | None = None
    timeout: float | None = None


def read_defaults(folder: Path) -> tuple[Path, dict[str, Any]]:
    """Returns the nearest pyproject.toml at or above a folder, and the options that it sets."""
    files = (each / "pyproject.toml" for each in (folder, *folder.parents))
    path = next((each for each in files if os.path.isfile(each)), folder)
    try:
        text = path.read_text("utf-8-sig", "replace") if path != folder else ""
        table = tomllib.loads(text).get("tool", {}).get("kbisect", {}) if "kbisect" in text else {}
        defaults = msgspec.convert(table, ProjectDefaults)
    except (OSError, tomllib.TOMLDecodeError, msgspec.ValidationError) as error:
        keys = ", ".join(ProjectDefaults.__struct_encode_fields__)
        raise UsageError(f"[tool.kbisect] in {path} cannot be read: {error}. Its keys are {keys}.") from error
    options = msgspec.structs.asdict(defaults)
    options["reference"] = [f"{kernel}={dotted}" for kernel, dotted in defaults.reference.items()]
    options["allow_writes"] = [each and str(path.parent / os.path.expanduser(each)) for each in defaults.allow_writes]
    return path, {name: value for name, value in options.items() if value not in (None, [])}


def over_defaults(given: dict[str, Any], defaults: dict[str, Any]) -> dict[str, Any]:
    """Returns the options with the defaults filled in. A list that is given adds to the project's."""
    merged = defaults | {name: value for name, value in given.items() if value is not None}
    for name in (name for name in defaults if isinstance(defaults[name], list) and given.get(name)):
        own = given[name]
        own = [f"{key}={value}" for key, value in own.items()] if isinstance(own, Mapping) else own
        merged[name] = [*defaults[name], *([own] if isinstance(own, str | os.PathLike) else own)]
    return merged
