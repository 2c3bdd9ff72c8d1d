"""The table of references: plain torch code for libraries' kernels, which needs no `--reference`.

A key is a package and the name of an autograd function or a function in it, such as `fla.chunk_gla`. A package adds
entries with an entry point in the group `kbisect.references`, which names a dict like this one.
"""

import functools
import importlib.metadata
import inspect
from dataclasses import dataclass
from typing import Any

import torch

from kbisect.changes.swaps import Function
from kbisect.errors import OwnTrouble, UncoveredCallError
from kbisect.execution.references import fla, liger
from kbisect.oracle.leaves import at_least_float32, map_tensors, named_tensors, narrowest

ENTRY_POINTS = "kbisect.references"


@functools.cache
def reference_table() -> dict[str, Function]:
    table = liger.REFERENCES | fla.REFERENCES
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        try:
            table |= dict(entry.load())
        except Exception as error:
            raise OwnTrouble(f"The table of references {entry.value} cannot be loaded: {error!r}.") from None
    return table


@dataclass
class TableReference:
    """An entry of the table, called as its kernel is. It gets the arguments that it names, in float32.

    Any other argument must be at its default, since it may change what the kernel computes.
    """

    plain: Function
    signature: inspect.Signature  # the kernel's

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        tensors = named_tensors((args, kwargs), "input").values()
        device = next(iter(tensors)).device.type
        types = [each.dtype for each in tensors if each.is_floating_point()]
        types += [torch.get_autocast_dtype(device)] if torch.is_autocast_enabled(device) else []
        given = map_tensors(at_least_float32, self._arguments(args, kwargs))
        with torch.autocast(device, enabled=False):
            output = self.plain(**given)
        return map_tensors(lambda each: each.to(narrowest(*types)) if each.is_floating_point() else each, output)

    def _arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        (bound := self.signature.bind(*args, **kwargs)).apply_defaults()
        parameters, named = self.signature.parameters, inspect.signature(self.plain).parameters
        given = dict(bound.arguments)
        for name in (name for name, each in parameters.items() if each.kind == each.VAR_KEYWORD):
            given |= given.pop(name)
        for name in given.keys() - named.keys():
            default = parameters[name].default if name in parameters else None
            if isinstance(given[name], torch.Tensor) or given[name] != default:
                raise UncoveredCallError(f"its reference does not cover the argument {name}")
        if lacking := [name for name, each in named.items() if each.default is each.empty and name not in given]:
            raise UncoveredCallError(f"its reference is for a kernel that has the argument {lacking[0]}")
        return {name: each for name, each in given.items() if name in named}
