"""Dataclasses to and from the built-in values that travel on the wire and rest on disk."""

import dataclasses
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
    known = kind.__dataclass_fields__  # type: ignore[attr-defined]
    return kind(**{key: value for key, value in plain.items() if key in known})
