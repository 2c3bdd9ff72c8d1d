"""Flags and saved configurations in JSON or TOML files, as people really save them."""

import ast
import functools
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import json5

from kbisect.errors import UsageError
from kbisect.model.changes import full_flag_name

_LARGEST_FILE = 16 << 20
_WRAPPERS = ("flags", "options", "config", "configs")


def read_flags(path: str | os.PathLike[str]) -> list[str]:
    """As NAME=VALUE."""
    flags = _assignments(read_document(Path(path)), path)
    if not flags:
        raise UsageError(f"{path} holds no flags.")
    return flags


def read_configurations(path: str | os.PathLike[str]) -> list[list[str]]:
    """A list of tables of flags, one such table, or the JSON result of a hunt or a fuzz."""
    document = _unwrapped(read_document(Path(path)))
    if isinstance(document, dict) and "findings" in document:
        configurations = [[*document.get("pinned", []), *finding["changes"]] for finding in document["findings"]]
    elif isinstance(document, list) and all(isinstance(item, dict | list) for item in document):
        configurations = [_assignments(item, path) for item in document]
    else:
        configurations = [_assignments(document, path)]
    if not configurations or not (any(configurations) or "findings" in document):
        raise UsageError(f"{path} holds no configuration.")
    return configurations


def _assignments(document: Any, path: object) -> list[str]:
    document = _unwrapped(document)
    if isinstance(document, list) and all(isinstance(item, str) for item in document):
        return document
    if not isinstance(document, dict):
        raise UsageError(f'{path} must hold a table of flags, such as {{"inductor.freezing": true}}.')
    return [f"{_qualified(str(name).strip())}={value!r}" for name, value in document.items()]


def _qualified(name: str) -> str:
    full = full_flag_name(f"{name}.").removesuffix(".")
    return full if "." in full or full == "torch" else f"torch._inductor.config.{full}"


def _unwrapped(document: Any) -> Any:
    if isinstance(document, dict) and len(document) == 1 and (key := next(iter(document))) in _WRAPPERS:
        return document[key]
    return document


def read_document(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    if len(data) > _LARGEST_FILE:
        raise UsageError(f"{path} is over {_LARGEST_FILE >> 20} MiB, which no file of settings is.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 (byte {error.start}). Save it as UTF-8.") from error
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    parsers: list[Callable[[str], Any]] = [*_JSON, _parse_toml, lambda source: ast.literal_eval(source.strip())]
    if path.suffix.lower() == ".toml":
        parsers = [_parse_toml, *_JSON]
    errors = []
    for parse in parsers:
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
            errors.append(error)
    raise UsageError(f"{path} is neither JSON nor TOML: {errors[0]}.")


def _once_each(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if repr(table.setdefault(key, value)) != repr(value):
            raise UsageError(f"{key!r} is given twice, as {table[key]!r} and as {value!r}. Keep one.")
    return table


# JSON5 takes comments and trailing commas, but is hundreds of times slower.
_JSON = [functools.partial(loads, object_pairs_hook=_once_each) for loads in (json.loads, json5.loads)]


def _parse_toml(text: str) -> Any:
    """Python's spelling of a boolean is the commonest slip."""
    return tomllib.loads(
        re.sub(r"(?m)(=\s*)(True|False)(?=\s*(?:#.*)?$)", lambda found: found[1] + found[2].lower(), text)
    )
