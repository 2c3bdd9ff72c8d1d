"""Flags as typed on the command line or read from a file, and dict-valued flags split into their keys."""

import importlib.util
from dataclasses import replace
from typing import Any

from kbisect.changes.configs import resolve
from kbisect.errors import UsageError
from kbisect.model.assignments import parse_flag_value, parse_value, split_assignment
from kbisect.model.changes import Change, Flag, full_flag_name

_INDUCTOR = "torch._inductor.config."
_SECTIONS = ("triton", "cpp", "trace", "aot_inductor", "cuda", "cutlass", "rocm", "xpu", "halide", "eager_numerics")


def flags_of(assignment: str) -> list[Flag]:
    """`NAME=VALUE`. A table under a name that is no flag, as in `inductor={"freezing": true}`, is a table of flags."""
    name, text = split_assignment(assignment, "--flag")
    if isinstance(table := parse_value(text), dict) and not _is_dict_flag(name):
        module = name.removeprefix(_INDUCTOR)
        if module.isidentifier() and module not in _SECTIONS and importlib.util.find_spec(module):
            name = module  # a table of the user's own settings
        return [flag for key, value in table.items() for flag in flags_of(f"{name}.{key}={value!r}")]
    name = _qualified(name)
    slot = resolve(name)
    return [Flag(name, parse_flag_value(name, text, slot.get(), slot.is_boolean, slot.takes_text))]


def split_dicts(changes: list[Change]) -> list[Change]:
    """Each key of a dict-valued flag is a change of its own, so that the search can look inside it."""
    split: list[Change] = []
    for change in changes:
        if isinstance(change, Flag) and type(change.value) is dict and len(change.value) > 1:
            split += [replace(change, value={key: value}, is_entry=True) for key, value in change.value.items()]
        else:
            split.append(change)
    return split


def _qualified(name: str) -> str:
    """A bare name is Inductor's, as in torch.compile(options=...)."""
    name = full_flag_name(name)
    first = name.partition(".")[0]
    bare = "." not in name or first in _SECTIONS
    return _INDUCTOR + name if bare and not name.startswith("triton.knobs") else name


def _is_dict_flag(name: str) -> bool:
    try:
        value: Any = resolve(_qualified(name)).get()
    except UsageError:
        return False
    return value is None or isinstance(value, dict)
