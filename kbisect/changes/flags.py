"""Flags by their names: in torch's config modules or any importable object, and as people type them."""

import importlib
import importlib.util
import inspect
import sys
import typing
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from kbisect.changes.bindings import ABSENT
from kbisect.errors import UsageError, did_you_mean
from kbisect.instrument.flags import config_entries, set_flag
from kbisect.model.assignments import parse_flag_value, parse_value, split_assignment
from kbisect.model.changes import Change, Flag, full_flag_name, short_flag_name

_INDUCTOR = "torch._inductor.config."
_SECTIONS = ("triton", "cpp", "trace", "aot_inductor", "cuda", "cutlass", "rocm", "xpu", "halide", "eager_numerics")


@dataclass
class Attribute:
    """An attribute that can be rebound. In torch's configs, `attribute` is the whole key, such as `cpp.threads`."""

    owner: Any
    attribute: str

    def get(self) -> Any:
        return getattr(self.owner, self.attribute)

    def set(self, value: Any) -> None:
        set_flag(self.owner, self.attribute, value)

    @property
    def entry(self) -> Any:
        """torch's record of this flag, if it is one of torch's."""
        return config_entries(self.owner).get(self.attribute)

    @property
    def is_boolean(self) -> bool:
        declared = getattr(self.entry, "value_type", None)
        options = set(typing.get_args(declared)) - {type(None)}
        return options == {bool} if options else isinstance(self.get(), bool)

    @property
    def takes_text(self) -> bool:
        """Whether text may be its value. It goes by the declared type, since a default of None tells nothing."""
        declared = getattr(self.entry, "value_type", None)
        return not (set(typing.get_args(declared) or [declared]) - {type(None)} <= {int, float})

    @property
    def identity(self) -> tuple[Any, str]:
        """A key that is the same for two names of one flag."""
        alias = getattr(self.entry, "alias", None)
        return resolve(alias).identity if alias else (id(self.owner), self.attribute)


def resolve(dotted_name: str) -> Attribute:
    first, *rest = dotted_name.split(".")
    try:
        owner: Any = importlib.import_module(first)
    except ModuleNotFoundError as error:
        if error.name != first:
            raise
        raise UsageError(
            f"{dotted_name} does not start with a module that can be imported. Give the whole name, as in "
            "torch._inductor.config.freezing or inductor.freezing."
        ) from None
    for depth, step in enumerate(rest):
        reached = ".".join([first, *rest[:depth]])
        if entries := config_entries(owner):
            key = ".".join(rest[depth:])
            if key in entries:
                return Attribute(owner, key)
            same_ending = [name for name in entries if name.endswith(f".{rest[-1]}")]
            nearest = did_you_mean(key, entries) or did_you_mean(key, same_ending)
            raise UsageError(f"{short_flag_name(reached + '.').rstrip('.')} has no flag {key!r}.{nearest}")
        found = _attribute(owner, step)
        if found is ABSENT:
            raise UsageError(f"{reached} has no attribute {step!r}.{did_you_mean(step, dir(owner))}")
        if depth == len(rest) - 1:
            return Attribute(owner, step)
        owner = found
    raise UsageError(f"{dotted_name!r} is a module, not an attribute of one.")


def _attribute(owner: Any, name: str) -> Any:
    with suppress(AttributeError):
        return getattr(owner, name)
    if inspect.ismodule(owner) and hasattr(owner, "__path__"):
        submodule = f"{owner.__name__}.{name}"
        try:
            return importlib.import_module(submodule)
        except ModuleNotFoundError as error:
            if error.name != submodule:
                raise
    return ABSENT


def module_and_key(dotted_name: str) -> tuple[str, str]:
    """Returns the module whose import makes this flag exist, and the rest of the flag's name."""
    slot = resolve(dotted_name)
    if config_entries(slot.owner):
        return slot.owner.__name__, slot.attribute
    steps = dotted_name.split(".")
    depth = max(depth for depth in range(1, len(steps)) if ".".join(steps[:depth]) in sys.modules)
    return ".".join(steps[:depth]), ".".join(steps[depth:])


def flags_of(assignment: str) -> list[Flag]:
    """Parses `NAME=VALUE`. A table whose name is no flag, as in `inductor={"freezing": true}`, holds several flags."""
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
    """Makes each key of a dict-valued flag a change of its own, so that the search can look inside it."""
    split: list[Change] = []
    for change in changes:
        if isinstance(change, Flag) and type(change.value) is dict and len(change.value) > 1:
            split += [replace(change, value={key: value}, is_entry=True) for key, value in change.value.items()]
        else:
            split.append(change)
    return split


def _qualified(name: str) -> str:
    """Returns a flag's whole name. A bare name is Inductor's, as in torch.compile(options=...)."""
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
