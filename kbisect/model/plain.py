"""Dataclasses to and from the built-in values that travel on the wire and rest on disk."""

import dataclasses
import functools
import typing
from collections.abc import Callable
from types import UnionType
from typing import Any, TypeVar

T = TypeVar("T")


def to_plain(value: Any) -> dict[str, Any]:
    """The fields that differ from their defaults."""
    plain = {}
    for field in dataclasses.fields(value):
        default = field.default_factory() if callable(field.default_factory) else field.default
        if (item := getattr(value, field.name)) != default:
            plain[field.name] = item
    return plain


def from_plain(kind: type[T], plain: dict[str, Any]) -> T:
    """Ignores keys that it does not know, so that a field can be added without a new format version."""
    shapes = _shapes(kind)  # type: ignore[arg-type]
    fields = {key: value for key, value in plain.items() if key in shapes}
    for key, value in fields.items():
        outer, inner = shapes[key]
        if not isinstance(value, outer) or (inner and value and not all(isinstance(item, inner) for item in value)):
            raise TypeError(f"{value!r:.40} cannot be the {key} of a {kind.__name__}")
    return kind(**fields)


@functools.cache
def _shapes(kind: type) -> dict[str, tuple[Any, Any]]:
    """For each field, the types that it may have as a plain value and, for a list, those of its items."""
    hints = typing.get_type_hints(kind)
    return {
        field.name: (_plain_types(hint := hints[field.name]), _item_types(hint)) for field in dataclasses.fields(kind)
    }


def _options(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if isinstance(hint, UnionType) else (hint,)


def _plain_types(hint: Any) -> tuple[type, ...]:
    kinds = [typing.get_origin(option) or option for option in _options(hint)]
    stand_ins = [(float, int), (tuple, list), (tuple, tuple), (str, str)]
    return (*kinds, *(other for kind in kinds for base, other in stand_ins if issubclass(kind, base)))


def _item_types(hint: Any) -> tuple[type, ...]:
    lists = [option for option in _options(hint) if typing.get_origin(option) is list]
    return _plain_types(typing.get_args(lists[0])[0]) if lists else ()


def each_text(value: Any, change: Callable[[str], str]) -> Any:
    """The same structure with every string changed, keys too."""
    if type(value) is str:
        return change(value)
    if isinstance(value, dict):
        return {each_text(key, change): each_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [each_text(item, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value
