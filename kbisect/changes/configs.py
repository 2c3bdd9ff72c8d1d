"""Finding what a dotted name refers to, in torch's config modules or in any importable object."""

import importlib
import inspect
import sys
import typing
from dataclasses import dataclass
from typing import Any

from kbisect.errors import UsageError, did_you_mean
from kbisect.instrument.flags import config_entries, set_flag
from kbisect.model.changes import short_flag_name


@dataclass
class Slot:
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
        """Unless it is declared as something else, which is all that is known of one whose default is None."""
        declared = getattr(self.entry, "value_type", None)
        return not (set(typing.get_args(declared) or [declared]) - {type(None)} <= {int, float})

    @property
    def identity(self) -> tuple[Any, str]:
        """The same for two names of one flag."""
        alias = getattr(self.entry, "alias", None)
        return resolve(alias).identity if alias else (id(self.owner), self.attribute)


def resolve(dotted_name: str) -> Slot:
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
                return Slot(owner, key)
            same_ending = [name for name in entries if name.endswith(f".{rest[-1]}")]
            nearest = did_you_mean(key, entries) or did_you_mean(key, same_ending)
            raise UsageError(f"{short_flag_name(reached + '.').rstrip('.')} has no flag {key!r}.{nearest}")
        found = _attribute(owner, step)
        if found is _MISSING:
            raise UsageError(f"{reached} has no attribute {step!r}.{did_you_mean(step, dir(owner))}")
        if depth == len(rest) - 1:
            return Slot(owner, step)
        owner = found
    raise UsageError(f"{dotted_name!r} is a module, not an attribute of one.")


_MISSING = object()


def _attribute(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        pass
    if inspect.ismodule(owner) and hasattr(owner, "__path__"):
        submodule = f"{owner.__name__}.{name}"
        try:
            return importlib.import_module(submodule)
        except ModuleNotFoundError as error:
            if error.name != submodule:
                raise
    return _MISSING


def module_and_key(dotted_name: str) -> tuple[str, str]:
    """The module whose import makes this flag exist, and the rest of its name."""
    slot = resolve(dotted_name)
    if config_entries(slot.owner):
        return slot.owner.__name__, slot.attribute
    steps = dotted_name.split(".")
    depth = max(depth for depth in range(1, len(steps)) if ".".join(steps[:depth]) in sys.modules)
    return ".".join(steps[:depth]), ".".join(steps[depth:])
