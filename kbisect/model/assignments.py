"""Flags as people give them: typed as `NAME=VALUE`, or saved in JSON, TOML or YAML files."""

import ast
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import json5

from kbisect.errors import UsageError
from kbisect.model.changes import full_flag_name

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_BOOLEANS = {"1": True, "0": False, "yes": True, "no": False, "on": True, "off": False, "true": True, "false": False}
_LARGEST_FILE = 16 << 20
_WRAPPERS = ("flags", "options", "config", "configs")


def split_assignment(text: str, option: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and name.strip()):
        raise UsageError(f"{option} takes NAME=VALUE, not {text!r}.")
    return name.strip(), value


def parse_value(text: str) -> Any:
    """Returns the value of a Python or JSON literal, or else the text itself."""
    text = text.strip()
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for parse in (ast.literal_eval, json.loads):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    return text


def parse_flag_value(name: str, text: str, default: Any, is_boolean: bool, takes_text: bool) -> Any:
    """Returns what `parse_value` does, converted to the type that the flag has."""
    value = parse_value(text)
    if is_boolean and value is not None:
        word = str(value).lower()
        if word not in _BOOLEANS:
            raise UsageError(f"{name} is a boolean. Give it true or false, not {text!r}.")
        return _BOOLEANS[word]
    if isinstance(default, str) and isinstance(value, int | float) and not isinstance(value, bool):
        return text.strip()
    if type(default) in (int, float) or not takes_text:
        value = parse_value(value) if isinstance(value, str) else value  # a number in quotes
        if isinstance(value, str):
            raise UsageError(f"{name} is a number, such as {default or 1}, not {text!r}.")
        return int(value) if type(default) is int and isinstance(value, float) and value.is_integer() else value
    return value


def read_flags(path: str | os.PathLike[str]) -> list[str]:
    """Returns the flags in a file, each as NAME=VALUE."""
    flags = _assignments(read_document(Path(path)), path)
    if not flags:
        raise UsageError(f"{path} holds no flags.")
    return flags


def read_configurations(path: str | os.PathLike[str]) -> list[list[str]]:
    """Returns the sets of flags in a file: a list of tables, one table, or the JSON result of a hunt or a fuzz."""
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
    # A file without one of these extensions, or with the wrong one, is known by what it holds.
    picked, errors = _PARSERS.get(path.suffix.lower(), _parse_json), []
    for parse in dict.fromkeys([picked, _parse_json, _parse_toml, ast.literal_eval]):
        try:
            return parse(text.replace("\r\n", "\n").replace("\r", "\n").strip())
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError) as error:
            errors.append(" ".join(str(error).replace("<string>:", "line ").split()))
    raise UsageError(f"{path} is not JSON, TOML or YAML: {errors[0]}.")


def _once_each(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if repr(table.setdefault(key, value)) != repr(value):
            raise UsageError(f"{key!r} is given twice, as {table[key]!r} and as {value!r}. Keep one.")
    return table


def _parse_json(text: str) -> Any:
    with suppress(ValueError):  # JSON5 takes comments and trailing commas, but is hundreds of times slower
        return json.loads(text, object_pairs_hook=_once_each)
    return json5.loads(text, object_pairs_hook=_once_each)


def _parse_toml(text: str) -> Any:
    """Parses TOML, and takes Python's `True` and `False` too, since they are the commonest slip."""
    text = re.sub(r"(?m)(=\s*)(True|False)(?=\s*(?:#.*)?$)", lambda found: found[1] + found[2].lower(), text)
    return tomllib.loads(text)


def _parse_yaml(text: str) -> Any:
    """Parses YAML with ruamel, which refuses a key given twice, and reads `off` and 1e-5 as they are meant."""
    from ruamel.yaml import YAML, error  # late, so that the app draws its first frame sooner

    try:
        return YAML(typ="safe").load(text)
    except error.YAMLError as problem:
        raise ValueError(problem) from None


_PARSERS: dict[str, Callable[[str], Any]] = {".toml": _parse_toml, ".yaml": _parse_yaml, ".yml": _parse_yaml}
