"""Two files of settings, in YAML, JSON or TOML: the keys in which they differ, and a copy that mixes them."""

import datetime
import functools
import io
import json
import operator
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kbisect.errors import UsageError
from kbisect.model.assignments import read_document

Key = tuple[Any, ...]
ABSENT: Any = object()
NEIGHBOURS: Key = ("(its folder)",)  # the files that it names beside itself
_YAML, _TOML = (".yaml", ".yml"), ".toml"
_MOST_NEIGHBOURS = 2000


def is_config(word: str) -> bool:
    return word.lower().endswith((*_YAML, _TOML, ".json")) and os.path.isfile(word)


class ConfigPair:
    def __init__(self, good: str, bad: str) -> None:
        """Reads both files. It raises `UsageError` unless each holds a table."""
        self.good, self.bad = good, bad
        tables = [_table_in(Path(each)) for each in (good, bad)]
        self.values = {key: (old, new) for key, old, new in _differing((), *tables)}
        homes = [Path(each).absolute().parent for each in (good, bad)]
        if homes[0] != homes[1] and any(map(_names_a_neighbour, tables, homes)):
            self.values[NEIGHBOURS] = os.path.dirname(good) or ".", os.path.dirname(bad) or "."

    def mixed(self, keys: set[Key], folder: Path) -> str:
        """Returns a file that has the bad one's values at these keys, and elsewhere the good one's."""
        if keys >= self.values.keys() or not keys:
            return self.bad if keys else self.good
        table = _table_in(Path(self.bad))
        for key in self.values.keys() - keys - {NEIGHBOURS}:
            owner, old = functools.reduce(operator.getitem, key[:-1], table), self.values[key][0]
            owner.pop(key[-1]) if old is ABSENT else owner.update({key[-1]: old})
        folder.mkdir()
        name, home = os.path.basename(self.bad), Path(self.bad if NEIGHBOURS in keys else self.good).absolute().parent
        for neighbour in os.listdir(home)[:_MOST_NEIGHBOURS]:  # one file may include another by its name
            if neighbour != name:
                (folder / neighbour).symlink_to(home / neighbour)
        (folder / name).write_text(_text_of(table, Path(name).suffix.lower()), encoding="utf-8")
        return str(folder / name)


def value_in_words(value: Any) -> str:
    return str(value) if isinstance(value, str) else json.dumps(_plain(value), default=str, ensure_ascii=False)


def _differing(path: Key, good: Any, bad: Any) -> Iterator[tuple[Key, Any, Any]]:
    if isinstance(good, Mapping) and isinstance(bad, Mapping):
        for name in dict.fromkeys([*bad, *good]):
            yield from _differing((*path, name), good.get(name, ABSENT), bad.get(name, ABSENT))
    elif good is ABSENT or bad is ABSENT or repr(_plain(good)) != repr(_plain(bad)):
        yield path, good, bad


def _names_a_neighbour(value: Any, home: Path) -> bool:
    if isinstance(value, Mapping | list):
        parts = [*value, *value.values()] if isinstance(value, Mapping) else value
        return any(_names_a_neighbour(each, home) for each in parts)
    is_relative = isinstance(value, str) and value.strip(".") and not os.path.isabs(value)
    return bool(is_relative) and any(is_config(os.path.join(home, value + suffix)) for suffix in ("", *_YAML))


def _unshared(value: Any) -> Any:
    """Returns a YAML table in which each alias has become a copy, so that one key can be set alone."""
    if not isinstance(value, Mapping):
        return value
    table: Any = type(value)((key, _unshared(each)) for key, each in value.items())  # type: ignore[call-arg]
    if (tag := getattr(value, "tag", None)) and tag.value:
        table.yaml_set_ctag(tag)
    return table


def _plain(value: Any) -> Any:
    """Returns a value without what YAML's round trip keeps of how it was written."""
    if isinstance(value, Mapping):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if type(value).__name__ == "ScalarBoolean":
        return bool(value)
    return next(
        (kind(value) for kind in (bool, int, float, str) if isinstance(value, kind)), getattr(value, "value", value)
    )


def _yaml() -> Any:
    """Returns a YAML reader that writes each value as it was written, since `1e-5` and `off` mean several things."""
    from ruamel.yaml import YAML  # late, so that the app draws its first frame sooner

    (yaml := YAML()).preserve_quotes = True
    return yaml


def _table_in(path: Path) -> Any:
    if path.suffix.lower() not in _YAML:
        table = read_document(path)
    else:
        from ruamel.yaml.error import YAMLError

        try:
            table = _unshared(_yaml().load(path.read_bytes()))
        except (YAMLError, OSError, RecursionError) as error:
            raise UsageError(f"{path} cannot be read as YAML: {' '.join(str(error).split())}.") from None
    if not isinstance(table, Mapping):
        raise UsageError(f"{path} holds no table of settings.")
    return table


def _text_of(table: Any, suffix: str) -> str:
    if suffix in _YAML:
        _yaml().dump(table, text := io.StringIO())
        return text.getvalue()
    if suffix == _TOML:
        return "".join(f"{_in_toml(key)} = {_in_toml(value)}\n" for key, value in table.items())
    return json.dumps(table, indent=1)


def _in_toml(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_in_toml(key)} = {_in_toml(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(_in_toml, value))}]"
    if isinstance(value, float | datetime.date | datetime.time):
        return str(value)
    return json.dumps(value, ensure_ascii=False)
