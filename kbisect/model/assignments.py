"""`NAME=VALUE` as people type it."""

import ast
import json
from typing import Any

from kbisect.errors import UsageError

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_BOOLEANS = {"1": True, "0": False, "yes": True, "no": False, "on": True, "off": False, "true": True, "false": False}


def split_assignment(text: str, option: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and name.strip()):
        raise UsageError(f"{option} takes NAME=VALUE, not {text!r}.")
    return name.strip(), value


def parse_value(text: str) -> Any:
    """A Python or JSON literal; anything else is text."""
    text = text.strip()
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    for parse in (ast.literal_eval, json.loads):
        try:
            return parse(text)
        except (ValueError, SyntaxError, TypeError, RecursionError):
            continue
    return text


def parse_flag_value(name: str, text: str, default: Any, is_boolean: bool, takes_text: bool = True) -> Any:
    """Like `parse_value`, in the type that the flag has."""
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
